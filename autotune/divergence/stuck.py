"""A finite loss that is stuck: it never fell, or it sits where a model that guesses would."""

from __future__ import annotations

import math
from statistics import median

from autotune.core import findings
from autotune.core.findings import Finding
from autotune.divergence.smoothed_loss import SmoothedLoss
from autotune.divergence.stats import jitter, mean, shift

_USUAL_CLASS_COUNTS = (2, 3, 4, 5, 10, 100, 200, 1000)
_MOST_CLASSES = 1_000_000  # above any vocabulary
_NEAR = 0.01  # of ln(classes): a dead network still learns its biases, and batches differ
_STILL = 0.001  # of the loss
_EXACT = 0.0003  # of ln(classes): as near as four printed digits come


def flat(loss: SmoothedLoss) -> Finding | None:
    """A loss that has not fallen since the run began. A plateau after a fall, however brief, is no such thing."""
    if len(loss.levels) < 6 or not loss.from_the_start:
        return None
    count, step = len(loss.levels), loss.steps[-1]
    settled = loss.levels[count // 4 :]
    level, noise = median(settled), jitter(settled)
    change, error = shift(settled)
    # Too noisy to tell is not flat, and nor is a fall that is small but certain.
    if abs(change) + 2 * error > 0.02 * abs(level) or change < -2 * error:
        return None
    if classes := _usual_classes([level], _NEAR):
        return _guessing(f"is still {level:.4g}", step, classes)
    early = loss.levels[: max(count // 8, 1)]
    has_moved = abs(loss.first - level) > min(3 * noise * math.sqrt(loss.width), abs(level) / 20)
    if has_moved or mean(early) - level > 3 * noise / math.sqrt(len(early)):
        return None
    evidence = f"The loss has not fallen: {loss.first:.4g} at step {loss.first_step}, {level:.4g} at step {step}."
    return Finding(findings.FLAT_LOSS, step, evidence)


def may_be_a_plateau(loss: SmoothedLoss) -> bool:
    """Whether it is flat, but neither at chance nor so still that the weights can hardly be changing."""
    found = flat(loss)
    return bool(found and found.kind == findings.FLAT_LOSS) and not math.isclose(
        min(loss.levels), max(loss.levels), rel_tol=_STILL
    )


def back_at_chance(loss: SmoothedLoss) -> Finding | None:
    """After an explosion a dead network gives every class the same score, and its loss sits at ln(classes)."""
    count = len(loss.levels)
    recent = loss.levels[-max(5, count // 8) :]
    level, peak = recent[-1], max(loss.levels)
    has_exploded = peak >= 2 * level
    if count < 5 or level <= 0 or (loss.from_the_start and not has_exploded):
        return None
    # A healthy loss passes through such values too, but not exactly and for long, or from a start that was no worse.
    classes = _usual_classes(loss.levels[-max(5, count // 3) :], _EXACT)
    if has_exploded and loss.first <= 1.1 * level:
        classes = classes or _usual_classes(recent, _NEAR) or _any_classes(recent)
    if not classes:
        return None
    state = f"reached {peak:.4g} and now sits at" if has_exploded else "sits at"
    return _guessing(f"{state} {level:.4g}", loss.steps[-1], classes)


def _is_at_chance(levels: list[float], classes: int, within: float) -> bool:
    return all(abs(level / math.log(classes) - 1) < within for level in levels)


def _usual_classes(levels: list[float], within: float) -> int | None:
    return next((classes for classes in _USUAL_CLASS_COUNTS if _is_at_chance(levels, classes, within)), None)


def _any_classes(levels: list[float]) -> int | None:
    classes = round(math.exp(min(levels[-1], math.log(_MOST_CLASSES))))
    return classes if classes > 1 and _is_at_chance(levels, classes, _EXACT) else None


def _guessing(state: str, step: int, classes: int) -> Finding:
    evidence = f"The loss {state} at step {step}, which is ln({classes}): a guess among {classes} classes."
    return Finding(findings.CHANCE_LOSS, step, evidence)
