"""The forward pass: layers, what lies between them, dropout and running statistics."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from autotune_kit._step.schema import Call, Difference, Setting, StoredTensor

from autotune.compare.causes import explain
from autotune.compare.evidence import Lead, Sides, differ, label, percent, shape_text, times
from autotune.compare.start import is_prepared_elsewhere
from autotune.compare.structure import block_pattern

# In the order in which they are blamed.
SETTINGS = (
    *("training", "kernel_size", "stride", "dilation", "groups", "padding_mode", "padding", "ceil_mode"),
    *("count_include_pad", "eps", "approximate", "negative_slope", "num_heads", "batch_first", "dim", "mode"),
    *("align_corners", "reduction", "label_smoothing", "ignore_index", "beta", "alpha"),
)
# These matter once the values have grown or shrunk, though the first batch may not show it.
LATENT = ("eps", "approximate", "negative_slope")
GELU_FORMS_DIFFER = 1e-3  # by less than this
SLIGHT = 1e-3  # A smaller error is told last.
DROPOUT_TOLERANCE = 0.005


def layers(sides: Sides) -> Iterator[Lead]:
    differences = [each for each in sides.replay.differences if each.kind != "unchecked"]
    swapped: list[Difference] = []
    for first, second in pairwise(each for each in differences if each.kind == "structure"):
        if first not in swapped and (lead := _swap(sides, first, second)):
            swapped += first, second
            yield lead
    for difference in (each for each in differences if each not in swapped):
        if not (sides.is_before_layers(difference) and is_prepared_elsewhere(sides)):
            yield replace(lead_for(sides, difference), is_slight=(difference.error or 1) < SLIGHT)
    measured = {each.port for each in differences if each.kind == "layer"}
    for i, ours, theirs in sides.calls():
        found = differing_setting(ours, theirs, LATENT)  # a norm that is written by hand goes by any name
        if found and i not in measured:
            what = f"It is not the reference's {label(theirs)}, though this batch hardly shows it."
            yield replace(_layer(sides, i, theirs, what, found), is_slight=True)


def _swap(sides: Sides, first: Difference, second: Difference) -> Lead | None:
    """A call that one side alone makes before a layer with weights, and the other alone after it, is one fault."""
    i, j = (first.port, second.reference) if first.reference is None else (second.port, first.reference)
    calls = sides.port.calls
    between = [call for call in calls[first.seen_at : second.seen_at] if call.weights]
    if i is None or j is None or len(between) != 1 or calls[i].family != sides.reference.calls[j].family:
        return None
    order = ("before", "after") if first.reference is None else ("after", "before")
    what = f"The port calls {label(calls[i])} {order[0]} this layer, and the reference {order[1]} it."
    cause = "swapped", calls[i].family
    return Lead("structure", between[0].path, what, "Swap the two.", cause, first.seen_at, calls[i].line)


def lead_for(sides: Sides, difference: Difference) -> Lead:
    i, j = difference.port, difference.reference
    if i is None:
        theirs = sides.reference.calls[j or 0]
        position = sides.position_of(j or 0)
        what = f"The reference calls {label(theirs)} before this point, and the port has nothing like it."
        return Lead("structure", sides.module_from(position), what, "", ("missing", theirs.family), position)
    ours = sides.port.calls[i]
    if j is None:
        what = f"The port calls {label(ours)}, and the reference has nothing like it there."
        return Lead("structure", sides.module_from(i), what, "", ("extra", ours.family), i)
    theirs = sides.reference.calls[j]
    if difference.kind == "statistics":
        return _statistics(difference, ours, theirs, i)
    if difference.kind == "wiring":
        return _wiring(sides, difference, ours, theirs, i)
    gap = _gap(difference, ours.output, theirs.output)
    what = f"On the same input{' and weights' if ours.weights else ''}, its output {gap} {label(theirs)}."
    found = differing_setting(ours, theirs, SETTINGS) if ours.family == theirs.family else None
    form = _comparable(ours).get("approximate")
    if not found and theirs.family == "gelu" and form is not None and (difference.error or 1) < GELU_FORMS_DIFFER:
        is_declared = "approximate" in _comparable(theirs)  # or else the reference's is written by hand
        found = ("kernel" if is_declared else "approximate"), form, not form
    if not found and (ours.family != theirs.family or ours.name.endswith("6") != theirs.name.endswith("6")):
        found = "class", ours.name, theirs.name
    return _layer(sides, i, theirs, what, found)


def _layer(sides: Sides, i: int, theirs: Call, what: str, found: tuple[str, Setting, Setting] | None) -> Lead:
    ours = sides.port.calls[i]
    why = explain(ours.family, found[0], ours.library, *found[1:]) if found else ""
    cause = "training" if found and found[0] == "training" else (ours.family, found and found[0])
    lead = Lead("layer", ours.path, what, why, cause, i)
    if ours.is_module:
        return lead
    # A function has no path, so it is told by the next module, whose input it changes.
    return replace(lead, kind="wiring", module=sides.module_from(i), what=f"Its input comes from {label(ours)}. {what}")


def _gap(difference: Difference, ours: StoredTensor | None, theirs: StoredTensor | None) -> str:
    if not difference.is_finite:
        return "is not finite (NaN or inf), unlike that of the reference's"
    if difference.error is None and ours and theirs:
        return f"is {shape_text(ours.shape[1:])} a sample, against {shape_text(theirs.shape[1:])} in the reference's"
    return f"differs by {percent(difference.error or 0)} from that of the reference's"


def _wiring(sides: Sides, difference: Difference, ours: Call, theirs: Call, i: int) -> Lead:
    after = None if difference.after is None else sides.port.calls[difference.after].path
    what = f"Its input {_gap(difference, ours.input, theirs.input)} {label(theirs)}"
    what += f", though all agreed up to `{after}`." if after else ", on the same batch."
    ratio, sign = difference.ratio or 1.0, "reordered" if difference.reordered else "other"
    if difference.error and abs(abs(ratio - 1) / max(ratio, 1) / difference.error - 1) < 0.01:
        what, sign = f"{what} It is {times(ratio)} the reference's.", "scaled"
    module = None if ours.family == "loss" else sides.module_from(i)
    return Lead("wiring", module, what, explain("wiring", sign), block_pattern(after or ""), i)


def _statistics(difference: Difference, ours: Call, theirs: Call, i: int) -> Lead:
    if difference.ratio is not None and abs(difference.ratio - 1) > 0.02:
        what = f"Its running statistics move {difference.ratio:.3g} times as fast as the reference's."
    else:
        what = f"The step of its running statistics differs by {percent(difference.error or 0)} from the reference's."
    found = differing_setting(ours, theirs, ("momentum",))
    why = explain(ours.family, "momentum", ours.library, *found[1:]) if found else ""
    return Lead("statistics", ours.path, what, why, ours.family, i)


def differing_setting(ours: Call, theirs: Call, names: tuple[str, ...]) -> tuple[str, Setting, Setting] | None:
    a, b = _comparable(ours), _comparable(theirs)
    return next(((name, a[name], b[name]) for name in names if differ(a.get(name), b.get(name))), None)


def _comparable(call: Call) -> dict[str, Setting]:
    """Returns its settings, with one way to write what has several."""
    settings = dict(call.settings)
    if call.family != "batchnorm":
        settings.pop("training", None)
    if call.family == "gelu" and (not call.is_module or "approximate" in settings):
        settings["approximate"] = settings.get("approximate", call.name in ("GeLU", "npu_gelu")) in (True, "tanh")
    if call.family == "leakyrelu" and "alpha" in settings:
        settings["negative_slope"] = settings.pop("alpha")
    if call.family == "conv":
        settings.setdefault("padding_mode", "zeros")
    if call.family in ("conv", "maxpool", "avgpool") and call.input:
        axes = len(call.input.shape) - 2
        settings |= {name: _by_axis(value, axes) for name, value in settings.items() if isinstance(value, list)}
    mode = str(settings.get("pad_mode", "")).lower()
    if mode == "same" or settings.get("padding", "valid") == "valid":
        settings["padding"] = "same" if mode == "same" else 0
    if call.input and isinstance(axis := settings.get("dim"), int):
        settings["dim"] = axis % max(len(call.input.shape), 1)
    return settings


def _by_axis(sizes: list[int], axes: int) -> Setting:
    """MindSpore gives a 1-D layer the sizes of a 2-D one, and padding for both ends of each axis."""
    if len(sizes) >= 4 and sizes[::2] == sizes[1::2]:
        sizes = sizes[::2]
    sizes = sizes[-axes:] if len(sizes) == 2 else sizes
    return sizes[0] if len(set(sizes)) == 1 else sizes


def dropout(sides: Sides) -> Iterator[Lead]:
    """Where it is a layer on one side and part of an operator on the other, only the shares can be matched."""
    port, reference = sides.port, sides.reference
    ours = [(i, share) for i, call in enumerate(port.calls) for share in call.dropped]
    theirs = [(j, share) for j, call in enumerate(reference.calls) for share in call.dropped]
    partners = {i: j for i, j in sides.replay.pairs if port.calls[i].family == "dropout"}
    for i, j in partners.items():
        units = _dropped_unit(port.calls[i]), _dropped_unit(reference.calls[j])
        if all(units) and units[0] != units[1]:
            what = f"The port drops {units[0]} here, and the reference {units[1]}."
            why = explain("dropout", "class", "", port.calls[i].name, reference.calls[j].name)
            yield Lead("dropout", sides.module_from(i), what, why, "unit", i)
    for is_paired in (True, False):
        for i, share in list(ours):
            fitting = (each for each in theirs if abs(each[1] - share) <= DROPOUT_TOLERANCE)
            match = next((each for each in fitting if each[0] == partners.get(i) or not is_paired), None)
            if match and (is_paired or not _has_other_share(sides, partners.get(i))):
                ours.remove((i, share))
                theirs.remove(match)
    spans = {j: _span(sides, j) for j, _ in theirs}
    for i, share in ours:
        near = (each for each in theirs if each[0] == partners.get(i) or i in spans[each[0]])
        match = min(near, key=lambda each: each[0] != partners.get(i), default=None)
        if match:
            theirs.remove(match)
        yield _dropout(sides, i, share, match[1] if match else 0.0)
    for j, share in theirs:
        idle = (i for i in spans[j] if port.calls[i].family == "dropout" and partners.get(i, j) == j)
        is_attention = "num_heads" in reference.calls[j].settings
        yield _dropout(sides, next(idle, sides.position_of(j if is_attention else j + 1)), 0.0, share)


def _dropped_unit(call: Call) -> str:
    name = re.fullmatch(r"dropout(\dd)?", call.name.lower())
    if not (name and call.dropped and call.input and len(call.input.shape) > 2):
        return ""
    return "whole channels" if name[1] else "single values"


def _span(sides: Sides, j: int) -> range:
    """The port's calls between the partners of those around the reference's."""
    start = max(((other, -i) for i, other in sides.replay.pairs if other <= j), default=(0, 0))
    return range(-start[1], min(sides.position_of(j + 1) + 1, len(sides.port.calls)))


def _has_other_share(sides: Sides, j: int | None) -> bool:
    return j is not None and bool(sides.reference.calls[j].dropped)


def _dropout(sides: Sides, i: int, ours: float, theirs: float) -> Lead:
    call = next(iter(sides.port.calls[i:]), None)
    theirs, is_here = round(theirs, 3), call is not None and (call.family == "dropout" or bool(call.dropped))
    mode = sides.port.role == "training"
    if call and is_here and call.settings.get("training") is (not mode):
        why, sign = explain("dropout", "training", call.library, None, mode), "training"
    else:
        sign = "complement" if abs(ours + theirs - 1) < DROPOUT_TOLERANCE else "share"
        why = explain("dropout", sign, theirs=theirs) if call and call.name.lower().startswith("dropout") else ""
    shares = [percent(share) if share else "nothing" for share in (ours, theirs)]
    what = f"The port drops {shares[0]} {'here' if call and call.is_module and is_here else 'before this point'}"
    return Lead("dropout", sides.module_from(i), f"{what}, and the reference {shares[1]}.", why, sign, i)
