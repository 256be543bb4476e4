"""The optimizer: which weights it trains, by what rule, and at what rate over the run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autotune_kit._step.schema import Group, Weight

from autotune.compare.causes import explain
from autotune.compare.evidence import Lead, Sides, differ, percent

RULE_TOLERANCE = 3e-4
# MindSpore's `nn.Adam` adds epsilon before its bias correction, which makes it up to 32 times as large at first.
EPSILON_SHARE = 32 / 0.01  # the first trial gradient is 0.01
SETTINGS = ("weight_decay", "momentum", "nesterov", "dampening", "beta1", "beta2", "alpha", "eps", "amsgrad")
RATE_TOLERANCE = 0.003
CHANGE = 0.05  # of the first rate, at which a schedule is said to have changed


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
