import json
import shlex
import shutil
import sys

import pytest

from tests.support.attached import SQUARES, invoke, python, scripted
from tests.support.project import is_alive

ENDLESS = "import itertools, time\nfor n in itertools.count(1): print(f'step {n} loss {1 / n:.4f}'); time.sleep(0.001)"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_names_the_line_of_an_unedited_script_proves_its_pin_and_writes_nothing(tmp_path):
    shutil.copy(SQUARES[1], "train.py")
    status, out, _ = invoke("probe", "--steps", 2, "--json", "--", sys.executable, "train.py", 10**9)
    found = json.loads(out)
    (suspect,) = found["suspects"]
    assert (status, suspect["line"], suspect["module"], suspect["kind"]) == (1, "train.py:11", "pool", "overflow")
    assert (found["fix"], found["fixed_error"] < 0.01) == ({"fp32_ops": ["train.py:11"]}, True)
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_a_script_with_no_optimizer_ends_after_its_steps_and_is_asked_what_fp16_would_do():
    script = """import torch
net = torch.nn.Linear(4, 4)
while True:
    net.zero_grad()
    net(torch.randn(8, 4)).square().mean().backward()
    for weight in net.parameters():
        weight.data -= 0.1 * weight.grad"""
    status, out, _ = invoke("probe", "--", *python(script))
    assert (status, out.splitlines()[0]) == (
        0,
        "Probed 4 updates: the script trains in fp32, and fp16 would break nothing.",
    )
    assert "It covered the forward pass, the loss, the backward pass" in out


def test_a_script_that_skips_every_batch_is_ended_and_explained():
    script = """import torch
weight = torch.nn.Parameter(torch.full((4,), 20.0))
optimizer = torch.optim.SGD([weight], 0.1)
while True:
    loss = weight.half().exp().sum()
    if loss.isfinite():
        loss.backward()"""
    status, out, _ = invoke("probe", "--no-fix", "--", *python(script))
    assert (status, "<string>:5, exp\n  Its result overflows" in out) == (1, True)


def test_it_prints_the_evidence_and_the_next_command_and_ends_every_process(tmp_path):
    command = ["sh", "-c", f"setsid sleep 300 & echo $! > pid; echo starting; {shlex.join(scripted())}; sleep 300"]
    status, out, err = invoke("probe", "--", *command)
    assert status == 1
    assert "\nattention\n  it overflows\n" in out
    assert "No pin or loss scale that was tried removed the error." in out
    assert f"autotune init --reference REFERENCE_LOG -- {shlex.join(command)}\n" in out
    assert err.startswith("starting\n")
    assert not is_alive(int((tmp_path / "pid").read_text()))


def test_a_script_that_gives_up_on_its_fault_still_gets_its_suspects():
    status, out, _ = invoke("probe", "--", "sh", "-c", f"{shlex.join(scripted(steps=1))}; exit 9")
    assert (status, "it overflows" in out, "cut off: the command exited with status 9" in out) == (1, True, True)


@pytest.mark.parametrize(
    ("facts", "status"), [({}, 0), ({"needed_scale": 1024}, 1), ({"unchecked": ["a fused kernel"]}, 1)]
)
def test_a_remark_is_no_finding_but_a_needed_scale_and_a_gap_are(facts, status):
    probe = {"ranking": [{"name": "head", "score": 0.6, "evidence": "near the limit"}], "faulty": [], "updates": 4}
    code, out, _ = invoke("probe", "--json", "--no-fix", "--", *scripted(probe=probe | facts))
    found = json.loads(out)
    assert (code, found["suspects"], found["remarks"][0]["evidence"]) == (status, [], "near the limit")
    assert (found["loss_scale"], found["unchecked"]) == (facts.get("needed_scale"), facts.get("unchecked", []))


def test_a_loss_that_is_not_finite_is_a_finding_even_with_no_suspect():
    status, out, _ = invoke("probe", "--steps", 10, "--", *scripted(probe={"faulty": []}))
    assert (status, "why the loss is not finite" in out) == (1, True)
    assert "one could hide in what was not checked" in out.splitlines()[0]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["no-such-program"], "cannot start 'no-such-program'"),
        (["true"], "got into no Python"),
        (python(ENDLESS, "-I"), "got into no Python"),
        ([sys.executable, "-u", "-I", SQUARES[1], str(10**9)], "run with -I"),
        (["env", "PYTHONPATH=", sys.executable, "-c", ENDLESS], "resets PYTHONPATH"),
        (python(ENDLESS), "imported PyTorch or MindSpore"),
        (python("raise KeyError('data')"), "no training step was seen: the command exited with status 1: KeyError"),
        (scripted(unsupported=["fp32_ops"]), "could not be probed: the model is compiled"),
        (scripted(probe={"faulty": [], "failure": "out of memory"}), "could not be probed: out of memory"),
        (scripted(detaches=2, probe={"faulty": []}), "attach failed inside the trainer"),
    ],
)
def test_what_was_not_probed_is_never_an_all_clear(command, cause):
    status, out, err = invoke("probe", "--json", "--", *command)
    assert (status, out) == (3, "")
    assert cause in err
