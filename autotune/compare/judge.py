"""Turns a replay into findings, one for each cause and the most harmful first, and says what it did not cover."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from autotune_kit._step.schema import Replay, Side

from autotune.compare import backward, evaluation, forward, loop, start, structure
from autotune.compare.causes import explain
from autotune.compare.evidence import Lead, Sides, listed, percent
from autotune.compare.structure import LEAST_SHARE
from autotune.core.comparison import PortComparison, PortFinding

# What is learnt comes before how fast it is learnt. The kinds of the forward pass come in the order of their layers.
HARM: tuple[str, ...] = ("data", "checkpoint", "teacher", "structure layer wiring", "loss", "ranks", "update")
HARM += ("precision", "schedule", "evaluation", "dropout", "init", "statistics")
_UNSHARDED = "FSDP and ZeRO ran with whole weights on every rank"
PARTS = "data weights layers loss gradients optimizer schedule ranks evaluation metric precision"


def judge(reference: Side, replays: Sequence[Replay]) -> PortComparison:
    theirs, port = [reference, *reference.later], replays[0].port
    roles = [Counter(side.role for side in sides) for sides in (theirs, [each.port for each in replays])]
    is_split = roles[0]["training"] != roles[1]["training"] or port.has_other_losses or reference.has_other_losses
    every = [Sides(theirs[each.partner], each, is_split) for each in replays]
    passes, first = [sides for sides in every if sides.port.role == "training"], Sides(reference, replays[0])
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
    gaps = {part: why for sides in passes for part, why in _gaps(sides, first) if why}
    left_out = {"sharding": _UNSHARDED} if port.is_unsharded or reference.is_unsharded else {}
    why = max(start.pairing_gap(each) if each.port.inputs[1:] else "" for each in passes)
    if why and all(lead.kind != "data" for lead in leads):
        left_out["pairing of inputs and targets"] = why
    notes = list(_notes(first, is_evaluated := bool(roles[1]["evaluation"])))
    for sides in (each for each in every if each.port.role != "training"):
        sides.port.shape_varies = port.shape_varies or reference.shape_varies
        found = [_with_line(sides, lead) for lead in evaluation.inference(sides, leads)]
        if sides.port.role == "evaluation":
            outcome, text = evaluation.metric(sides)
            if outcome == "differs":
                found.append(Lead("metric", None, text, explain("metric", "value"), line=sides.port.line))
            elif outcome != "agrees":
                (gaps if outcome == "unchecked" else left_out)["metric"] = text
            elif text:
                notes.append(text)
        elif found:  # Another teacher explains another range of its output, which is in the batch.
            leads = [lead for lead in leads if not str(lead.cause).startswith("range")]
        leads += (replace(lead, harm=sides.port.role) for lead in found)
    gaps |= {part: why for part, why in _other_gaps(first, every, roles[0] - roles[1]) if why}
    seen = {"ranks": port.processes > 1, "precision": bool(reference.types)}
    seen["evaluation"] = seen["metric"] = is_evaluated
    checked = [part for part in PARTS.split() if part not in gaps | left_out and seen.get(part, True)]
    return PortComparison(
        _merged(leads),
        paired,
        unpaired,
        tuple(notes),
        tuple("evaluation's forward pass" if part == "evaluation" else part for part in checked),
        tuple(f"{part}: {gaps[part]}" for part in PARTS.split() if part in gaps),
        tuple(f"{part}: {why}" for part, why in left_out.items()),
    )


def _leads(sides: Sides) -> Iterator[Lead]:
    if structure.likeness(sides) < LEAST_SHARE:
        return
    leads = [*start.data(sides), *forward.layers(sides)]
    first = min((lead.position for lead in leads if lead.kind != "statistics"), default=len(sides.port.calls))
    leads += structure.structure(sides, -1 if any(lead.kind == "data" for lead in leads) else first)
    loaded = list(start.checkpoint(sides))
    yield from (*leads, *loaded, *start.init(sides, {lead.module for lead in loaded}))
    checks = forward.dropout, backward.loss_and_gradients, loop.gradient_handling, loop.mode_after_evaluation
    for check in (*checks, loop.precision, loop.update, loop.schedule):
        yield from check(sides)


def _with_line(sides: Sides, lead: Lead) -> Lead:
    """A layer's settings are in the line that constructs it, and what it is given is in the line that calls it."""
    port, line = sides.port, None
    if lead.kind == "schedule":
        line = port.groups[0].line
    elif lead.module and port.calls and lead.cause != "training":  # The mode is set before the pass.
        call = port.calls[min(lead.position, len(port.calls) - 1)]
        line = call.line if lead.kind in ("wiring", "update") else call.made_at or call.line
    return replace(lead, line=lead.line or line or port.line)


