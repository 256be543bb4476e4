"""What `autotune probe` found, as text and as JSON."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from autotune.core.probe import Probe, Suspect
from autotune.report.wording import count


def as_json(probe: Probe, chip: str | None = None) -> str:
    answer = {
        "suspects": [_fields(suspect) for suspect in probe.suspects],
        "fix": probe.fix and probe.fix.to_json(),
        "loss_scale": probe.needed_scale and int(probe.needed_scale),
        "loss_scale_evidence": probe.scale_evidence,
        "remarks": [_fields(remark) for remark in probe.remarks],
        "unchecked": _unchecked(probe),
        "steps": probe.updates,
        "emulated": chip,
        **{key: getattr(probe, key) for key in ("covered", "kernels", "gradient_error", "fixed_error", "lost_updates")},
    }
    return json.dumps(answer, indent=2, ensure_ascii=False)


def findings_text(probe: Probe) -> str:
    """The part of the answer that is known before a fix is looked for."""
    lines = [f"Probed {count(probe.updates, 'update')}: {_headline(probe)}."]
    for suspect in probe.suspects:
        lines += ["", *_described(suspect)]
    if probe.needed_scale:
        lines += ["", f"A loss scale of {probe.needed_scale:.0f} is needed: {probe.scale_evidence}."]
    if probe.remarks:
        lines += ["", "Too small to count as faults:"]
        lines += [f"  {_place(remark)}: {remark.evidence}" for remark in probe.remarks[:3]]
    if probe.covered and not probe.has_fault:
        error = "" if probe.gradient_error is None else f" The gradients are within {_share(probe.gradient_error)}."
        kernels = f" It checked {count(probe.kernels, 'kernel call')} against the CPU." if probe.kernels else ""
        lines += ["", f"It covered {', '.join(probe.covered)}.{error}{kernels}"]
    if unchecked := _unchecked(probe):
        lines += ["", "Not checked:", *(f"  {each}" for each in unchecked)]
    return "\n".join(lines)


def advice_text(probe: Probe, argv: Sequence[str], has_searched: bool, chip: str | None = None) -> str:
    command, lines = shlex.join(argv), [""]
    if not probe.has_fault:
        lines += [
            "A fault may still come in a later update or in evaluation, which a study's trials probe too.",
            "Next, check that the port computes what the reference does:",
            "  autotune record ref.npz -- REFERENCE_COMMAND",
            f"  autotune compare ref.npz -- {command}",
        ]
        return "\n".join(lines)
    if probe.fix:
        knobs = " and ".join(f"{knob}: {value}" for knob, value in probe.fix.to_json().items())
        knobs = re.sub(r"'([\d.]+)'|'", lambda found: found[0] if found[1] else "", knobs)  # A module may be named '1'.
        is_state = any(suspect.kind == "state" for suspect in probe.suspects)
        error = "" if probe.fixed_error is None else f"the gradients are within {_share(probe.fixed_error)}"
        lines += [f"With {knobs} {'the fault is gone' if is_state or not error else error}.", ""]
    elif has_searched:
        lines += ["No pin or loss scale that was tried removed the error.", ""]
    lines += [
        f"Next, {'confirm that' if probe.fix else 'find a fix'}, with the log of a run that reached its accuracy:",
        f"  autotune init --reference REFERENCE_LOG -- {'PORT_COMMAND' if probe.is_prediction else command}",
        *([f"  # Set `trial.emulate: {chip}` in target.yaml."] if chip else ()),
        "  autotune run target.yaml",
    ]
    return "\n".join(lines)


def _headline(probe: Probe) -> str:
    half = probe.half or "half precision"
    subject = "the script trains in fp32, and fp16 would break" if probe.is_prediction else f"{half} breaks"
    if probe.suspects:
        is_kernel = all(suspect.kind == "kernel" for suspect in probe.suspects)
        places = count(len(probe.suspects), "line" if all(each.line for each in probe.suspects) else "place")
        return f"a result is wrong on {places}" if is_kernel else f"{subject} {places}"
    if probe.needed_scale:
        return f"{subject} the gradients at this loss scale"
    return "no fault was seen, but one could hide in what was not checked" if probe.unchecked else f"{subject} nothing"


def _described(suspect: Suspect) -> list[str]:
    caller = suspect.called_from and f"It is reached from {suspect.called_from}."
    saved = suspect.inputs and f"Its inputs are saved in {suspect.inputs}, for a bug report."
    details = (suspect.source and f"  {suspect.source}", suspect.evidence, suspect.cause, caller, saved)
    return [_place(suspect), *(f"  {detail}" for detail in details if detail)]


def _place(suspect: Suspect) -> str:
    function = f" in {suspect.function.rpartition(':')[2]}" if suspect.function else ""
    path = repr(suspect.module) if (suspect.module or "").isdecimal() else suspect.module
    module = f" (module {path})" if suspect.module and suspect.line else ""
    return f"{suspect.line or suspect.name}{function}{f', {suspect.op}' if suspect.op else ''}{module}"


def _fields(suspect: Suspect) -> dict[str, Any]:
    return {key: value for key, value in asdict(suspect).items() if key not in ("name", "module_class")}


def _unchecked(probe: Probe) -> list[str]:
    return [*probe.unchecked, *([f"the rest, as the probe was cut off: {probe.failure}"] if probe.failure else ())]


def _share(error: float) -> str:
    return f"{max(error, 0.001):.1%}"
