"""Every way of training with every knob: the exported file gives the losses that attach gave."""

from functools import cache

import pytest

from tests.kit.attach_mindspore import scripts

pytestmark = pytest.mark.xdist_group("mindspore")

GAIN = f"{scripts.__file__}:Gain.construct"
KNOBS = {
    "level": {"amp_level": "O3"},
    "no casts": {"amp_level": "O0"},
    "cell": {"fp32_ops": ["body.1"]},
    "operator": {"fp32_ops": ["op:matmul"]},
    "function": {"fp32_ops": [GAIN]},
    "cpu": {"cpu_ops": [GAIN, "head"]},
    "scale": {"loss_scale": "dynamic", "loss_scale_start": 2**18},  # the first update overflows
    "factor": {"lr_factor": 0.5},
    "warm-up": {"warmup": 2},
    "divisor": {"optimizer_scale": 2},
}
TOGETHER = {knob: value for knobs in KNOBS.values() for knob, value in knobs.items() if knob != "cpu_ops"}
TOGETHER |= {"amp_level": "O3", "loss_scale": 64, "drop_overflow": True, "fp32_ops": ["head", "op:rsqrt", GAIN]}
EAGER = [scripts.eager_model, scripts.cell, scripts.loop, scripts.by_keyword, scripts.two_networks]
COMPILED = [scripts.model, scripts.jit_loop, scripts.scaler_loop]  # each takes a second, so their knobs go together


@cache
def plain(style):
    return style(scripts.fragile(100))


@pytest.mark.parametrize(
    ("style", "knobs"),
    [
        *(
            pytest.param(style, knobs, id=f"{style.__name__}-{name}")
            for style in EAGER
            for name, knobs in KNOBS.items()
        ),
        *(pytest.param(style, TOGETHER, id=style.__name__) for style in COMPILED),
    ],
)
def test_the_hook_file_gives_the_losses_of_attach(attached, hooked, trial, style, knobs):
    expected = attached(lambda: style(scripts.fragile(100)), **knobs)
    assert trial.values("in_force")[-1]["not_applied"] == {}
    assert set(trial.values("in_force")[-1]["pins"]) == {*knobs.get("fp32_ops", ()), *knobs.get("cpu_ops", ())}
    assert hooked(lambda: style(scripts.fragile(100)), **knobs) == expected != plain(style)
