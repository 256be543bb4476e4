import pytest

from tests.target.project import load

WITH_LOG = {"  value: 80\n": "  log: gpu.log\n"}


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "train.py").touch()
    (tmp_path / "gpu.log").write_text("".join(f"step {n} loss {1 / n}\nacc {10 * n}\n" for n in range(1, 9)))


@pytest.mark.parametrize(
    ("edits", "note"),
    [
        ({"value: 80": "value: 0.8"}, "so 0.3 would pass for 0.8. Did you mean 0.5%?"),
        (WITH_LOG | {"step (": "it (", "loss (": "cost (", "gpu.log": "acc.log"}, "trial.log.loss: matches no line"),
        ({"[O0, O2]": "[00, O2]"}, "Did you mean O0, with a capital O?"),
        ({"[O0, O2]": "[o1, O2]"}, "Did you mean O1"),
        (
            {"lr: {key: optimizer.lr}": "loss_scale: {key: scale.value}", "lr: {low": "loss_scale: [2**7]\n#"},
            "Did you mean 128?",
        ),
        ({"  command: ": "  resources: {NPU: 1}\n  command: ASCEND_RT_VISIBLE_DEVICES=3 "}, "is ignored"),
    ],
)
def test_a_likely_slip_is_pointed_out(tmp_path, edits, note):
    (tmp_path / "acc.log").write_text("acc 80\n")
    (said,) = load(tmp_path, edits).notes
    assert note in said


@pytest.mark.parametrize(
    "edits",
    [
        WITH_LOG,
        {"value: 80": "value: 0.8", "max": "min"},
        {"tolerance: 0.5": "tolerance: 50%"},
        {"python": "CUDA_VISIBLE_DEVICES= python"},
    ],
)
def test_what_may_be_meant_is_let_be(tmp_path, edits):
    assert load(tmp_path, edits).notes == ()
