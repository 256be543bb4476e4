"""The likely causes of each finding, and what to try, the cheapest and likeliest first."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from autotune.core import findings
from autotune.core.curve import Curve, is_measured
from autotune.core.events import GaveUp, Topic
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
_BACKWARD = "A fused or custom backward pass gives NaN from finite values, as attention kernels do with a full mask."
_SINGULAR = "An operation has no finite gradient at its input, as a root or a logarithm at 0."
_UNFUSE = "Turn off fused and custom operators one at a time, flash attention first."
_OUTGREW = "Activations outgrew their number format."
_ROUNDING = "Rounding in a half-precision loss or normalisation builds up."
_USE_BF16 = "Use bf16 if the chip has it (910B and later)."
_ABOUT_OVERFLOWS = (_APPLIED, _SKIPPED, _SCALE_TOO_HIGH, _IN_EVALUATION, _LOWER_SCALE, _DROP)
# bf16 has the range of fp32, so nothing overflows or underflows, and a loss scale cures nothing.
_IN_BF16: dict[str, str | None] = {
    **dict.fromkeys([*_ABOUT_OVERFLOWS, _RAISE_SCALE, _USE_BF16]),
    **dict.fromkeys([_FORWARD, _OUTGREW], "A kernel is wrong or misused, or an operation divides by 0."),
    _UNDERFLOW: "Small updates are rounded away in bf16 weights.",
    _FIX_SCALE: "Keep fp32 master weights.",
    _PIN: _UNFUSE,
}
NO_GRADIENT = "no-gradient"  # a kind of finding that only a log's warning shows
_SURGE = 10  # times the usual gradient norm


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
        (_APPLIED, _OUTGREW, _HIGH_RATE),
        (_LOWER_SCALE, _DROP, _PIN, _CLIP, _SLOW_DOWN),
    ),
    findings.NON_FINITE_GRADIENT: Advice(
        "the gradients are NaN or infinite, so no update is sound",
        (_BACKWARD, _SCALE_TOO_HIGH, _SINGULAR, _BAD_INPUT),
        (_UNFUSE, _LOWER_SCALE, _FP32, _CONTROL),
    ),
    NO_GRADIENT: Advice(
        "an operator has no backward pass, so the layers before it may not learn",
        ("The operator is meant for inference, or its backward pass is missing from this release.",),
        ("Replace it with plain operators, or wrap it in an autograd function that has a backward pass.",),
    ),
    findings.EXPLOSION: Advice("the loss exploded", (_APPLIED, _HIGH_RATE), (_LOWER_SCALE, _DROP, _SLOW_DOWN, _CLIP)),
    findings.LOSS_RISE: Advice(
        "the loss fell, and is now rising",
        ("The learning rate is too high for this stage.", _ROUNDING),
        (_SLOW_DOWN, _CLIP, _FP32, _CONTROL),
    ),
    findings.FLAT_LOSS: Advice("the loss is flat: the model is not learning", _DEAD, _REVIVE),
    findings.CHANCE_LOSS: Advice("the loss sits at chance: the model is guessing", _DEAD, _REVIVE),
    findings.FROZEN_METRIC: Advice("the metric is frozen: the model is not learning", _DEAD, _REVIVE),
    findings.ZERO_LOSS: Advice(
        "the loss is exactly 0, which stands for NaN",
        ("Hugging Face's logging_nan_inf_filter, or a saturating chip, prints 0 for a NaN.", _OTHER_STAGE),
        (_FP32, _USE_BF16, _SLOW_DOWN),
    ),
    findings.SCALE_COLLAPSE: Advice(
        "the loss scale collapsed, and updates are being skipped",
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


def advise(
    found: Sequence[Finding],
    curve: Curve,
    overflows: int | None,
    gave_up: GaveUp | None,
    topics: Collection[Topic],
    *,
    began_late: bool,
) -> Advice | None:
    """Advice on the first finding that has a cure, less what the log rules out. Overflows alone need none."""
    finding = next((finding for finding in found if finding.kind in _BY_KIND), None)
    if finding is None:
        return None
    advice = _BY_KIND[finding.kind]
    if finding.kind == findings.NON_FINITE and _began_in_the_gradient(curve, gave_up):
        advice = _BY_KIND[findings.NON_FINITE_GRADIENT]
    elif finding.kind == findings.NON_FINITE and not began_late:
        was_finite = any(math.isfinite(loss) for step, loss in curve.loss if step <= finding.step)
        advice = advice if was_finite else _EARLY_NON_FINITE
    changes = _contradicted(curve, overflows)
    is_scaled = any(scale != 1 for _, scale in curve.loss_scale)
    if "bf16" in topics and "fp16" not in topics and not is_scaled:
        changes |= _IN_BF16
    causes, remedies = (
        tuple(dict.fromkeys(filter(None, (changes.get(line, line) for line in lines))))
        for lines in ((*_shown_by_the_norm(curve, finding), *advice.causes), advice.remedies)
    )
    return Advice(advice.headline, causes, remedies)


def _began_in_the_gradient(curve: Curve, gave_up: GaveUp | None) -> bool:
    """Whether the gradient was NaN in the last step that had a finite loss, or the trainer gave up on it."""
    sound = [step for step, loss in curve.loss if is_measured(loss)]
    if gave_up and re.search("(?i)grad|backward", gave_up.line):
        return len(sound) == len(curve.loss)
    return bool(sound) and not math.isfinite(dict(curve.grad_norm).get(sound[-1], 0))


def _shown_by_the_norm(curve: Curve, finding: Finding) -> Iterator[str]:
    norms = [(step, norm) for step, norm in curve.grad_norm if step <= finding.step and math.isfinite(norm)]
    if len(norms) < 3:
        return
    usual = median(norm for _, norm in norms[: len(norms) // 2 + 1])
    surge = next(((step, norm) for step, norm in norms[len(norms) // 2 :] if norm > _SURGE * usual > 0), None)
    if not any(norm for _, norm in norms[-3:]):
        yield "The gradient norm is exactly 0, so no gradient reaches the weights."
    elif surge:
        yield f"The gradients grew too large: their norm was about {usual:.3g}, and {surge[1]:.3g} at step {surge[0]}."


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
        changes |= dict.fromkeys(_ABOUT_OVERFLOWS)
        changes |= {_FIX_SCALE: None if scale > 1 else _RAISE_SCALE, _PIN: _FP32}
    if scale > 1:
        changes[_RAISE_SCALE] = None
    if any(loss for _, loss in curve.loss):
        changes[_OTHER_STAGE] = None
    return changes
