"""Turns a replay into findings, one for each cause and the most harmful first, and says what it did not cover."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from autotune.compare import backward, forward, loop, optimizer, start, structure
from autotune.compare.evidence import Lead, Sides, listed, percent
from autotune.compare.schema import Replay, Side
from autotune.core.comparison import PortComparison, PortFinding

# What is learnt comes before how fast it is learnt. The kinds of the forward pass come in the order of their layers.
HARM = "data,checkpoint,structure layer wiring,loss,ranks,update,precision,schedule,evaluation,dropout,init,statistics"
PARTS = ("data", "weights", "layers", "loss", "gradients", "optimizer", "schedule", "ranks", "evaluation", "precision")
LEAST_SHARE = 0.5  # of the weights that must pair


def judge(reference: Side, replays: Sequence[Replay]) -> PortComparison:
    theirs, port = [reference, *reference.later], replays[0].port
    counts = {sum(not side.is_evaluation for side in sides) for sides in (theirs, [each.port for each in replays])}
    is_split = len(counts) > 1 or port.has_other_losses or reference.has_other_losses
    every = [Sides(theirs[each.partner], each, is_split) for each in replays]
    passes, first = [sides for sides in every if not sides.port.is_evaluation], Sides(reference, replays[0])
    calls = ((a, b) for sides in passes for _, a, b in sides.calls() if a.family != "loss")
    paired, unpaired = sum(a.is_module or b.is_module for a, b in calls), _unpaired(passes[0])
    if (likeness := max(map(structure.likeness, passes))) < LEAST_SHARE and not is_split:
        evidence = (
            f"these do not look like the same model: {percent(likeness) if likeness else 'none'} of the weights "
            "have a partner of their shape. Check that the recording and the command belong together."
        )
        gap = "layers: the two models could not be paired, and so nothing else was compared"
        return PortComparison((PortFinding("structure", None, evidence, port.line),), paired, unpaired, (), (), (gap,))
    leads = [_with_line(sides, lead) for sides in passes for lead in _leads(sides)]
    leads += loop.ranks(first)
    if any(lead.kind == "loss" and lead.cause is None for lead in leads):  # It changes the other passes' gradients.
        leads = [lead for lead in leads if lead.cause != "direction"]
    for sides in (each for each in every if each.port.is_evaluation):
        sides.port.shape_varies = port.shape_varies or reference.shape_varies
        leads += _evaluation(sides, {(lead.kind, lead.cause) for lead in leads})
    gaps = dict(item for sides in passes for item in _gaps(sides, first) if item[1])
    gaps |= {part: why for part, why in _other_gaps(first, every) if why}
    seen = {"ranks": port.processes > 1, "evaluation": every != passes, "precision": "activations" in reference.types}
    names = {"evaluation": "evaluation's forward pass"}
    checked = tuple(names.get(part, part) for part in PARTS if part not in gaps and seen.get(part, True))
    unchecked = tuple(f"{part}: {gaps[part]}" for part in PARTS if part in gaps)
    return PortComparison(_merged(leads), paired, unpaired, tuple(_notes(first, every != passes)), checked, unchecked)


def _leads(sides: Sides) -> Iterator[Lead]:
    if structure.likeness(sides) < LEAST_SHARE:
        return
    leads = [*start.data(sides), *forward.layers(sides)]
    first = min((lead.position for lead in leads if lead.kind != "statistics"), default=len(sides.port.calls))
    leads += structure.structure(sides, -1 if any(lead.kind == "data" for lead in leads) else first)
    loaded = list(start.checkpoint(sides))
    yield from (*leads, *loaded, *start.init(sides, {lead.module for lead in loaded}))
    checks = forward.dropout, backward.loss_and_gradients, loop.gradient_handling, loop.mode_after_evaluation
    for check in (*checks, loop.precision, optimizer.update, optimizer.schedule):
        yield from check(sides)


def _evaluation(sides: Sides, known: set[tuple[str, Hashable]]) -> Iterator[Lead]:
    """Yields only what training has not shown already. Each side may or may not compute a loss here."""
    if sides.port.scores_latest != sides.reference.scores_latest:
        says = ["the latest weights", "an average or an older copy"][:: 1 if sides.port.scores_latest else -1]
        what = f"The port scores {says[0]}, and the reference {says[1]}."
        yield Lead("update", None, what, "", "scored", line=sides.port.line, harm="evaluation")
    # Other samples alone prove nothing, as a correct port may shuffle those that it scores.
    if (sides.port.seen_share or 0) > 0.9 and sides.reference.seen_share == 0 and sides.replay.fed[:1] == [0]:
        what = "The port's first evaluation scores samples that it has trained on, and the reference's does not."
        yield Lead("data", None, what, "Give it the validation data.", "seen", line=sides.port.line, harm="evaluation")
    if structure.likeness(sides) >= LEAST_SHARE and not any(kind == "structure" for kind, _ in known):
        for lead in (*start.data(sides), *forward.layers(sides), *forward.dropout(sides)):
            is_told = (lead.kind, lead.cause) in known or (lead.kind == "data" and any(k == "data" for k, _ in known))
            if lead.kind != "statistics" and not is_told:
                what = f"In evaluation: {lead.what}"
                yield replace(_with_line(sides, lead), what=what, harm="evaluation")


def _with_line(sides: Sides, lead: Lead) -> Lead:
    """A layer's settings are in the line that constructs it, and what it is given is in the line that calls it."""
    port, line = sides.port, None
    if lead.kind == "schedule":
        line = port.groups[0].line
    elif lead.module and port.calls:
        call = port.calls[min(lead.position, len(port.calls) - 1)]
        line = call.line if lead.kind in ("wiring", "update") else call.made_at or call.line
    return replace(lead, line=lead.line or line or port.line)


