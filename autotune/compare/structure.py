"""Weights that one side alone has, or has in another shape."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from autotune_kit._step.schema import Call, Side, Weight

from autotune.compare.causes import explain
from autotune.compare.evidence import Lead, Sides, label, shape_text

LEAST_SHARE = 0.5  # of the weights that must pair


def likeness(sides: Sides) -> float:
    """The share of the weight matrices that have a partner. One that differs in some of its lengths counts half."""
    shares = []
    halves = [(a, b) for _, a, b in sides.calls() if _lengths(sides.port, a) & _lengths(sides.reference, b)]
    for which, (side, matched) in enumerate(zip((sides.port, sides.reference), _matched(sides), strict=True)):
        near = {number for pair in halves for number in pair[which].weights}
        used = {number for number, weight in enumerate(side.weights) if _is_used(side, number, weight)}
        used -= frozen_model(sides)[which]
        matrices = {number for number in used if len(side.weights[number].shape) > 1} or used
        scores = [1.0 if number in matched else 0.5 * (number in near) for number in matrices]
        shares.append(sum(scores) / len(scores) if scores else 0.0)
    return min(shares)


def _lengths(side: Side, call: Call) -> set[int]:
    return {length for number in call.weights for length in side.weights[number].shape[:2] if length > 1}


def _matched(sides: Sides) -> tuple[set[int], set[int]]:
    sources = sides.replay.sources
    return {number for number, found in enumerate(sources) if found}, {each for found in sources for each in found}


def _is_used(side: Side, number: int, weight: Weight) -> bool:
    is_in_leaf = weight.position < len(side.calls) and number in side.calls[weight.position].weights
    return weight.trainable and (is_in_leaf or weight.gradient_norm > 0)


def _alone(sides: Sides) -> list[set[int]]:
    return [
        {number for number, weight in enumerate(side.weights) if number not in found and _is_used(side, number, weight)}
        for side, found in zip((sides.port, sides.reference), _matched(sides), strict=True)
    ]


def frozen_model(sides: Sides) -> list[set[int]]:
    """Returns each side's weights of a teacher that it runs within the step, and the other side before the step."""
    fed = sides.replay.fed
    other_has_input = len(set(fed) - {None}) < len(sides.reference.inputs), None in fed
    return [
        {number for number in alone if side.weights[number].group is None} if side.groups and has_input else set()
        for side, alone, has_input in zip((sides.port, sides.reference), _alone(sides), other_has_input, strict=True)
    ]


def structure(sides: Sides, is_explained_before: int) -> Iterator[Lead]:
    """After the port's call `is_explained_before`, an input of another size has a known cause."""
    port, reference = sides.port, sides.reference
    left = [alone - frozen for alone, frozen in zip(_alone(sides), frozen_model(sides), strict=True)]
    for i, ours, theirs in sides.calls():
        extra = [port.weights[number] for number in ours.weights if number in left[0]]
        missing = [reference.weights[number] for number in theirs.weights if number in left[1]]
        left[0] -= set(ours.weights)
        left[1] -= set(theirs.weights)
        follows = i > is_explained_before and ours.input and theirs.input and ours.input.size != theirs.input.size
        if (extra or missing) and not (follows and extra and missing):
            is_explained_before = min(is_explained_before, i)
            yield _other_weights(sides, i, ours, theirs, extra, missing)
    if sides.is_split:  # The other side may use those that are left in another backward pass.
        return
    for owner, weights in _by_owner(port, left[0]).items():
        what = f"The port has {_list(weights)} here, and the reference has nothing like it."
        name, position = owner or weights[0].name, weights[0].position
        yield Lead("structure", name, what, "", ("extra", block_pattern(owner)), position)
    for owner, weights in _by_owner(reference, left[1]).items():
        position = sides.position_of(weights[0].position)
        call = next((call for call in reference.calls[weights[0].position :][:1] if call.path == owner), None)
        name = label(call) if call else f"`{owner}`" if owner else "model"
        what = f"The reference's {name} has {_list(weights)} before this point, and the port has nothing like it."
        yield Lead("structure", sides.module_from(position), what, "", ("missing", block_pattern(owner)), position)
    for number in untied(sides):
        weight, shared = port.weights[number], reference.weights[sides.replay.sources[number][0]]
        what = f"Its `{weight.name}` is its own, and the reference uses that of `{shared.path}` here too."
        yield Lead("structure", weight.path, what, explain("", "untied"), "untied", weight.position)


def _other_weights(sides: Sides, i: int, ours: Call, theirs: Call, extra: list[Weight], missing: list[Weight]) -> Lead:
    tied = [sides.port.weights[number] for number in ours.weights if sides.port.weights[number].position < i]
    if extra and missing:
        sign, what = "shape", f"It has {_list(extra)}, and the reference's {label(theirs)} has {_list(missing)}."
    elif tied and any(weight.size == tied[0].size for weight in missing):
        sign, what = "tied", f"It shares a weight with `{tied[0].path}`, and the reference's {label(theirs)} does not."
    elif missing:
        sign, what = "no bias", f"It lacks the {_list(missing)} of the reference's {label(theirs)}."
    else:
        sign, what = "bias", f"It has {_list(extra)}, which the reference's {label(theirs)} has not."
    lengths = {each for a, b in zip(extra, missing, strict=False) for each in zip(a.shape, b.shape, strict=False)}
    cause = frozenset((a, b) for a, b in lengths if a != b) or (ours.family, sign)  # Another width is one cause.
    why = explain(ours.family, sign, ours.library)
    return Lead("structure", ours.path or sides.module_from(i), what, why, cause, i)


def untied(sides: Sides) -> Iterator[int]:
    """Yields the port's weights that stand for one of the reference's, which another stands for already."""
    uses: Counter[int] = Counter()
    for number, (sources, parts) in enumerate(zip(sides.replay.sources, sides.replay.parts, strict=True)):
        uses.update(sources)
        if sources and uses[sources[0]] > parts:
            yield number


def _by_owner(side: Side, numbers: set[int]) -> dict[str, list[Weight]]:
    owners: dict[str, list[Weight]] = {}
    for number in sorted(numbers):
        owners.setdefault(side.weights[number].path, []).append(side.weights[number])
    return owners


def _list(weights: Sequence[Weight]) -> str:
    return " and ".join(f"`{weight.name}` ({shape_text(weight.shape)})" for weight in weights)


def block_pattern(path: str) -> str:
    """The pattern is the same for the same layer of each repeated block."""
    return re.sub(r"\d+(?=\.)", "*", path) if re.search(r"\d\.", path) else re.sub(r"(?<=[a-z]s\.)\d+$", "*", path)
