"""Turns a replay into findings: one for each cause, in the order in which to fix them, and what was not checked."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from autotune.compare import backward, forward, optimizer, start, structure
from autotune.compare.evidence import Lead, Sides, percent
from autotune.compare.schema import Replay, Side
from autotune.core.comparison import PortComparison, PortFinding

# The three kinds of the forward pass come in the order of their layers.
RANKS = {"data": 0, "init": 1, "structure": 2, "layer": 2, "wiring": 2, "dropout": 3, "loss": 4, "update": 5}
RANKS |= {"statistics": 6, "schedule": 7}
LEAST_SHARE = 0.5  # of the weights that must pair, and of the paired layers that must be compared
NAMED = 3  # other places of a cause


def judge(reference: Side, replay: Replay) -> PortComparison:
    sides = Sides(reference, replay)
    pairs = [(ours, theirs) for _, ours, theirs in sides.calls() if ours.family != "loss"]
    paired = sum(ours.is_module or theirs.is_module for ours, theirs in pairs)
    if (likeness := structure.likeness(sides)) < LEAST_SHARE:
        evidence = (
            f"these do not look like the same model: {percent(likeness) if likeness else 'none'} of the weights "
            "have a partner of their shape. Check that the recording and the command belong together."
        )
        return PortComparison((PortFinding("structure", None, evidence),), paired, _unpaired(sides), ())
    leads = [*start.data(sides), *forward.layers(sides)]
    first = min((lead.position for lead in leads if lead.kind != "statistics"), default=len(sides.port.calls))
    leads += structure.structure(sides, -1 if any(lead.kind == "data" for lead in leads) else first)
    for check in (start.init, forward.dropout, backward.loss_and_gradients, optimizer.update, optimizer.schedule):
        leads += check(sides)
    findings = _merged(sorted(leads, key=lambda lead: (RANKS[lead.kind], lead.position)))
    layers = sum(bool(ours.weights and theirs.weights) for ours, theirs in pairs) - reference.left_out
    if not findings and replay.compared < max(LEAST_SHARE * layers, 1):
        evidence = f"too few layers could be compared to say that the port agrees: {replay.compared} of {layers}."
        findings = (PortFinding("structure", None, evidence),)
    return PortComparison(findings, paired, _unpaired(sides), tuple(_notes(sides)))


def _merged(leads: Sequence[Lead]) -> tuple[PortFinding, ...]:
    causes: dict[Hashable, list[Lead]] = {}
    for lead in leads:
        causes.setdefault(lead.cause if lead.cause == "training" else (lead.kind, lead.cause), []).append(lead)
    findings = []
    for first, *rest in causes.values():
        others = [f"`{path}`" for path in dict.fromkeys(lead.module for lead in rest) if path and path != first.module]
        more = f" and {len(others) - NAMED} more" if len(others) > NAMED else ""
        likewise = f"Likewise at {', '.join(others[:NAMED])}{more}." if others else ""
        findings.append(
            PortFinding(first.kind, first.module or None, " ".join(filter(None, (first.what, first.why, likewise))))
        )
    return tuple(findings)


def _unpaired(sides: Sides) -> tuple[str, ...]:
    paired, sources = {i for i, _ in sides.replay.pairs}, sides.replay.sources
    alone = (call for i, call in enumerate(sides.port.calls) if i not in paired and call.is_module)
    kept = (call for call in alone if call.family != "loss" and not any(sources[number] for number in call.weights))
    return tuple(dict.fromkeys(call.path for call in kept))


def extent(reference: Side) -> str | None:
    """Of a recording that is not whole."""
    parts = []
    if reference.samples < reference.batch_size:
        parts.append(f"{reference.samples} of the batch's {reference.batch_size} samples")
    if reference.left_out:
        parts.append(f"the values of {len(reference.calls) - reference.left_out} of its {len(reference.calls)} calls")
    return f"The reference is recorded in part, to fit the size limit: {', and '.join(parts)}." if parts else None


def _notes(sides: Sides) -> Iterator[str]:
    port, reference, replay = sides.port, sides.reference, sides.replay
    yield from filter(None, [extent(reference)])
    if not sides.is_exact:
        yield "One side does some arithmetic in half precision, so differences under 1% were passed over."
    if None in replay.fed or not replay.fed:
        yield "Part of the port's batch has no counterpart in the reference's, so the port kept its own there."
    unchecked = [sides.module_from(each.seen_at) for each in replay.differences if each.kind == "unchecked"]
    if unchecked:
        places = ", ".join(f"`{path}`" for path in list(dict.fromkeys(unchecked))[:NAMED])
        yield f"Not checked, as it is random or comes from the port's own batch: what leads to {places}."
    if port.has_other_losses or reference.has_other_losses:
        yield "Only the first backward pass of a step was compared, and not the losses and models of its later ones."
    if any(structure.frozen_model(sides)):
        yield "The loss and the gradients were not compared: only one side's step runs a frozen model."
    elif port.loss is None or reference.loss is None:
        yield "The loss and the gradients were not compared: a part of the loss could not be repeated."
    elif port.groups and (skipped := sum(weight.group is not None for weight in port.weights) - len(replay.gradients)):
        yield f"{skipped} of {len(port.weights)} gradients were not compared: a difference or a gap comes after them."
    if any(start.is_only_zeroed(*pair) for pair in sides.weights()):
        yield "Some biases start at zero on one side and at small random values on the other, which seldom matters."
    yield from _schedule_notes(sides)


def _schedule_notes(sides: Sides) -> Iterator[str]:
    groups = {"port": sides.port.groups, "reference": sides.reference.groups}
    for name, found in groups.items():
        if not found:
            yield f"The update and the schedule were not compared: no optimizer's step was seen in the {name}."
            return
    ours, theirs = groups["port"][0], groups["reference"][0]
    last = optimizer.common_steps(ours, theirs)[-1] + 1
    if assumed := " and ".join(f"the {name}" for name, found in groups.items() if found[0].is_assumed):
        yield f"The learning rate's scheduler is taken to be stepped once an epoch, which was not seen in {assumed}."
    unread = [f"the {name}'s" for name, found in groups.items() if not found[0].read_ahead]
    if unread:
        whose = " and ".join(unread)
        yield f"The learning rate was compared only up to update {last}: {whose} cannot be read ahead."
    elif last < 0.9 * (ours.length or theirs.length or 1e9):
        yield f"The learning rate was compared up to update {last}, as far as both schedules could be read."
