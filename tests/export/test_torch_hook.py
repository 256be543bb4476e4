import ast
from collections import OrderedDict
from functools import partial
from itertools import product

import pytest
import torch

from autotune.core.attach import AttachReport, Observed
from autotune.export.hook import MOST_LINES, hook_source
from autotune.logs.kit import read_attach_line
from tests.kit.attach_torch import idioms
from tests.kit.attach_torch.conftest import attached  # noqa: F401
from tests.kit.attach_torch.scripts import closure, direct_forward, gan, half_weights, nanogpt, no_scaler
from tests.kit.conftest import trial  # noqa: F401

pytestmark = pytest.mark.xdist_group("torch")
PATCHED = (
    (torch.nn.Module, "__call__"),
    (torch.autocast, "__enter__"),
    (torch.amp.GradScaler, "scale"),
    (torch.Tensor, "backward"),
    (torch.optim.Optimizer, "_patch_step_function"),
)
RATE = {"lr_factor": 0.3, "warmup": 3}


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        (partial(nanogpt, fragile=True), {"fp32_ops": ["blocks.*.mix"]}),
        (nanogpt, {"loss_scale": 2, "fp32_ops": ["blocks"], **RATE}),
        (no_scaler, {"lr_factor": 0.5}),
        (no_scaler, {"warmup": 3}),
        (no_scaler, {"amp_level": "O0"}),
        (partial(no_scaler, weight=1e-7, reentrant=True), {"loss_scale": 2**16}),
        (partial(no_scaler, steps=8), {"loss_scale": "dynamic", "fp32_ops": ["Layer", "MSELoss"], **RATE}),
        (partial(closure, steps=8), {"loss_scale": "dynamic", "fp32_ops": ["net.stem"], **RATE}),
        (direct_forward, {"fp32_ops": ["blocks.0"]}),
        (gan, {"loss_scale": 8, **RATE}),
        (partial(half_weights, fragile=True), {"fp32_ops": ["blocks.1"]}),
        (half_weights, {"amp_level": "O0"}),
        (half_weights, {"amp_level": "O1", "fp32_ops": ["blocks.1"]}),
        (idioms.Traced.train, {"fp32_ops": ["stem"]}),
        (idioms.Exported.train, {"fp32_ops": ["stem"]}),
        (idioms.CollectedFeatures.train, {"fp32_ops": ["stem"]}),
        (idioms.EvaluatedInHalf.train, {"fp32_ops": ["stem", "Tanh"]}),
        (idioms.CopyEvaluatedInHalf.train, {"fp32_ops": ["stem", "Tanh"]}),
        (idioms.HalfAndEvaluatedFirst.train, {"amp_level": "O0"}),
        (idioms.SavedWhole.train, {"lr_factor": 0.5}),
        (idioms.ClampedGradients.train, {"loss_scale": 8, **RATE}),
        (idioms.FrozenForBackward.train, {"loss_scale": 8, **RATE}),
        (idioms.StepByKeyword.train, {"loss_scale": 8, **RATE}),
    ],
)
def test_the_file_trains_as_attach_did(attached, trial, monkeypatch, script, changes):  # noqa: F811
    losses, model = attached(script, **changes)
    assert losses != script()[0]
    report = AttachReport()
    for line in trial.path.read_text().splitlines():
        report = read_attach_line(line, report)
    for owner, name in PATCHED:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(torch.nn.modules.module, "_global_module_registration_hooks", OrderedDict())
    exec(hook_source(changes, report.observed), {})
    hooked_losses, hooked_model = script()
    assert hooked_losses == losses
    torch.testing.assert_close(hooked_model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_every_combination_is_short_and_imports_nothing_of_ours():
    choices = {"amp_level": ["O0", "O1"], "fp32_ops": [('a"b', "c")], "loss_scale": [8, "dynamic"]}
    for level, scale, *values in product(["O1", "O3"], [1, 4], *([None, *each] for each in choices.values())):
        changes = {**{knob: value for knob, value in zip(choices, values, strict=True) if value}, **RATE}
        start = {"amp_level": level, "loss_scale": scale}
        text = hook_source(changes, Observed("torch", start, device="npu", ranks=8, half_weights=level == "O3"))
        assert len(text.splitlines()) <= MOST_LINES, changes
        assert "autotune" not in ast.dump(ast.parse(text, feature_version=(3, 7)))


def test_it_holds_only_the_changes():
    text = hook_source({"lr_factor": 0.5}, Observed("torch", {"amp_level": "O1", "loss_scale": "dynamic"}))
    assert not any(word in text.lower() for word in ("warmup", "scale", "autocast", "fp32"))
