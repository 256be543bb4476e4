"""The loss and the gradients. A loss scale changes one and not the other, so they are judged together."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Iterator

from autotune.compare.causes import explain
from autotune.compare.evidence import Lead, Sides, percent, times
from autotune.compare.forward import SETTINGS, differing_setting, lead_for
from autotune.compare.schema import Difference, Side
from autotune.compare.structure import frozen_model, untied

LOSS_TOLERANCE = {True: 5e-5, False: 1e-2}  # by whether both sides have true fp32
GRADIENT_TOLERANCE = {True: 0.02, False: 0.15}
NEGLIGIBLE = 1e-3  # of the largest gradient. That of a bias before a norm is only rounding
LEAST_LOSS_SCALE = 128


class Gradients:
    def __init__(self, sides: Sides) -> None:
        shares = {tuple(sides.replay.sources[number]) for number in untied(sides)}  # each has a part of the sum
        found = {n: each for n, each in sides.replay.gradients.items() if tuple(sides.replay.sources[n]) not in shares}
        self._floor = NEGLIGIBLE**2 * max((theirs for _, theirs, _ in found.values()), default=0.0)
        self._found = found
        ratios = [math.sqrt(ours / theirs) for ours, theirs, _ in found.values() if theirs > self._floor and ours]
        self.ratio = statistics.median(ratios) if ratios else None  # of their sizes
        norms = _norm(sides.port), _norm(sides.reference)
        if not ratios and all(norms) and not 1 / LEAST_LOSS_SCALE < norms[0] / norms[1] < LEAST_LOSS_SCALE:
            self.ratio = 2.0 ** round(math.log2(norms[0] / norms[1]))  # more than a fault in a layer explains
        self.tolerance = GRADIENT_TOLERANCE[sides.is_exact]
        self.our_clip, self.their_clip = _clip_norm(sides.port), _clip_norm(sides.reference)

    @property
    def agree(self) -> bool:
        return self.ratio is not None and abs(self.ratio - 1) <= self.tolerance and not self.others()

    def others(self) -> dict[int, float]:
        """The error of each weight's gradient, where the common ratio does not explain it."""
        ratio, errors = self.ratio or 1.0, {}
        for number, (ours, theirs, product) in self._found.items():
            gap = max(ours / ratio**2 - 2 * product / ratio + theirs, 0.0)
            errors[number] = math.sqrt(gap / (max(theirs, ours / ratio**2, self._floor) or 1.0))
        return {number: error for number, error in errors.items() if error > self.tolerance}


def _norm(side: Side) -> float:
    norm = math.hypot(*(weight.gradient_norm for weight in side.weights))
    return norm if math.isfinite(norm) else 0.0


def _clip_norm(side: Side) -> float | None:
    """Gradients whose global norm is a round number were clipped to it."""
    norm = _norm(side)
    rounded = float(f"{norm:.2g}")
    return rounded if norm and math.isclose(norm, rounded, rel_tol=2e-5) else None


def _is_loss_scale(ratio: float) -> bool:
    power = math.log2(ratio) if 0 < ratio < math.inf else 0.0
    return abs(power) >= math.log2(LEAST_LOSS_SCALE) - 0.01 and abs(power - round(power)) < 1e-4


def loss_and_gradients(sides: Sides) -> Iterator[Lead]:
    gradients = Gradients(sides)
    if sides.port.loss is None or sides.reference.loss is None or any(frozen_model(sides)):
        return
    ratio = sides.port.loss / sides.reference.loss if sides.reference.loss else 1.0 + sides.port.loss
    if not _loss_differs(sides, ratio, gradients):
        yield from _size_of_gradients(sides, gradients, 1.0)
        yield from _direction_of_gradients(sides, gradients)
        return
    before = sides.replay.before_loss
    yield lead_for(sides, before) if before and not _is_inside_other_loss(sides, before) else _loss(sides, ratio)
    if gradients.ratio and ratio > 0 and _is_loss_scale(gradients.ratio / ratio) and not _is_loss_scale(ratio):
        yield from _size_of_gradients(sides, gradients, ratio)


def _is_inside_other_loss(sides: Sides, difference: Difference) -> bool:
    """One side calls a softmax or sigmoid that the other side's loss function applies by itself."""
    if difference.kind != "structure":
        return False
    side, other = (sides.reference, sides.port) if difference.port is None else (sides.port, sides.reference)
    call = side.calls[(difference.reference if difference.port is None else difference.port) or 0]
    return call.family in ("softmax", "logsoftmax", "sigmoid") and _takes_logits(other) and not _takes_logits(side)


