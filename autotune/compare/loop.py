"""What happens around a step: the gradients' handling, the ranks, the types, and the optimizer's rule and rate."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from autotune_kit._step.schema import FACTORS, Group, Weight

from autotune.compare.causes import explain
from autotune.compare.evidence import Lead, Sides, differ, label, percent

ROUNDING_MARGIN = 4  # An error in half precision counts once it is this many times what rounding explains.
_RANKS = {
    "weights": "The ranks start from different weights.",
    "optimizers": "The ranks' optimizers are set up differently.",
    "gradients": "The ranks' weights differ after the first update, as their optimizers get different gradients.",
    "clipping": "The ranks' weights differ after a later update, as if its large gradients came in different sizes.",
    "rates": "The ranks have different learning rates.",
    "outputs": "On the same weights and batch, the ranks compute different values.",
}
RULE_TOLERANCE = 3e-4
# MindSpore's `nn.Adam` adds epsilon before its bias correction, which makes it up to 32 times as large at first.
EPSILON_SHARE = 32 / 0.01  # the first trial gradient is 0.01
SETTINGS = ("weight_decay", "momentum", "nesterov", "dampening", "beta1", "beta2", "alpha", "eps", "amsgrad")
RATE_TOLERANCE = 0.003
CHANGE = 0.05  # of the first rate, at which a schedule is said to have changed


def gradient_handling(sides: Sides) -> Iterator[Lead]:
    groups = {id(ours): (ours, theirs) for weight, _, ours, theirs in sides.trained() if weight.gradient_norm > 0}
    for ours, theirs in () if sides.is_split else groups.values():
        if _keeps_gradients(ours) != _keeps_gradients(theirs) and ours.norms[1:]:
            who = ("port", "reference") if _keeps_gradients(ours) else ("reference", "port")
            what = f"The {who[0]}'s second update still holds the gradients of its first, and the {who[1]}'s does not."
            yield Lead("update", None, what, explain("gradient", f"kept by the {who[0]}"), "kept", line=ours.step_line)
        elif ours.norms[2:] and theirs.norms[2:]:
            a, b = _limit(ours), _limit(theirs)
            if not math.isclose(a, b, rel_tol=0.05) and not {"gradients", "clipping"} & {*sides.port.ranks_differ}:
                says = [f"clips large gradients to a norm of {n:.3g}" if n else "does not clip" for n in (a, b)]
                what = f"The port {says[0]}, and the reference {says[1]}."
                yield Lead("update", None, what, "", "clip", line=ours.step_line)


def mode_after_evaluation(sides: Sides) -> Iterator[Lead]:
    ours, theirs = sides.port.left_in_eval, sides.reference.left_in_eval
    if ours is not None and theirs is not None and bool(ours) != bool(theirs):
        who, i = (("port", "reference"), ours[0]) if ours else (("reference", "port"), sides.position_of(theirs[0]))
        what = f"After an evaluation the {who[0]} trains on in evaluation mode here, and the {who[1]} does not."
        why = explain("mode", "left", sides.port.framework) if ours else ""
        yield Lead("update", sides.module_from(i), what, why, "mode", i, line=sides.port.line)


def _keeps_gradients(group: Group) -> bool:
    return len(group.norms) > 1 and group.norms[1] > group.norms[0] / 2 > 0


def _limit(group: Group) -> float:
    """Returns the norm to which the large gradients of the third update were cut, or 0."""
    large = abs(group.norms[2])
    return large if large < group.norms[0] * FACTORS[2] / 2 else 0.0


def ranks(sides: Sides) -> Iterator[Lead]:
    port, reference = sides.port, sides.reference
    line = next((group.step_line for group in port.groups), None)
    is_same_batch = sides.port.loss is not None and None not in sides.replay.fed and "weights" not in port.ranks_differ
    found = [name for name in _RANKS if name in port.ranks_differ and (name != "outputs" or is_same_batch)]
    parted = [name for name in found if name in ("optimizers", "gradients", "clipping")]  # Each explains the next.
    for name in (each for each in found if each not in parted[1:] and not ranks_gap(sides)):
        why = explain("ranks", name, port.framework)
        yield Lead("update", port.ranks_differ[name], _RANKS[name], why, name, line=line, harm="ranks")
    is_shared = [side.processes > 1 and "batches" not in side.ranks_differ for side in (port, reference)]
    if is_shared == [True, False] and port.inputs and port.groups and not ranks_gap(sides):
        yield Lead("data", None, "Every rank has the same first batch.", explain("ranks", "batches"), line=port.line)


def ranks_gap(sides: Sides) -> str:
    if {*sides.reference.ranks_differ} - {"batches", "outputs"}:
        return "the reference's own hold different weights or gradients, as those of a model-parallel run do"
    if sides.port.processes > 1 and not sides.port.groups:
        return "no update was seen"
    return sides.port.unchecked.get("ranks", "") or sides.reference.unchecked.get("ranks", "")


def precision(sides: Sides) -> Iterator[Lead]:
    port, reference = sides.port, sides.reference
    for ours, theirs in sides.weights():
        if _is_narrower(ours.dtype, theirs.dtype) and ours.group is not None:
            what = f"It keeps and updates `{ours.name}` in {ours.dtype}, and the reference in {theirs.dtype}."
            yield Lead("update", ours.path or ours.name, what, explain("type", "weights"), "type", ours.position)
    for name, dtype in port.types.items():
        if name not in ("activations", "gradients") and _is_narrower(dtype, reference.types.get(name, "")):
            what = f"The port keeps the buffer `{name}` in {dtype}, and the reference in {reference.types[name]}."
            yield Lead("layer", None, what, explain("type", "buffer"), "buffer")
    yield from islice(_half_precision_errors(sides), 1)  # All that follows the first is off as well.


def type_notes(sides: Sides) -> Iterator[str]:
    """A port may well compute in another type than its reference, so this is no finding."""
    ours, theirs = sides.port.types, sides.reference.types
    for name in ("activations", "gradients"):
        if theirs.get(name, ours[name]) != ours[name]:
            yield f"The port has its {name} in {ours[name]}, and the reference in {theirs[name]}."


def _half_precision_errors(sides: Sides) -> Iterator[Lead]:
    port, partners = sides.port, dict(sides.replay.pairs)
    noise = {(each.part, each.number): each.error for each in sides.reference.rounding}
    for each in port.rounding:
        weight = port.weights[each.number] if each.part == "gradient" else None
        others = sides.replay.sources[each.number] if weight else [partners.get(each.number, -1)]
        # A value with no partner may be as far off as the reference's worst.
        known = [noise.get((each.part, number), 0.0) for number in others if number >= 0] or noise.values()
        if each.error > ROUNDING_MARGIN * (explained := max([each.expected, *known])):
            i = weight.position if weight else each.number
            subject = f"gradient of its `{weight.name}`" if weight else f"{each.part} of {label(port.calls[i])}"
            what = f"In {port.types['activations']} the {subject} is off by {percent(each.error)} from the port's own"
            what += f" fp32, where rounding explains {percent(explained)}."
            kind = {"input": "wiring", "output": "layer", "gradient": "update"}[each.part]
            yield Lead(kind, sides.module_from(i), what, explain("type", "kernel"), "half", i, harm="precision")


def _is_narrower(ours: str, theirs: str) -> bool:
    return ours.endswith("16") and theirs.endswith(("32", "64"))


def update(sides: Sides) -> Iterator[Lead]:
    if sides.port.groups and sides.reference.groups:
        for ours, theirs in sides.weights():
            if (ours.group is None) != (theirs.group is None) and (ours.gradient_norm or theirs.gradient_norm):
                who = ("reference", "port") if ours.group is None else ("port", "reference")
                what = f"The {who[0]} trains its `{ours.name}`, and the {who[1]} has it frozen or in no optimizer."
                yield Lead("update", ours.path or ours.name, what, "", who, ours.position, sides.port.groups[0].line)
    trained = list(sides.trained())
    differing = [each for each in trained if _rule_differs(*each)]
    for ours, theirs, our_group, their_group in differing:
        gap = _gap(ours.moves, theirs.moves)
        size = f": on the same gradients and rate, its updates differ by {percent(gap)}" if gap > RULE_TOLERANCE else ""
        what = f"{our_group.optimizer} is not set up as the reference's {their_group.optimizer} is{size}."
        module = None if len(differing) == len(trained) else ours.path or ours.name
        why = _rule_cause(ours, our_group, their_group, sides.port.framework)
        if why and module:
            why += " That is for these weights only, in a parameter group of their own: leave the others as they are."
        yield Lead("update", module, what, why, "rule", ours.position, our_group.line)


def _gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    largest = max(map(abs, (*ours, *theirs)), default=0.0)
    return max(abs(a - b) for a, b in zip(ours, theirs, strict=False)) / largest if largest else 0.0


def _rule_differs(ours: Weight, theirs: Weight, our_group: Group, their_group: Group) -> bool:
    a, b = (group.settings.get("eps") if "beta1" in group.settings else None for group in (our_group, their_group))
    allowed = RULE_TOLERANCE + (EPSILON_SHARE * a if isinstance(a, float) else 0.0)
    # MindSpore's `nn.Momentum` ignores `use_nesterov` on a CPU, but not on the device that will train.
    is_declared = differ(a, b) or differ(*(group.settings.get("nesterov") for group in (our_group, their_group)))
    return is_declared or _gap(ours.moves, theirs.moves) > allowed


def _rule_cause(weight: Weight, ours: Group, theirs: Group, framework: str) -> str:
    causes, names = [], (ours.optimizer, theirs.optimizer)
    is_coupled = names == ("Adam", "AdamW")
    is_one_rule = {*names} == {"Momentum", "SGD"} or (is_coupled and not ours.settings.get("weight_decay"))
    if not is_one_rule and (ours.optimizer != theirs.optimizer or ours.optimizer == "Adagrad"):
        causes.append(explain(ours.optimizer, "coupled" if is_coupled else "class", framework, *names))
    for name in SETTINGS:
        a, b = ours.settings.get(name), theirs.settings.get(name)
        if differ(a, b):
            is_skipped = name == "weight_decay" and not a and weight.name in ("gamma", "beta")
            causes.append(explain(ours.optimizer, "undecayed norm" if is_skipped else name, framework, a, b))
    return " ".join(causes)


def schedule(sides: Sides) -> Iterator[Lead]:
    groups = {(ours.group, theirs.group): (ours, a, b) for ours, theirs, a, b in reversed(list(sides.trained()))}
    leads = [(weight, _schedule_differs(ours, theirs)) for weight, ours, theirs in groups.values()]
    for weight, found in sorted(leads, key=lambda lead: lead[0].position):
        if found:
            module = None if all(found for _, found in leads) else weight.path or weight.name
            yield Lead("schedule", module, *found)


def schedule_gap(sides: Sides, first: Sides) -> str:
    """Says why a schedule could differ later than it was seen. `first` is the first backward pass."""
    for _, _, ours, theirs in sides.trained():
        last = common_steps(ours, theirs)[-1]
        for name, side, group in ("port", first.port, ours), ("reference", first.reference, theirs):
            changes = group.has_scheduler or len({*ours.rates}) > 1 or len({*theirs.rates}) > 1
            if changes and side.was_cut and not group.read_ahead and group.steps[-1] + 1 != group.length:
                return f"the {name}'s learning rate cannot be read ahead, and was seen only up to update {last + 1}"
    return ""


def common_steps(ours: Group, theirs: Group) -> list[int]:
    return sorted(set(ours.steps) & set(theirs.steps))


def _schedule_differs(our_group: Group, their_group: Group) -> tuple[str, str] | None:
    steps = common_steps(our_group, their_group)
    ours, theirs = (dict(zip(group.steps, group.rates, strict=True)) for group in (our_group, their_group))
    a, b = [ours[step] for step in steps], [theirs[step] for step in steps]
    gaps = {}
    for at in range(len(steps)):
        # To be one step early or late is a matter of counting from 0 or 1.
        beside = (each for each in (at - 1, at + 1) if 0 <= each < len(steps))
        slope = max((abs(b[each] - b[at]) / abs(steps[each] - steps[at]) for each in beside), default=0.0)
        if abs(a[at] - b[at]) > 1.01 * slope + RATE_TOLERANCE * b[at] + 1e-4 * max(b):
            gaps[at] = abs(a[at] - b[at])
    if len(gaps) < min(2, len(steps)) or not gaps:
        return None
    first, worst = min(gaps), max(gaps, key=gaps.__getitem__)
    places = [f"{a[at]:.3g} against {b[at]:.3g} at update {steps[at] + 1}" for at in dict.fromkeys((first, worst))]
    return f"The learning rate is not the reference's: {', and '.join(places)}.", _schedule_cause(steps, a, b)


def _schedule_cause(steps: Sequence[int], ours: Sequence[float], theirs: Sequence[float]) -> str:
    factor = max(ours) / max(theirs) if max(theirs) else 0.0
    if all(abs(a - factor * b) <= 0.01 * max(ours) for a, b in zip(ours, theirs, strict=True)):
        return explain("schedule", "factor", ours=float(f"{factor:.3g}"))
    if min(ours) == max(ours):
        return explain("schedule", "constant")
    if (ours[0] < 0.9 * max(ours)) != (theirs[0] < 0.9 * max(theirs)):
        return explain("schedule", "warm-up")
    a, b = (
        next((step for step, rate in zip(steps, rates, strict=True) if abs(rate - rates[0]) > CHANGE * max(rates)), 1e9)
        for rates in (ours, theirs)
    )
    return explain("schedule", "faster" if 3 * a < b else "slower" if 3 * b < a else "")