def _merged(leads: Sequence[Lead]) -> tuple[PortFinding, ...]:
    def harm(lead: Lead) -> tuple[bool, int, int]:
        return (
            lead.is_slight,
            next(rank for rank, kinds in enumerate(HARM.split(",")) if (lead.harm or lead.kind) in kinds),
            lead.position,
        )

    causes: dict[Hashable, list[Lead]] = {}
    for lead in sorted(leads, key=lambda lead: harm(lead)[1:]):
        causes.setdefault((lead.harm, lead.kind if lead.cause != "training" else "", lead.cause), []).append(lead)
    findings = []
    for first, *rest in sorted(causes.values(), key=lambda group: min(map(harm, group))):
        others = listed(lead.module for lead in rest if lead.module != first.module)
        values = ", with the reference's own value at each," if any(lead.why != first.why for lead in rest) else ""
        evidence = " ".join(filter(None, (first.what, first.why, others and f"Likewise{values} at {others}.")))
        findings.append(PortFinding(first.kind, first.module or None, evidence, first.line))
    return tuple(findings)


def _unpaired(sides: Sides) -> tuple[str, ...]:
    paired, sources = {i for i, _ in sides.replay.pairs}, sides.replay.sources
    alone = (call for i, call in enumerate(sides.port.calls) if i not in paired and call.is_module)
    kept = (call for call in alone if call.family != "loss" and not any(sources[number] for number in call.weights))
    return tuple(dict.fromkeys(call.path for call in kept))


def extent(reference: Side) -> str | None:
    """Says what a recording that is not whole has."""
    parts = []
    if reference.samples < reference.batch_size:
        parts.append(f"{reference.samples} of the batch's {reference.batch_size} samples")
    if reference.left_out:
        parts.append(f"the values of {len(reference.calls) - reference.left_out} of its {len(reference.calls)} calls")
    return f"The reference is recorded in part, to fit the size limit: {', and '.join(parts)}." if parts else None


def _gaps(sides: Sides, first: Sides) -> Iterator[tuple[str, str]]:
    """Yields each part of one pass with the reason, if any, why a fault could hide in it. A later reason is better."""
    port, reference, replay = sides.port, sides.reference, sides.replay
    if not any(j is not None for j in replay.fed) and not (port.first_layer_input and reference.first_layer_input):
        yield "data", "no tensor of the port's batch has a counterpart in the reference's"
    loss = backward.loss_gap(sides)
    yield "layers", _layers_gap(sides)
    if reference.left_out:
        yield from ((part, "the recording had no room for all: raise `--max-size`") for part in ("weights", "layers"))
    trained = [n for n, weight in enumerate(port.weights) if weight.group is not None and weight.size in port.trained]
    used = [port.weights[n] for n in trained if n not in replay.gradients and _has_gradient(sides, n)]
    if used:
        yield "gradients", f"a difference or a gap comes after {listed(each.path or each.name for each in used)}"
    yield "loss", loss
    if loss or backward.loss_differs(sides):
        yield "gradients", "they can be compared only once the loss agrees"
    yield "schedule", optimizer.schedule_gap(sides, first)
    for name, side in ("port", port), ("reference", reference):
        if all(weight.group is None for weight in side.weights):
            why = (
                f"the {name}'s optimizer holds copies of the weights"
                if side.groups
                else f"no optimizer's step was seen in the {name}"
            )
            yield from ((part, why) for part in ("gradients", "optimizer", "schedule"))
        elif side.format > 1 and not all(group.norms[2:] for group in side.groups) and side is first.port:
            yield (
                "optimizer",
                "the port ended before its third update, which shows how gradients are cleared and clipped",
            )