def _takes_logits(side: Side) -> bool:
    return any(re.search(r"logits|^cross_?entropy", call.name.lower()) for call in side.calls if call.family == "loss")


def _loss_differs(sides: Sides, ratio: float, gradients: Gradients) -> bool:
    # A script may divide by the number of accumulated batches in its loss, or later.
    ours, theirs = sides.port.accumulation, sides.reference.accumulation
    ratios = {ratio * a / b for a in (1, ours) for b in (1, theirs)}
    calls_agree = sides.replay.loss_calls_agree
    if any(abs(each - 1) <= LOSS_TOLERANCE[sides.is_exact] for each in ratios):
        return bool(gradients.others() and _loss_setting(sides))
    is_scaled = any(map(_is_loss_scale, ratios))
    if gradients.agree and not (gradients.our_clip or gradients.their_clip):
        return calls_agree is False and not is_scaled and not _is_count(sides, ratio)
    may_be_a_sum = _is_count(sides, ratio) and (calls_agree is None or bool(_loss_setting(sides)))
    return not is_scaled or calls_agree is False or may_be_a_sum


def _is_count(sides: Sides, ratio: float) -> bool:
    """Of the samples, the labels or the outputs."""
    reference = sides.reference
    shapes = [[reference.samples, *each.own.shape[1:]] for each in reference.inputs[1:]]
    shapes += [call.output.shape for call in [call for call in reference.calls if call.weights][-1:] if call.output]
    counts = {reference.samples, *(math.prod(shape[:axes]) for shape in shapes for axes in (-1, None))}
    counts.update(shape[-1] for shape in shapes if shape)
    return ratio > 0 and any(math.isclose(max(ratio, 1 / ratio), count, rel_tol=1e-3) for count in counts - {1})


def _loss_setting(sides: Sides) -> str:
    for _, ours, theirs in sides.calls():
        if ours.family == theirs.family == "loss" and (found := differing_setting(ours, theirs, SETTINGS)):
            return explain("loss", found[0], ours.library, *found[1:])
    return ""


def _loss(sides: Sides, ratio: float) -> Lead:
    ours, theirs = sides.port.loss, sides.reference.loss
    what = f"On the same outputs and labels the loss is {ours:.6g}, and the reference's {theirs:.6g}"
    is_count = _is_count(sides, ratio)
    why = _loss_setting(sides) or (explain("loss", "count") if is_count else "")
    if not why:
        names = [[call.name for call in side.calls if call.family == "loss"] for side in (sides.port, sides.reference)]
        plain = [[name.lower().replace("_", "").removesuffix("loss") for name in each] for each in names]
        why = explain("loss", "class", "", *map(" + ".join, names)) if all(names) and plain[0] != plain[1] else ""
    return Lead("loss", None, f"{what}: {times(ratio)} it." if is_count else f"{what}.", why)


def _size_of_gradients(sides: Sides, gradients: Gradients, explained: float) -> Iterator[Lead]:
    ratio = (gradients.ratio or explained) / explained
    ours, theirs = gradients.our_clip, gradients.their_clip
    if abs(ratio - 1) <= gradients.tolerance or (ours and ours == theirs):  # then a fault elsewhere changed the norm
        return
    if math.isclose(ratio, sides.port.processes, rel_tol=1e-3):
        sign = "summed"
    elif _is_loss_scale(ratio):
        sign = "small" if ratio < 1 else "large"
    else:
        sign = "clipped" if ours and ratio < 1 else "unclipped" if theirs else "clipped" if ours else ""
    why = explain("gradient", sign, ours=ours, theirs=theirs if "clip" in sign else None)
    yield Lead(
        "update", None, f"The gradients that reach the optimizer are {times(ratio)} the reference's.", why, "size"
    )


def _direction_of_gradients(sides: Sides, gradients: Gradients) -> Iterator[Lead]:
    errors = gradients.others()
    if errors:
        number = max(errors, key=lambda number: (sides.port.weights[number].position, errors[number]))
        weight = sides.port.weights[number]
        what = (
            f"The gradient of its `{weight.name}` differs by {percent(errors[number])} from the reference's, "
            f"though the loss agrees. Those of {len(errors)} weights differ, and this is the last of them."
        )
        yield Lead("update", weight.path or weight.name, what, explain("gradient", "blocked"), "direction")
