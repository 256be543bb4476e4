"""The loss and the gradients. A loss scale changes one and not the other, so they are judged together."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Iterator
from itertools import product

from autotune_kit._step.schema import FACTORS, Difference, Group, Side, Weight

from autotune.compare.causes import explain
from autotune.compare.evidence import Lead, Sides, differ, percent, times
from autotune.compare.forward import SETTINGS, differing_setting, lead_for
from autotune.compare.structure import frozen_model, untied

GRADIENT_TOLERANCE = 0.02, 0.15  # the least and the most; between them it grows with the rounding noise
NEGLIGIBLE = 1e-3  # of the largest gradient. That of a bias before a norm is only rounding
LEAST_LOSS_SCALE = 128


class GradientGaps:
    def __init__(self, sides: Sides) -> None:
        shares = {tuple(sides.replay.sources[number]) for number in untied(sides)}  # each has a part of the sum
        found = {n: each for n, each in sides.replay.gradients.items() if tuple(sides.replay.sources[n]) not in shares}
        self._floor = NEGLIGIBLE**2 * max((theirs for _, theirs, _ in found.values()), default=0.0)
        self._found = found
        self.ratios = {n: math.sqrt(a / b) for n, (a, b, _) in found.items() if b > self._floor and a}
        # A weight that starts at zero hides a factor after it from the forward pass, and shows it in its gradient.
        self.zeroed = {number for number in self.ratios if _is_zeroed(sides.port.weights[number])}
        ratios = [ratio for n, ratio in self.ratios.items() if n not in self.zeroed] or list(self.ratios.values())
        self.common = statistics.median(ratios) if ratios else None  # ratio of their sizes
        norms = _norm(sides.port), _norm(sides.reference)
        if not ratios and all(norms) and not 1 / LEAST_LOSS_SCALE < norms[0] / norms[1] < LEAST_LOSS_SCALE:
            self.common = 2.0 ** round(math.log2(norms[0] / norms[1]))  # more than a fault in a layer explains
        self.tolerance = min(max(GRADIENT_TOLERANCE[0], 15 * sides.tolerance), GRADIENT_TOLERANCE[1])
        self.ratio = self.common  # as it was before clipping, which is judged by itself
        ours, theirs = next(((a, b) for weight, _, a, b in sides.trained() if weight.gradient_norm), (None, None))
        if self.common and ours and theirs and ours.norms[2:]:
            if theirs.norms[2:]:
                self.ratio = self.common * _clipped_by(ours) / _clipped_by(theirs)
            elif _clipped_by(ours) > 1 and math.isclose(*norms, rel_tol=1e-3):  # Format 1 does not tell by how much.
                self.ratio = None

    @property
    def agree(self) -> bool:
        return self.ratio is not None and abs(self.ratio - 1) <= self.tolerance and not self.others()

    def others(self) -> dict[int, float]:
        """Returns the error of each weight's gradient, where the common ratio does not explain it."""
        ratio, errors = self.common or 1.0, {}
        for number, (ours, theirs, dot) in self._found.items():
            gap = max(ours / ratio**2 - 2 * dot / ratio + theirs, 0.0)
            errors[number] = math.sqrt(gap / (max(theirs, ours / ratio**2, self._floor) or 1.0))
        return {number: error for number, error in errors.items() if error > self.tolerance}


def _is_zeroed(weight: Weight) -> bool:
    return weight.mean == weight.spread == 0 and (len(weight.shape) > 1 or weight.name in ("weight", "gamma"))


def _clipped_by(group: Group) -> float:
    """The factor by which clipping shrank the gradients of the first update."""
    first, small, large = group.norms
    return small / FACTORS[1] / first if small < 0 and 0 < first < 2 * abs(large) < 4 * first else 1.0


def _norm(side: Side) -> float:
    norm = math.hypot(*(weight.gradient_norm for weight in side.weights))
    return norm if math.isfinite(norm) else 0.0


