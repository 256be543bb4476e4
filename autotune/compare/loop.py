"""What the training loop does around a step: clearing and clipping gradients, the ranks, and the types it uses."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice

from autotune_kit._step.schema import FACTORS, Group

from autotune.compare.causes import explain
from autotune.compare.evidence import Lead, Sides, label, percent

ROUNDING_MARGIN = 4  # An error in half precision counts once it is this many times what rounding explains.
_RANKS = {
    "weights": "The ranks start from different weights.",
    "optimizers": "The ranks' optimizers are set up differently.",
    "gradients": "The ranks' weights differ after the first update, as their optimizers get different gradients.",
    "clipping": "The ranks' weights differ after a later update, as if its large gradients came in different sizes.",
    "rates": "The ranks have different learning rates.",
    "outputs": "On the same weights and batch, the ranks compute different values.",
}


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
