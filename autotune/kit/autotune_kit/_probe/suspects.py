"""A finding in words, with the pins that may cure it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

from autotune_kit._probe.blame import ErrorOrigin, Half
from autotune_kit._probe.sites import CallSite

LEAST_SCORE = 0.2  # A symptom that scores less is not reported.


@dataclass
class Symptom:
    site: CallSite
    score: float  # 1 or more for a fault
    kind: str  # overflow, underflow, rounding, state or kernel
    evidence: str
    sources: Sequence[CallSite] = ()  # the sites whose rounding explains it, the largest part first
    is_certain: bool = False  # An uncertain symptom must show in two updates.
    pins: Sequence[str] = ()  # the pins to try, where the lines of `sources` would not be the right ones
    step: int = 0
    error: float | None = None  # a wrong kernel's error, relative to the CPU's result
    inputs: str | None = None  # the file that holds a wrong kernel's operands


def percent(share: float) -> str:
    return "over 100%" if share > 1 else f"{share:.0%}"


def what_happened(origin: ErrorOrigin, victim: str, error: float, half: Half | None) -> str:
    """Says what is wrong at the origin, and what that does to `victim`."""
    seen, subject = origin.measurement, "Its gradient" if origin.site.is_backward else "Its result"
    half = seen.half or half
    name, size = half.name if half else "half precision", percent(max(seen.error, origin.worst))
    if seen.kind == "overflow" and half:
        fault = f"overflows: it reaches {seen.peak:.3g}, and {name} ends at {half.largest:g}"
    elif seen.is_broken:
        fault = "is NaN in fp32 too" if seen.kind == "kernel" else f"is not finite in {name}, though it is in fp32"
    elif seen.kind == "underflow":
        fault = f"underflows in {name}: its size is {seen.size:.2g}, so it is off by {size}"
    elif seen.kind == "kernel":
        fault = f"is {size} away from what fp32 gives for the very same inputs"
    else:
        fault = f"is off by {size} in {name}"
    if origin.site.op == "accumulate" and not seen.is_broken:
        return f"The micro-batches' gradients are summed in {name}, and the sum is off by {percent(error)}."
    if math.isinf(error):
        return f"{subject} {fault}. That makes {victim} infinite or NaN."
    if seen.kind == "rounding" and not seen.is_broken:
        return f"{subject} {fault}, and {victim} by {percent(error)}."
    return f"{subject} {fault}. That puts {victim} off by {percent(error)}."


def ranking(findings: Sequence[Symptom], modules: Mapping[str, Any], casts: Sequence[CallSite]) -> list[dict[str, Any]]:
    """The suspects, worst first, and then every other module that could be pinned."""
    paths = {id(module): path for path, module in modules.items()}
    wrong_kernels = [each.site.op for each in findings if each.error is not None]
    suspects: dict[str, dict[str, Any]] = {}
    for finding in sorted(findings, key=lambda each: -each.score):
        suspect = _suspect(finding, paths, casts, wrong_kernels.count(finding.site.op))
        is_new = all(suspect["line"] != other["line"] or not suspect["line"] for other in suspects.values())
        if finding.score >= LEAST_SCORE and is_new:
            suspects.setdefault(suspect["name"], suspect)
    for path, module in modules.items():
        kind = type(module).__name__
        if path != kind:  # A root goes by its class, and to pin it is O0 by another name.
            suspects.setdefault(path, {"name": path, "score": 0.0, "evidence": "nothing wrong was seen"})
            suspects[path].update(module_class=kind)
    return list(suspects.values())


def _suspect(finding: Symptom, paths: Mapping[int, str], casts: Sequence[CallSite], wrong_lines: int) -> dict[str, Any]:
    """`wrong_lines` counts those on which the kernel of this operator is wrong."""
    site, source = finding.site, next(iter(finding.sources), None)
    module = paths.get(id(site.module()))
    if finding.kind == "state" or site.op == "accumulate":  # The cure is where the tensors became half.
        places = [*(finding.sources if finding.kind == "state" else ()), *reversed(casts)]
        source = next(iter(places), None)
        pins = [line for each in places for line in (each.called_from, each.line)]
        cause = f"The tensors became half at {source.called_from or source.line}." if source else ""
    else:
        places = [*finding.sources, site]
        pins = [(each.is_nested and paths.get(id(each.module()))) or each.line for each in places] + [module]
        same_line = (each for each in finding.sources if source and each.line == source.line and each.op != "cast")
        source = next(same_line, source)  # Autocast's casts are named after the operator that they serve.
        is_other = source and (source.line, source.op) != (site.line, site.op)
        cause = (
            f"Its input was rounded {f'by the {source.op} ' * bool(source.op)}at {source.line}."
            if source and is_other
            else ""
        )
    candidates = list(dict.fromkeys(filter(None, finding.pins or pins)))
    name = next(iter(candidates), site.line or f"op:{site.op}")
    if finding.error is not None:
        candidates.insert(0 if wrong_lines > 1 else 1, f"op:{site.op}")
    return {
        "name": name,
        "score": round(finding.score, 3),
        "module": module,
        "rounded_at": source and source.line,
        "cause": cause,
        "pins": candidates,
        **{field: getattr(finding, field) for field in ("evidence", "kind", "error", "inputs")},
        **{field: getattr(site, field) for field in ("line", "source", "op", "function", "called_from")},
    }