def _is_loss_scale(ratio: float) -> bool:
    power = math.log2(ratio) if 0 < ratio < math.inf else 0.0
    return abs(power) >= math.log2(LEAST_LOSS_SCALE) - 0.01 and abs(power - round(power)) < 1e-4


def loss_gap(sides: Sides) -> str:
    """Says why the loss, and so the gradients, cannot be compared."""
    port, reference = sides.port, sides.reference
    if sides.is_split:
        return "the two sides do not make the same backward passes in a step, or one makes too many to compare"
    if any(frozen_model(sides)):
        return "only one side runs its frozen model, such as a teacher, within the step"
    forms = [(side.framework, side.varying, len(side.numbers)) for side in (port, reference)]
    varies = reference.varying or reference.loss_varies or port.loss_varies
    if varies and forms[0] != forms[1] and differ(port.loss, reference.loss):
        return "it changes from step to step, as with mixup, and the port's cannot be given the reference's numbers"
    return "a part of it is random, or comes from outside the step" if None in (port.loss, reference.loss) else ""


def loss_and_gradients(sides: Sides) -> Iterator[Lead]:
    broken = [ours for ours, theirs in sides.weights() if math.isfinite(theirs.gradient_norm)]
    broken = [weight for weight in broken if not math.isfinite(weight.gradient_norm)]
    if broken and all(each.is_finite for each in sides.replay.differences):
        last = max(broken, key=lambda weight: weight.position)
        what = f"The gradient of its `{last.name}` is not finite (NaN or inf), and the reference's is."
        yield Lead("update", last.path or last.name, what, explain("gradient", "nan"), "nan", last.position)
    if loss_gap(sides):
        return
    gradients, ratio = GradientGaps(sides), _loss_ratio(sides)
    if not loss_differs(sides):
        is_counted = (sides.port.label_count or sides.reference.label_count) and not _is_loss_scale(ratio)
        explained = ratio * sides.port.accumulation / sides.reference.accumulation if is_counted else 1.0
        if not broken and "gradients" not in sides.port.ranks_differ:
            yield from _size_of_gradients(sides, gradients, explained)
            yield from _direction_of_gradients(sides, gradients)
        return
    before = sides.replay.before_loss
    yield lead_for(sides, before) if before and not _is_inside_other_loss(sides, before) else _loss(sides, ratio)
    if gradients.ratio and ratio > 0 and _is_loss_scale(gradients.ratio / ratio) and not _is_loss_scale(ratio):
        yield from _size_of_gradients(sides, gradients, ratio)


def _is_inside_other_loss(sides: Sides, difference: Difference) -> bool:
    """Whether one side calls a softmax or sigmoid that the other side's loss function applies by itself."""
    if difference.kind != "structure":
        return False
    side, other = (sides.reference, sides.port) if difference.port is None else (sides.port, sides.reference)
    call = side.calls[(difference.reference if difference.port is None else difference.port) or 0]
    return call.family in ("softmax", "logsoftmax", "sigmoid") and _takes_logits(other) and not _takes_logits(side)


def _takes_logits(side: Side) -> bool:
    return any(re.search(r"logits|^cross_?entropy", call.name.lower()) for call in side.calls if call.family == "loss")


def _loss_ratio(sides: Sides) -> float:
    ours, theirs = sides.port.loss or 0.0, sides.reference.loss
    return ours / theirs if theirs else 1.0 + ours


def loss_differs(sides: Sides) -> bool:
    gradients, ratio = GradientGaps(sides), _loss_ratio(sides)
    # A script may divide by the number of accumulated batches in its loss, or later.
    pair = sides.port, sides.reference
    ours, theirs = ({1, side.accumulation} for side in pair)
    if all(side.label_count for side in pair) and ours == theirs:
        ours = theirs = {1}
    # One that divides by the count of all ranks' labels multiplies by the number of ranks.
    ranks = [{1, side.processes if side.label_count else 1} for side in pair]
    ratios = {ratio * a / b * d / c for a, b, c, d in product(ours, theirs, *ranks)}
    calls_agree = sides.replay.loss_calls_agree
    if any(abs(each - 1) <= sides.tolerance for each in ratios):
        return bool(gradients.others() and _loss_setting(sides))
    is_scaled = any(map(_is_loss_scale, ratios))
    if gradients.agree:
        return calls_agree is False and not is_scaled and not _is_count(sides, ratio)
    may_be_a_sum = _is_count(sides, ratio) and (calls_agree is None or bool(_loss_setting(sides)))
    return not is_scaled or calls_agree is False or may_be_a_sum