def _has_gradient(sides: Sides, number: int) -> bool:
    theirs = (sides.reference.weights[other] for other in sides.replay.sources[number])
    return any(weight.gradient_norm for weight in (sides.port.weights[number], *theirs))


def _layers_gap(sides: Sides) -> str:
    replay = sides.replay
    if random := listed(sides.module_from(each.seen_at) for each in replay.differences if each.kind == "unchecked"):
        return f"what leads to {random} is random, or comes from the port's own batch"
    if structure.likeness(sides) < LEAST_SHARE or not any(a.weights and b.weights for _, a, b in sides.calls()):
        return "the two sides cut their weights into layers in different ways"
    places = listed(sides.port.calls[i].path for i in replay.uncompared)
    return places and f"{places} could not be given the reference's weights and input"


def _other_gaps(first: Sides, every: Sequence[Sides]) -> Iterator[tuple[str, str]]:
    yield "ranks", loop.ranks_gap(first)
    if first.port.was_cut and any(side.is_evaluation for side in first.reference.later):
        yield "evaluation", "" if any(each.port.is_evaluation for each in every) else "the port's did not come in time"
    yield from (("evaluation", _layers_gap(sides)) for sides in every if sides.port.is_evaluation)
    if any(sides.port.left_in_eval and sides.reference.left_in_eval is None for sides in every):
        yield "evaluation", "the port trains on in evaluation mode after it, and the recording has no such step"
    yield from (*first.reference.unchecked.items(), *first.port.unchecked.items())


def _notes(sides: Sides, is_evaluated: bool) -> Iterator[str]:
    port, reference = sides.port, sides.reference
    yield from filter(None, [extent(reference)])
    if not (port.exact and reference.exact):
        yield f"One side has no true fp32, so differences under {percent(sides.tolerance)} were passed over."
    if None in sides.replay.fed or not sides.replay.fed:
        yield "Part of the port's batch has no counterpart in the reference's, so the port kept its own there."
    yield from loop.type_notes(sides)
    if reference.varying and port.varying == reference.varying and port.numbers != reference.numbers:
        yield "The loss takes numbers that change at each step, as mixup's weight does. It was given the reference's."
    if port.is_unsharded or reference.is_unsharded:
        yield "FSDP and ZeRO were run with whole weights on every rank, so their own sharding was not tried."
    if any(start.is_only_zeroed(*pair) for pair in sides.weights()):
        yield "Some biases start at zero on one side and at small random values on the other, which seldom matters."
    if reference.format == 1:
        yield "Record the reference again to compare clipping, evaluation and types too: this recording has none."
    elif not is_evaluated:
        name = "port" if any(side.is_evaluation for side in reference.later) else "reference"
        yield f"No evaluation was compared, as none was seen in the {name}."
    else:
        yield "Of the evaluation, only the first batch's range, shape and forward pass were compared."
        yield "The evaluation's metric itself and its choice of samples were not compared."
        but = "" if None in (port.left_in_eval, reference.left_in_eval) else ", but for the first one's training mode"
        yield f"The training steps after an evaluation were not compared{but}."
    if port.groups and reference.groups:
        ours, theirs = port.groups[0], reference.groups[0]
        if ours.is_assumed or theirs.is_assumed:
            yield "The learning rate's scheduler is taken to be stepped once an epoch, which was too long to wait for."
        if (last := optimizer.common_steps(ours, theirs)[-1] + 1) < 0.9 * (ours.length or theirs.length or 1e9):
            yield f"The learning rate was compared up to update {last}."
