"""The probe's suspects, and the evidence for each place that the answer keeps in fp32."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase

from autotune.core.decisions import Change
from autotune.core.probe import Probe, Suspect
from autotune.core.recipe import AMP_LEVEL, FP32_OPS, Recipe, Scalar
from autotune.core.snapshot import Snapshot
from autotune.core.space import names_in
from autotune.core.trial import TRAINED, History, Trial


@dataclass(frozen=True)
class PinEvidence:
    pin: Scalar
    without: Trial | None  # the trial most like the answer that lacked this pin
    suspects: list[Suspect]  # that the pin covers, worst first
    is_proven: bool  # The pin is part of the fix with which the probe saw the error go.


def shown_probe(history: History) -> tuple[int, Probe] | tuple[None, None]:
    """The first probe that found a fault, since a later one may have run with the fix, and its trial's number."""
    probes = [(trial.number, trial.outcome.probe) for trial in history if trial.outcome and trial.outcome.probe]
    return next((found for found in probes if found[1].has_fault), probes[-1] if probes else (None, None))


def suspects_of(probe: Probe | None) -> list[Suspect]:
    if probe is None:
        return []
    suspects = [suspect for suspect in probe.ranking if suspect.score > 0 or suspect.name in probe.faulty]
    return sorted(suspects, key=lambda suspect: suspect.name not in probe.faulty)


def covers(pin: Scalar, suspect: Suspect) -> bool:
    """A pin is a line, a function, an operator, a module's class, or a module's path, which may be a pattern."""
    lines = (suspect.line, suspect.rounded_at, suspect.called_from)
    if pin in (suspect.name, *suspect.pins, *lines, suspect.module_class or None, f"op:{suspect.op}"):
        return True
    holders = (suspect.function, suspect.module if suspect.line else suspect.name)
    return any(fnmatchcase(path, pattern) for path in filter(None, holders) for pattern in (str(pin), f"{pin}.*"))


def is_pinned(suspect: Suspect, recipe: Recipe) -> bool:
    return any(covers(pin, suspect) for pin in names_in(recipe.get(FP32_OPS)))


def pin_evidence(snapshot: Snapshot, answer: Recipe, change: Change, probe: Probe | None) -> list[PinEvidence]:
    """One entry for each pin that the change adds to a list."""
    if not isinstance(change.after, tuple):
        return []
    trained = [trial for trial in snapshot.history if trial.outcome and trial.outcome.ending in TRAINED]
    comparable = [trial for trial in trained if trial.plan.recipe.get(AMP_LEVEL) == answer.get(AMP_LEVEL)]
    proven = names_in(probe.fix.get(change.knob)) if probe and probe.fix else ()

    def pins(trial: Trial) -> set[Scalar]:
        return set(names_in(trial.plan.recipe.get(change.knob)))

    def distance(trial: Trial) -> int:
        return len(trial.plan.recipe.changes_from(answer)) + len(pins(trial) ^ set(names_in(change.after)))

    return [
        PinEvidence(
            pin,
            min((trial for trial in comparable if pin not in pins(trial)), key=distance, default=None),
            [suspect for suspect in suspects_of(probe) if covers(pin, suspect)],
            pin in proven,
        )
        for pin in change.after
        if pin not in names_in(change.before)
    ]
