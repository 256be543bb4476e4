"""What each side starts from: its own first batch, and its own first weights."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import replace

from autotune_kit._step.schema import Side, Summary, Weight

from autotune.compare.causes import explain
from autotune.compare.evidence import Lead, Sides, shape_text
from autotune.compare.structure import block_pattern

STANDARD_ERRORS = 4.5  # that two draws from one distribution do not differ by
DOUBTFUL_ERRORS = 3
CORRELATION_GAP = 0.2
DATA_FACTOR = 1.4
DATA_SHIFT = 0.4  # deviations
INIT_FACTOR = 1.2  # a truncated normal is 1.14 times narrower than a whole one
COUNT_FACTOR = 5  # by which the lengths of two batches of one data set may differ
FEWEST = 8  # values whose spread tells anything


def data(sides: Sides) -> Iterator[Lead]:
    leads = list(_tensors(sides))
    errors, what = relation(sides)
    if errors > STANDARD_ERRORS and not leads and not is_prepared_elsewhere(sides):
        leads.append(Lead("data", None, f"The batch is made in another way: {what}.", explain("data", "relation"), 4))
    yield from (*leads, *_label_counts(sides), *_batch_sizes(sides))


def relation(sides: Sides) -> tuple[float, str]:
    """Finds the moment of the batches that differs by the most standard errors, and words it."""
    found = [(0.0, "")]
    for key, (ours, our_error) in sides.port.moments.items():
        i, j, *third = numbers = [int(word) for word in key.split()]
        fed = [str(sides.replay.fed[number]) for number in numbers]
        for their_key in {" ".join(fed), " ".join(fed[1::-1] + fed[2:])} & sides.reference.moments.keys():
            theirs, their_error = sides.reference.moments[their_key]
            verb = f"changes with tensor {third[0] + 1} by {ours:.2f}" if third else f"is {ours:.2f}"
            what = f"the correlation of its tensors {i + 1} and {j + 1} {verb}, and the reference's {theirs:.2f}"
            if abs(ours - theirs) > CORRELATION_GAP:
                found.append((abs(ours - theirs) / (math.hypot(our_error, their_error) or 1e-9), what))
    return max(found)


def data_gap(sides: Sides) -> str:
    errors, what = relation(sides)
    if {*sides.replay.fed} <= {None} and not (sides.port.first_layer_input and sides.reference.first_layer_input):
        return "no tensor of the port's batch has a counterpart in the reference's"
    if errors > STANDARD_ERRORS and is_prepared_elsewhere(sides):
        return "one side mixes the model's input within the step, and the other before it"
    return f"{what}, on too few samples to tell" if DOUBTFUL_ERRORS < errors <= STANDARD_ERRORS else ""


def _tensors(sides: Sides) -> Iterator[Lead]:
    port, reference = sides.port, sides.reference
    fed = zip(port.inputs, sides.replay.fed, strict=True)
    pairs = [(each.own, reference.inputs[j].own) for each, j in fed if j is not None]
    if not pairs and port.first_layer_input and reference.first_layer_input:
        pairs = [(port.first_layer_input, reference.first_layer_input)]
    if _is_time_first(sides):
        pairs = [(replace(ours, shape=theirs.shape), theirs) for ours, theirs in pairs]
    shape_varies = port.shape_varies or reference.shape_varies
    unequal = [sides.replay.unequal.get(i) for i, j in enumerate(sides.replay.fed) if j is not None]
    parts = [part for _, part in sorted((sides.replay.own_batch or {}).items())]
    for number, (ours, theirs) in enumerate(pairs):
        if number == 0 and is_prepared_elsewhere(sides):
            continue
        subject = "The first batch" if number == 0 else f"Tensor {number + 1} of the first batch"
        if _size(ours) != _size(theirs) and len(ours.shape) == len(theirs.shape) > 1 and not shape_varies:
            a, b = shape_text(ours.shape[1:]), shape_text(theirs.shape[1:])
            yield Lead("data", None, f"{subject} has samples of {a}, and the reference's of {b}.", cause=1)
        elif len(ours.shape) == len(theirs.shape) and _ranges_differ(ours, theirs):
            ratio = max(ours.spread, theirs.spread) / (min(ours.spread, theirs.spread) or math.inf)
            why = explain("data", "255" if 40 < ratio < 400 else "range")
            what = f"{subject} {_range(ours)}; the reference's {_range(theirs)}."
            yield Lead("data", None, what, why, f"range {number}")
        elif parts and parts[number]:
            what = f"{subject} has the reference's samples, but {parts[number]}."
            yield Lead("data", None, what, explain("data", "part"), 3)
        elif parts and unequal[number]:
            what = f"{subject} is not the reference's, though the samples are the same: {unequal[number]}."
            yield Lead("data", None, what, explain("data", "target"), 3)


def pairing_gap(sides: Sides) -> str:
    """Says why it is not known whether each sample has the reference's target."""
    if sides.replay.own_batch is None:
        return "the first batches seem to be other samples, so the data was compared only by range and shape"
    drawn = ", ".join(str(i + 1) for i, how in sorted(sides.replay.unequal.items()) if not how)
    return drawn and f"what differs may be a random draw (tensor {drawn}), and was compared only by range and shape"