def _is_count(sides: Sides, ratio: float) -> bool:
    """Whether the ratio is the number of samples, labels or outputs."""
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
    calls, values = [each for each in sides.port.calls if each.family == "loss"], f"{ours:.6g}, and the reference's"
    if sides.replay.labels_differ:
        what = f"On the same batch its loss function is given other labels. The loss is {values} {theirs:.6g}."
        why = _loss_setting(sides) or "Check what the step does to the labels."
        return Lead("loss", None, what, why, line=calls[0].line)
    what = f"On the same outputs and labels the loss is {values} {theirs:.6g}"
    is_count = _is_count(sides, ratio)
    why = _loss_setting(sides) or (explain("loss", "count") if is_count else "")
    if not why:
        names = [[call.name for call in side.calls if call.family == "loss"] for side in (sides.port, sides.reference)]
        plain = [[name.lower().replace("_", "").removesuffix("loss") for name in each] for each in names]
        why = explain("loss", "class", "", *map(" + ".join, names)) if all(names) and plain[0] != plain[1] else ""
    line = next((call.made_at or call.line for call in calls), sides.port.line)
    return Lead("loss", None, f"{what}: {times(ratio)} it." if is_count else f"{what}.", why, line=line)


def _size_of_gradients(sides: Sides, gradients: GradientGaps, explained: float) -> Iterator[Lead]:
    ratio = (gradients.ratio or explained) / explained
    if abs(ratio - 1) <= gradients.tolerance:
        return
    is_summed = math.isclose(ratio, sides.port.processes, rel_tol=1e-3)
    if gradients.zeroed and gradients.zeroed == set(gradients.ratios) and not (is_summed or _is_loss_scale(ratio)):
        yield _scaled_branch(sides, min(gradients.zeroed), ratio)
    else:
        sign = "summed" if is_summed else ("small" if ratio < 1 else "large") if _is_loss_scale(ratio) else ""
        what = f"The gradients that reach the optimizer are {times(ratio)} the reference's."
        yield Lead("update", None, what, explain("gradient", sign, sides.port.framework), "size")


def _scaled_branch(sides: Sides, number: int, ratio: float) -> Lead:
    weight = sides.port.weights[number]
    what = f"Its `{weight.name}` starts at zero, and gets a gradient that is {times(ratio)} the reference's."
    return Lead("wiring", weight.path or weight.name, what, explain("gradient", "branch"), "branch", weight.position)


def _direction_of_gradients(sides: Sides, gradients: GradientGaps) -> Iterator[Lead]:
    errors = gradients.others()
    if errors and not any(weight.gradient_norm for weight in sides.port.weights):
        what = "All of the port's gradients are zero or missing at the update, and the reference's are not."
        line = next((group.step_line for group in sides.port.groups), None)
        yield Lead("update", None, what, explain("gradient", "none", sides.port.framework), "none", line=line)
    elif errors and gradients.zeroed.issuperset(errors) and gradients.zeroed != set(gradients.ratios):
        yield _scaled_branch(sides, min(errors), gradients.ratios[min(errors)] / (gradients.common or 1.0))
    elif errors:
        number = max(errors, key=lambda number: (sides.port.weights[number].position, errors[number]))
        weight = sides.port.weights[number]
        what = (
            f"The gradient of its `{weight.name}` differs by {percent(errors[number])} from the reference's, "
            f"though the loss agrees. Those of {len(errors)} weights differ, and this is the last of them."
        )
        why = explain("gradient", "blocked")
        yield Lead("update", weight.path or weight.name, what, why, "direction", weight.position)
