"""The probe's suspects, on the tree of the model's modules."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from autotune.core.probe import Probe, Suspect
from autotune.core.trial import History, Trial

_MOST_SUSPECTS = 15


@dataclass
class Module:
    path: str  # empty for the whole model
    probed: Suspect | None = None
    is_faulty: bool = False
    is_pinned: bool = False
    children: list[Module] = field(default_factory=list)  # that are shown, worst first
    others: int = 0  # probed modules that are left out, and have this one as their nearest shown ancestor


def probed_trial(history: History) -> Trial | None:
    """The first whose probe found a fault, since a later one may have run with the fix. Failing that, the last."""
    probed = [(trial, trial.outcome.probe) for trial in history if trial.outcome and trial.outcome.probe]
    return next((trial for trial, probe in probed if probe.faulty), probed[-1][0] if probed else None)


def module_tree(probe: Probe, pins: Iterable[object]) -> Module:
    """Holds the suspects, the modules that the answer keeps in fp32, and their ancestors."""
    patterns, by_path = [str(pin) for pin in pins], {suspect.name: suspect for suspect in probe.ranking}
    pinned = [
        path
        for path, suspect in by_path.items()
        if any(pin in (path, suspect.module_class) or fnmatchcase(path, pin) for pin in patterns)
    ]
    suspects = dict.fromkeys([*probe.faulty, *(path for path, suspect in by_path.items() if suspect.score > 0)])
    shown = {"": Module("", by_path.get(""), "" in probe.faulty, "" in pinned)}
    for leaf in [*list(suspects)[:_MOST_SUSPECTS], *pinned[:_MOST_SUSPECTS]]:
        for path in _paths_down_to(leaf):
            if path not in shown:
                shown[path] = Module(path, by_path.get(path), path in probe.faulty, path in pinned)
                shown[path.rpartition(".")[0]].children.append(shown[path])
    for path in by_path.keys() - shown.keys():
        next(shown[outer] for outer in reversed(_paths_down_to(path)) if outer in shown).others += 1
    return shown[""]


def _paths_down_to(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]
