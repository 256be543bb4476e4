"""The likely causes of each finding, and what to try, the cheapest and likeliest first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.core import findings
from autotune.core.curve import Curve
from autotune.core.findings import Finding

_COMPARE = (
    "Compare the configs first (`autotune check`): global batch size, learning rate, schedule, data. "
    "One framework's batch size is per device where another's is the total."
)
_LOWER_SCALE = "Lower the loss scale (1024, then 128)."
_LOWER_SCALE_FURTHER = "Lower the loss scale to 128."
_RAISE_SCALE = "Raise the loss scale if it is 1."
_FIX_SCALE = "Try a fixed loss scale of 1024, then 128. On a first-generation 910 a dynamic one can skip every update."
_DROP = "Drop the steps that overflow."
_PIN = "Keep the operations that overflow in fp32: the loss, softmax, normalisation, exp and pow."
_FP32 = "Keep the loss, softmax and normalisation in fp32."
_SLOW_DOWN = "Lower the learning rate, or warm up for longer."
_CLIP = "Clip the gradients, to a norm of 1."
_CONTROL = "Run a few hundred steps in fp32 (O0). If that fails too, the fault is in the config or the data."

_APPLIED = "Gradients overflowed and were applied, which a saturating chip hides by keeping them finite."
_SKIPPED = "Every update is skipped for overflow."
_SCALE_TOO_HIGH = "The loss scale is too high and overflows are applied."
_UNDERFLOW = "Small gradients underflow to 0 in fp16."
_FORWARD = "An operation overflows fp16 in the forward pass."
_HIGH_RATE = "The learning rate is too high."
_BAD_INPUT = "The checkpoint or the data holds a NaN."
_OTHER_STAGE = "This is the log of a pipeline stage other than the last, which has no loss."
_IN_EVALUATION = "An overflow reached what only evaluation uses: EMA weights or BatchNorm statistics."


@dataclass(frozen=True)
class Advice:
    headline: str
    causes: tuple[str, ...]
    remedies: tuple[str, ...]


_DEAD = (_APPLIED, _SKIPPED, _UNDERFLOW, "The learning rate is far off, or the labels do not match the inputs.")
_REVIVE = (_FIX_SCALE, _FP32, _CONTROL)
_EARLY_NON_FINITE = Advice(
    "the arithmetic fails from the start (NaN or infinity)",
    (_FORWARD, _SCALE_TOO_HIGH, _BAD_INPUT),
    (_PIN, _LOWER_SCALE, _CONTROL),
)
_BY_KIND = {
    findings.NON_FINITE: Advice(
        "the arithmetic failed (NaN or infinity)",
        (_APPLIED, "Activations outgrew their number format.", _HIGH_RATE),
        (_LOWER_SCALE, _DROP, _PIN, _CLIP, _SLOW_DOWN),
    ),
    findings.NON_FINITE_GRADIENT: Advice(
        "the gradients are NaN or infinite, so no update is sound",
        (
            _SCALE_TOO_HIGH,
            "An operation has no finite gradient at its input, as a root or a logarithm at 0.",
            _BAD_INPUT,
        ),
        (_LOWER_SCALE, _FP32, _CONTROL),
    ),
    findings.EXPLOSION: Advice("the loss exploded", (_APPLIED, _HIGH_RATE), (_LOWER_SCALE, _DROP, _SLOW_DOWN, _CLIP)),
    findings.LOSS_RISE: Advice(
        "the loss fell, and is now rising",
        ("The learning rate is too high for this stage.", "Rounding in an fp16 loss or normalisation builds up."),
        (_SLOW_DOWN, _CLIP, _FP32, _CONTROL),
    ),
    findings.FLAT_LOSS: Advice("the loss is flat: the model is not learning", _DEAD, _REVIVE),
    findings.CHANCE_LOSS: Advice("the loss sits at chance: the model is guessing", _DEAD, _REVIVE),
    findings.FROZEN_METRIC: Advice("the metric is frozen: the model is not learning", _DEAD, _REVIVE),
    findings.ZERO_LOSS: Advice(
        "the loss is exactly 0, which stands for NaN",
        ("Hugging Face's logging_nan_inf_filter, or a saturating chip, prints 0 for a NaN.", _OTHER_STAGE),
        (_FP32, "Use bf16 if the chip has it (910B and later).", _SLOW_DOWN),
    ),
    findings.SCALE_COLLAPSE: Advice(
        "the loss scale collapsed: every update is skipped",
        ("The forward pass overflows fp16, which no loss scale can cure.", _BAD_INPUT),
        (_PIN, "On a first-generation 910, try a fixed loss scale and apply the steps that overflow.", _CONTROL),
    ),
    findings.METRIC_COLLAPSE: Advice(
        "the metric collapsed",
        (_IN_EVALUATION, "Evaluation's BatchNorm statistics or EMA weights no longer fit the model."),
        (_DROP, "Turn EMA off.", "Keep normalisation in fp32."),
    ),
    findings.BEHIND_REFERENCE: Advice(
        "it is far behind the reference at the same steps",
        ("The two configs differ in meaning, most often in the global batch size.", _UNDERFLOW),
        (_COMPARE, _RAISE_SCALE, _CONTROL),
    ),
}


def advise(found: Sequence[Finding], curve: Curve, overflows: int | None, *, began_late: bool) -> Advice | None:
    """For the first finding that has a cure, less what the log rules out. Overflows alone need none."""
    finding = next((finding for finding in found if finding.kind in _BY_KIND), None)
    if finding is None:
        return None
    was_finite = any(math.isfinite(loss) for step, loss in curve.loss if step <= finding.step)
    is_early = not began_late and not was_finite and finding.kind == findings.NON_FINITE
    advice = _EARLY_NON_FINITE if is_early else _BY_KIND[finding.kind]
    changes = _contradicted(curve, overflows)
    causes, remedies = (
        tuple(filter(None, (changes.get(line, line) for line in lines))) for lines in (advice.causes, advice.remedies)
    )
    return Advice(advice.headline, causes, remedies)


def _contradicted(curve: Curve, overflows: int | None) -> dict[str, str | None]:
    """The sentences that do not hold for this log, each with what to say in its place, if anything."""
    scale = curve.loss_scale[-1][1] if curve.loss_scale else math.nan
    is_fixed = all(value == scale for _, value in curve.loss_scale)
    changes: dict[str, str | None] = {}
    if scale <= 1024:
        changes[_LOWER_SCALE] = _LOWER_SCALE_FURTHER if scale > 128 else None
        changes |= {_SCALE_TOO_HIGH: None} if scale <= 128 else {}
        changes |= {_FIX_SCALE: changes[_LOWER_SCALE]} if is_fixed else {}
    if overflows == 0:
        changes |= dict.fromkeys((_APPLIED, _SKIPPED, _SCALE_TOO_HIGH, _IN_EVALUATION, _LOWER_SCALE, _DROP))
        changes |= {_FIX_SCALE: None if scale > 1 else _RAISE_SCALE, _PIN: _FP32}
    if scale > 1:
        changes[_RAISE_SCALE] = None
    if any(loss for _, loss in curve.loss):
        changes[_OTHER_STAGE] = None
    return changes
