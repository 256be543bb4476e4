"""The likely causes of each finding, and what to try, the cheapest and likeliest first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.values import findings
from autotune.values.curve import Curve
from autotune.values.findings import Finding

_COMPARE = (
    "Compare the configs first (`autotune check`): global batch size, learning rate, schedule, data. "
    "One framework's batch size is per device where another's is the total."
)
_LOWER_SCALE = "Lower the loss scale (1024, then 128), or drop the steps that overflow."
_PIN = "Keep the operations that overflow in fp32: the loss, softmax, normalisation, exp and pow."
_SLOW_DOWN = "Lower the learning rate, or warm up for longer."
_CONTROL = "Run a few hundred steps in fp32 (O0). If that fails too, the fault is in the config or the data."


@dataclass(frozen=True)
class Advice:
    headline: str
    causes: tuple[str, ...]
    remedies: tuple[str, ...]


_DEAD = (
    "Gradients overflowed and were applied, which leaves the weights dead without a NaN in the log.",
    "Every update is skipped for overflow, or underflows to 0 in fp16.",
    "The learning rate is far off, or the labels do not match the inputs.",
)
_REVIVE = (
    "Try a fixed loss scale of 1024, then 128. On a first-generation 910 a dynamic one can skip every update.",
    _PIN,
    _CONTROL,
)
_EARLY_NON_FINITE = Advice(
    "the arithmetic fails from the start (NaN or infinity)",
    ("An operation overflows fp16 in the forward pass.", "The loss scale is too high and overflows are applied."),
    (_PIN, _LOWER_SCALE, _CONTROL),
)
_BY_KIND = {
    findings.NON_FINITE: Advice(
        "the arithmetic failed (NaN or infinity)",
        ("A step whose gradients overflowed was applied.", "Activations outgrew fp16, or the learning rate is high."),
        (_LOWER_SCALE, _PIN, _SLOW_DOWN),
    ),
    findings.EXPLOSION: Advice(
        "the loss exploded",
        ("Overflowed gradients were applied: a saturating chip keeps them finite.", "The learning rate is too high."),
        (_LOWER_SCALE, _SLOW_DOWN, _PIN),
    ),
    findings.LOSS_RISE: Advice(
        "the loss fell, and is now rising",
        ("The learning rate is too high for this stage.", "Rounding in an fp16 loss or normalisation builds up."),
        (_SLOW_DOWN, _PIN, _CONTROL),
    ),
    findings.FLAT_LOSS: Advice("the loss is flat: the model is not learning", _DEAD, _REVIVE),
    findings.CHANCE_LOSS: Advice("the loss sits at chance: the model is guessing", _DEAD, _REVIVE),
    findings.FROZEN_METRIC: Advice("the metric is frozen: the model is not learning", _DEAD, _REVIVE),
    findings.ZERO_LOSS: Advice(
        "the loss is exactly 0, which stands for NaN",
        (
            "Hugging Face's logging_nan_inf_filter, or a saturating chip, prints 0 for a NaN.",
            "This is the log of a pipeline stage other than the last, which has no loss.",
        ),
        (_PIN, "Use bf16 if the chip has it (910B and later).", _SLOW_DOWN),
    ),
    findings.SCALE_COLLAPSE: Advice(
        "the loss scale collapsed: every update is skipped",
        ("The forward pass overflows fp16, which no loss scale can cure.", "The checkpoint or the data holds a NaN."),
        (_PIN, "On a first-generation 910, try a fixed loss scale and apply the steps that overflow.", _CONTROL),
    ),
    findings.METRIC_COLLAPSE: Advice(
        "the metric collapsed",
        ("An overflow reached what only evaluation uses: EMA weights or BatchNorm statistics.",),
        ("Drop the steps that overflow.", "Turn EMA off.", "Keep normalisation in fp32."),
    ),
    findings.BEHIND_REFERENCE: Advice(
        "it is far behind the reference at the same steps",
        ("The two configs differ in meaning, most often in the global batch size.", "Small gradients underflow fp16."),
        (_COMPARE, "Raise the loss scale if it is 1.", _CONTROL),
    ),
}


def advise(found: Sequence[Finding], curve: Curve) -> Advice | None:
    """For the first finding that has a cure. Overflows alone need none."""
    finding = next((finding for finding in found if finding.kind in _BY_KIND), None)
    if finding is None:
        return None
    is_early = sum(step < finding.step for step, _ in curve.loss) < 2
    return _EARLY_NON_FINITE if finding.kind == findings.NON_FINITE and is_early else _BY_KIND[finding.kind]