def _merged(leads: Sequence[Lead]) -> tuple[PortFinding, ...]:
    def harm(lead: Lead) -> tuple[bool, int, int]:
        rank = next(rank for rank, kinds in enumerate(HARM) if (lead.harm or lead.kind) in kinds)
        return lead.is_slight, rank, lead.position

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
    yield "data", start.data_gap(sides)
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
    yield "schedule", loop.schedule_gap(sides, first)
    for name, side in ("port", port), ("reference", reference):
        if all(weight.group is None for weight in side.weights):
            copies = side.groups and f"the {name}'s optimizer holds copies of the weights"
            for part in "gradients", "optimizer", "schedule":
                yield part, copies or f"no optimizer's step was seen in the {name}"
        elif side is first.port and not all(group.norms[2:] for group in side.groups):
            yield "optimizer", "the port ended before its third update, which shows how it clears and clips gradients"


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


def _other_gaps(first: Sides, every: Sequence[Sides], missing: Counter[str]) -> Iterator[tuple[str, str]]:
    """`missing` counts, by role, the passes that only the reference made."""
    yield "ranks", loop.ranks_gap(first)
    if missing["evaluation"] and first.port.was_cut:
        yield "evaluation", "the port's did not come in time"
    if missing["teacher"]:
        yield "data", "a model that runs beside the reference's step, such as a teacher, was not seen beside the port's"
    for sides in (each for each in every if each.port.role != "training"):
        yield "data" if sides.port.role == "teacher" else "evaluation", _layers_gap(sides)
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
    if len(port.inputs) == 1 and (why := start.pairing_gap(sides)):
        yield f"{why.capitalize()}."
    yield from loop.type_notes(sides)
    if reference.varying and port.varying == reference.varying and port.numbers != reference.numbers:
        yield "The loss takes numbers that change at each step, as mixup's weight does. It was given the reference's."
    if any(start.is_only_zeroed(*pair) for pair in sides.weights()):
        yield "Some biases start at zero on one side and at small random values on the other, which seldom matters."
    if reference.format == 1:
        yield "Record the reference again to compare clipping, evaluation and types too: this recording has none."
    elif not is_evaluated:
        name = "port" if any(side.role == "evaluation" for side in reference.later) else "reference"
        yield f"No evaluation was compared, as none was seen in the {name}."
    else:
        yield "The evaluation's choice of samples was not compared, nor its forward pass after the first batch."
        but = "" if None in (port.left_in_eval, reference.left_in_eval) else ", but for the first one's training mode"
        yield f"The training steps after an evaluation were not compared{but}."
    if port.groups and reference.groups:
        ours, theirs = port.groups[0], reference.groups[0]
        if ours.is_assumed or theirs.is_assumed:
            yield "The learning rate's scheduler is taken to be stepped once an epoch, which was too long to wait for."
        if (last := loop.common_steps(ours, theirs)[-1] + 1) < 0.9 * (ours.length or theirs.length or 1e9):
            yield f"The learning rate was compared up to update {last}."
