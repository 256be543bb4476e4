"""What `autotune probe` found, as text and as JSON."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from autotune.core.attach import AttachReport
from autotune.core.errors import BrokenSetupError
from autotune.core.recipe import FP32_OPS
from autotune.core.serialize import from_json
from autotune.report.wording import count


@dataclass(frozen=True)
class Note:
    module: str | None  # None for what was not checked
    evidence: str


_UNEXPLAINED = Note(
    None, "the loss is not finite all the same: the fault is in arithmetic outside every module, or in fp32 too"
)


@dataclass(frozen=True)
class ProbeFindings:
    """But for the last, the field names are those of the line that the probe writes."""

    step: int = 0  # the last update that was probed
    suspects: tuple[Note, ...] = ()
    remarks: tuple[Note, ...] = ()
    needed_scale: int | None = None
    scale_evidence: str | None = None
    failure: str | None = None
    has_finite_loss: bool = True

    @property
    def is_clear(self) -> bool:
        return not self.suspects and self.needed_scale is None and self.has_finite_loss


def findings_of(records: Sequence[Mapping[str, Any]], report: AttachReport, failure: str | None) -> ProbeFindings:
    """`failure` is the command's, which may be the very fault. A probe that was cut off is never an all-clear."""
    lines = [record["probe"] for record in records if "probe" in record]
    findings = from_json(ProbeFindings, json.dumps(lines[-1])) if lines else ProbeFindings()
    losses = [record["loss"] for record in records if "loss" in record]
    if findings.is_clear and losses and not math.isfinite(losses[-1]):
        findings = replace(findings, remarks=(*findings.remarks, _UNEXPLAINED), has_finite_loss=False)
    failure = findings.failure or failure
    if findings.step and not failure:
        return findings
    if findings.step and not findings.is_clear:
        return replace(findings, remarks=(*findings.remarks, Note(None, f"the probe was cut off: {failure}")))
    reason = failure or report.unsupported.get(FP32_OPS) or "no training step reached the probe"
    raise BrokenSetupError(f"the model could not be probed: {reason}")


def as_json(findings: ProbeFindings) -> str:
    answer = {
        "suspects": [asdict(suspect) for suspect in findings.suspects],
        "loss_scale": findings.needed_scale,
        "loss_scale_evidence": findings.scale_evidence or None,
        "remarks": [asdict(remark) for remark in findings.remarks],
        "steps": findings.step,
    }
    return json.dumps(answer, indent=2, ensure_ascii=False)


def as_text(findings: ProbeFindings, report: AttachReport, argv: Sequence[str]) -> str:
    half = report.observed.amp_dtype if report.observed else "half precision"
    breaks = f"{half} breaks" if half else "the script trains in fp32, and fp16 would break"
    modules = count(len(findings.suspects), "module") if findings.suspects else "no module"
    scale = f"{findings.needed_scale} is needed: {findings.scale_evidence}" if findings.needed_scale else "no change"
    lines = [
        f"Probed {count(findings.step, 'update')}: {breaks} {modules}.",
        *_section("Suspects, worst first:", findings.suspects),
        *_section("Remarks:", findings.remarks),
        f"\nLoss scale: {scale}.",
    ]
    command = shlex.join(argv)
    if findings.is_clear:
        lines += [
            "\nA fault may still come later in the run: probe a command that resumes from a checkpoint near it.",
            "Next, check that the port computes what the reference does:",
            "  autotune record ref.npz -- REFERENCE_COMMAND",
            f"  autotune compare ref.npz -- {command}",
        ]
    else:
        lines += [
            "\nNext, find and confirm the smallest fix, with the log of a run that reached its accuracy:",
            f"  autotune init --reference REFERENCE_LOG -- {command if half else 'PORT_COMMAND'}",
            "  autotune run target.yaml",
        ]
    return "\n".join(lines)


def _section(title: str, notes: Sequence[Note]) -> list[str]:
    entries = [f"  {note.module}: {note.evidence}" if note.module else f"  {note.evidence}" for note in notes]
    return [f"\n{title}", *entries] if notes else []