def _is_time_first(sides: Sides) -> bool:
    """Whether only one side has time first, and the samples second."""
    fed = ((each, j) for each, j in zip(sides.port.inputs, sides.replay.fed, strict=True) if j is not None)
    return next((each.own.is_transposed(sides.reference.inputs[j].own) for each, j in fed), False)


def _batch_sizes(sides: Sides) -> Iterator[Lead]:
    reference = sides.reference
    port = replace(sides.port, batch_size=reference.batch_size) if _is_time_first(sides) else sides.port
    if port.role != "training" or sides.is_split:
        return
    if reference.groups and not port.groups and port.accumulation > 1 and _samples(port) > _samples(reference):
        yield Lead("update", None, f"The port went through {_batch(port)} and never called its optimizer.", cause=0)
    elif all(side.batch_size and side.groups for side in (port, reference)) and _samples(port) != _samples(reference):
        what = f"An update takes {_batch(port)}, and the reference's {_batch(reference)}."
        yield Lead("data", None, what, explain("data", "batch", theirs=_samples(reference)))


def _label_counts(sides: Sides) -> Iterator[Lead]:
    """Each side's count covers its own batches, of one rank or of all, so only equal batches give equal counts."""
    port, reference = sides.port, sides.reference
    if port.label_count and reference.label_count and (port.batch_size and reference.batch_size):
        ratio = port.label_count / reference.label_count * _samples(reference) / _samples(port)
        parts = sides.replay.own_batch
        is_same = parts and not any(parts.values()) and _batch(port) == _batch(reference)
        gap = min(abs(math.log(ratio * a / b)) for a in (1, port.processes) for b in (1, reference.processes))
        if gap > (0.02 if is_same and port.accumulation * port.processes == 1 else math.log(COUNT_FACTOR)):
            what = f"It is divided by {port.label_count:g} labels, and the reference's by {reference.label_count:g}."
            yield Lead("loss", None, what, explain("loss", "labels"), "count", line=port.line)


def is_prepared_elsewhere(sides: Sides) -> bool:
    """Whether one side's step does what the other's loader does, so that the batches differ and the inputs do not."""
    ours, theirs = sides.port.first_layer_input, sides.reference.first_layer_input
    j = next(iter(sides.replay.fed), None)
    if not (ours and theirs) or j is None or not _is_alike(ours, theirs) or _has_other_source(sides.port):
        return False
    is_mixed = relation(sides)[0] > STANDARD_ERRORS and any(map(sides.is_before_layers, sides.replay.differences))
    return is_mixed or not _is_alike(sides.port.inputs[0].own, sides.reference.inputs[j].own)


def _has_other_source(side: Side) -> bool:
    """Whether the first layer takes another tensor of the batch than the first, as a generator takes its noise."""
    return any(each.own == side.first_layer_input for each in side.inputs[1:])


def _is_alike(ours: Summary, theirs: Summary) -> bool:
    return _size(ours) == _size(theirs) and not _ranges_differ(ours, theirs)


def _size(summary: Summary) -> int:
    return math.prod(summary.shape[1:])


def _ranges_differ(a: Summary, b: Summary) -> bool:
    if not (a.is_float or b.is_float or len(a.shape) > 3):  # tokens or classes, and no image
        return False
    wide, narrow = max(a.spread, b.spread), min(a.spread, b.spread)
    if min(a.size, b.size) < FEWEST or max(a.high, b.high) <= 1 == len(a.shape):
        return False
    errors = STANDARD_ERRORS * (1 + 2 / min(a.shape[0], b.shape[0]))  # the errors come from few samples themselves
    spread_error = math.hypot(*(each.spread_error / each.spread for each in (a, b) if each.spread))
    is_wider = narrow > 0 and math.log(wide / narrow) > max(math.log(DATA_FACTOR), errors * spread_error)
    return is_wider or abs(a.mean - b.mean) > max(DATA_SHIFT * wide, errors * math.hypot(a.mean_error, b.mean_error))


