import json

import pytest

from autotune.core.errors import BadInputError
from autotune.core.space import Subset
from autotune.target import load_target
from tests.target.project import MINDCV, render

REFERENCE = "reference: {metric: acc, mode: max, value: 80, tolerance: 0.5}\n"
ON_MINDCV = "command: 'python train.py --config {config}', config: config.yaml, stack: mindcv"


def attached(folder, trial="command: python train.py", top=""):
    (folder / "config.yaml").write_text(MINDCV)
    (folder / "target.yaml").write_text(f"{REFERENCE}trial: {{attach: true, {trial}}}\n{top}")
    return load_target(folder / "target.yaml")


def test_three_lines_search_every_knob_and_send_only_the_changes(tmp_path):
    target = attached(tmp_path)
    assert list(target.space) == ["amp_level", "fp32_ops", "cpu_ops", "loss_scale", "lr_factor", "warmup"]
    assert (target.problem().awaits_start, target.has_seed_knob, target.notes) == (True, True, ())
    assert dict(render(target).attach) == {}
    assert dict(render(target, {"warmup": 20}, seed=2).attach) == {"warmup": 20, "seed": 2}


def test_a_flag_of_the_users_wins(tmp_path):
    command = "command: 'python train.py --lr 0.1 --scale 8 --seed {seed}'"
    target = attached(tmp_path, f"{command}, knobs: {{lr: {{flag: --lr}}, loss_scale: {{flag: --scale}}}}")
    spec = render(target, {"loss_scale": 128, "fp32_ops": ["head"]}, seed=2)
    assert (spec.argv[-4:], dict(spec.attach)) == (("--scale", "128", "--seed", "2"), {"fp32_ops": ("head",)})
    assert {"lr", "lr_factor"} & set(target.space) == {"lr"}
    assert "fp32_ops" not in json.loads(spec.env["AUTOTUNE_RECIPE"])


def test_paths_are_pinned_beside_a_stacks_own_list(tmp_path):
    target = attached(tmp_path, ON_MINDCV)
    assert target.space["fp32_ops"] == Subset(("Softmax", "GELU", "Sigmoid", "GroupNorm", "Dense"), auto=True)
    paths = ("head", "blocks.*.attn", "stem.LayerNorm")
    both, by_path = render(target, {"fp32_ops": ("GELU", *paths)}), render(target, {"fp32_ops": paths})
    assert dict(both.attach) == dict(by_path.attach) == {"fp32_ops": paths}
    assert both.files == render(target, {"fp32_ops": ("GELU",)}).files != by_path.files == render(target).files
    assert target.forbids(target.start | {"amp_level": "O1", "fp32_ops": paths}) is None


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ("loss_scale: [0.5]", "attach takes a number of at least 1, or dynamic, as loss_scale"),
        ("amp_level: [fp16]", "attach takes O0, O1"),
        ("warmup: [0.1]", "attach takes a whole number as warmup"),
        ("lr_factor: {low: 0, high: 2}", "attach takes a number above 0"),
        ("fp32_ops: [head]", "attach takes a list of paths"),
        ("lr: [0.1]", "Or search lr_factor"),
    ],
)
def test_a_value_that_attach_cannot_apply_is_refused_on_loading(tmp_path, search, message):
    with pytest.raises(BadInputError, match=message):
        attached(tmp_path, top=f"search: {{{search}}}")
