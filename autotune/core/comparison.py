"""What `autotune compare` found."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `--help` imports this module, and must stay quick.
    from autotune.core.decisions import Verdict

DEFAULT_MEBIBYTES = 1024  # of a recording
MOST_MEBIBYTES = 16 * 1024
COMPARE_ADVICE = (
    "See whether the port computes what the reference does: `autotune record ref.npz -- REFERENCE_COMMAND` where the "
    "reference runs, then `autotune compare ref.npz -- PORT_COMMAND`."
)
_LISTED = 8


@dataclass(frozen=True)
class PortFinding:
    kind: str
    module: str | None  # the port's own path
    evidence: str
    line: str | None = None  # in the port's source, as in train.py:24

    @property
    def place(self) -> str:
        return f"{self.kind} at {self.module}" if self.module else self.kind

    def __str__(self) -> str:
        return f"{self.place}: {self.evidence}" + (f" ({self.line})" if self.line else "")


@dataclass(frozen=True)
class PortComparison:
    findings: tuple[PortFinding, ...]  # the most harmful first
    paired: int  # leaf calls
    unpaired: tuple[str, ...]
    notes: tuple[str, ...]
    checked: tuple[str, ...] = ()  # the parts that were compared in full
    unchecked: tuple[str, ...] = ()  # each begins with a part in which a fault could hide, and says why
    left_out: tuple[str, ...] = ()  # likewise, for the parts that `compare` cannot look at in such a job

    @property
    def is_clear(self) -> bool:
        return not (self.findings or self.unchecked)

    @property
    def gaps(self) -> str:
        return _parts(self.unchecked)

    def lines(self) -> list[str]:
        count, extent = len(self.findings), f"between the port and the reference, in {self.paired} paired calls"
        found = {0: "No difference was found", 1: "1 difference"}.get(count, f"{count} differences")
        if count:
            lines = [f"{found} {extent}{f' (not compared in full: {self.gaps})' if self.gaps else ''}:"]
        elif self.gaps:
            lines = [f"Cannot tell whether the port matches the reference. Not compared in full: {self.gaps}."]
        else:
            lines = [f"{found} {extent}{f' (not looked at: {_parts(self.left_out)})' if self.left_out else ''}."]
        lines += (f"  {number}. {finding}" for number, finding in enumerate(self.findings, 1))
        lines += [f"Compared: {', '.join(self.checked)}."] * bool(self.checked)
        lines += (f"Unchecked {reason}." for reason in self.unchecked)
        lines += (f"Did not look at the {reason}." for reason in self.left_out)
        if self.unpaired:
            more = f" and {len(self.unpaired) - _LISTED} more" if self.unpaired[_LISTED:] else ""
            listed = ", ".join(self.unpaired[:_LISTED])
            lines.append(f"With no partner in the reference, which is no fault in itself: {listed}{more}.")
        return [*lines, *(f"Note: {note}" for note in self.notes)]


def _parts(reasons: tuple[str, ...]) -> str:
    return ", ".join(reason.partition(":")[0] for reason in reasons)


def with_comparison(verdict: Verdict, found: PortComparison | None) -> Verdict:
    if found is None:
        return verdict
    steps = tuple(step for step in verdict.next_steps if step != COMPARE_ADVICE)
    if found.unchecked and not found.findings:
        gaps = f"The comparison with the reference left out: {found.gaps}. `autotune compare` says why."
        return replace(verdict, next_steps=(*steps, *[gaps] * (not verdict.has_answer)))
    if not found.findings:
        agreed = f"A difference in the first updates: none was found in {found.paired} paired calls."
        return replace(verdict, next_steps=steps, ruled_out=(*verdict.ruled_out, *[agreed] * (not verdict.has_answer)))
    places = ", ".join(finding.place for finding in found.findings)
    fix = "Fix what differs from the reference, the first finding first, and check it with `autotune compare`."
    summary = f"{verdict.summary} The port does not compute what the reference does: {places}."
    return replace(verdict, summary=summary, next_steps=(fix, *steps))