def _range(each: Summary) -> str:
    return f"runs from {each.low:.3g} to {each.high:.3g} (mean {each.mean:.3g}, deviation {each.spread:.3g})"


def _samples(side: Side) -> int:
    return side.batch_size * side.processes * side.accumulation


def _batch(side: Side) -> str:
    factors = {"processes": side.processes, "accumulated batches": side.accumulation}
    parts = "".join(f" × {count} {name}" for name, count in factors.items() if count > 1)
    return f"{_samples(side)} samples" + (f" ({side.batch_size}{parts})" if parts else "")


def checkpoint(sides: Sides) -> Iterator[Lead]:
    """Compares the port's own weights where the reference's are known not to be random."""
    weights, found = sides.port.weights, sides.replay.own_weights
    found = {n: how for n, how in found.items() if weights[n].size >= FEWEST}
    theirs = {number: sides.reference.weights[sides.replay.sources[number][0]] for number in found}
    varied = [number for number in found if theirs[number].spread]
    equal = [number for number in varied if found[number] == "equal"]
    patterns = {(block_pattern(weights[number].path), weights[number].name) for number in equal}
    for number in (each for each in varied if found[each] != "equal"):
        ours, how = weights[number], found[number]
        is_like_equal = not ours.trainable or (block_pattern(ours.path), ours.name) in patterns
        is_among_equal = len(equal) >= 0.75 * len(varied) and number < equal[-1] and is_like_equal
        if theirs[number].is_loaded or is_among_equal or (how != "unrelated" and len(equal) > len(varied) / 2):
            what = f"Its own `{ours.name}` is not the reference's, though {len(equal)} of {len(varied)} weights are."
            why = explain("checkpoint", how if ours.is_loaded or how != "unrelated" else "unloaded")
            yield Lead("init", ours.path or ours.name, what, why, how, ours.position, harm="checkpoint")


def init(sides: Sides, named: Container[str | None]) -> Iterator[Lead]:
    """`named` are the modules whose weights have a finding already."""
    calls = {id(sides.port.weights[number]): call for call in reversed(sides.port.calls) for number in call.weights}
    sourced = zip(sides.port.weights, sides.replay.sources, strict=True)
    reshaped = {each.path for each, sources in sourced if len(each.shape) > 1 and not sources and id(each) in calls}
    for ours, theirs in sides.weights():
        is_told = ours.path in reshaped or (ours.path or ours.name) in named or is_only_zeroed(ours, theirs)
        if not is_told and _starts_differently(ours, theirs):
            call = calls.get(id(ours))
            family, library = (call.family, call.library) if call else ("", "")
            what = f"`{ours.name}` starts {_start(ours)}, and the reference's {_start(theirs)}."
            why = explain(family, "init", library, theirs=float(f"{theirs.spread:.2g}"))
            yield Lead("init", ours.path or ours.name, what, why, family, ours.position)


def is_only_zeroed(ours: Weight, theirs: Weight) -> bool:
    """Whether it is a bias that is zero on one side and small and random on the other, which training ignores."""
    zero, other = sorted((ours, theirs), key=lambda weight: weight.spread + abs(weight.mean))
    is_small = 0 < other.spread + abs(other.mean) < 1 and (other.spread > 0 or other.size == 1)
    return _is_bias(ours) and zero.mean == zero.spread == 0 and is_small


def _is_bias(weight: Weight) -> bool:
    return len(weight.shape) == 1 and ("bias" in weight.name or weight.name in ("b", "beta"))


def _starts_differently(a: Weight, b: Weight) -> bool:
    count, wide, narrow = min(a.size, b.size), max(a.spread, b.spread), min(a.spread, b.spread)
    is_drawn = count == 1 and all(not math.isclose(x, float(f"{x:.4g}"), rel_tol=2e-7) for x in (a.mean, b.mean))
    if count < FEWEST and (wide or is_drawn or (count == 1 and (_is_bias(a) or len(a.shape) > 1))):
        return abs(a.mean - b.mean) > 2
    if abs(a.mean - b.mean) > wide * (0.2 + 1.5 * STANDARD_ERRORS / math.sqrt(count)) + 0.02 * abs(b.mean):
        return True
    return wide > narrow * max(INIT_FACTOR, math.exp(STANDARD_ERRORS / math.sqrt(count - 0.9))) + 1e-6 * abs(b.mean)


def _start(weight: Weight) -> str:
    if not weight.spread:
        return f"at {weight.mean:.3g}"
    about = f" about {weight.mean:.2g}" if abs(weight.mean) > weight.spread else ""
    return f"with a deviation of {weight.spread:.2g}{about}"
