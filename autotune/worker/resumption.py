"""A trial goes on from the newest checkpoint of its interrupted attempt."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.core.curve import Curve
from autotune.core.files import write_atomically
from autotune.core.placeholders import fill
from autotune.core.serialize import from_json, to_json
from autotune.core.spec import TrialSpec
from autotune.core.trial import Cost, Outcome
from autotune.worker.folder import NodeFolder, dated_matches, newest, write_files
from autotune.worker.monitor import TrialMonitor
from autotune.worker.tails import Tail


@dataclass(frozen=True)
class Continued:
    spec: TrialSpec  # with the arguments and the config that resume
    checkpoint: str  # inside `{out}`
    curve: Curve  # so far
    cost: Cost

    def with_earlier(self, outcome: Outcome) -> Outcome:
        cost = outcome.cost
        whole = replace(cost, steps=max(cost.steps, self.cost.steps), seconds=cost.seconds + self.cost.seconds)
        return replace(outcome, cost=whole, inherited=True, checkpoint=self.checkpoint)


def continued(spec: TrialSpec, folder: NodeFolder, values: Mapping[str, object]) -> Continued | None:
    """Moves the attempt's `{out}` here. None if this node has no checkpoint of it, so the trial starts afresh."""
    resume = spec.resume
    if resume is None:
        return None
    for path, curve in resume.attempts:
        earlier = NodeFolder(path, folder.node_rank)
        found = _checkpoint(spec, earlier.out, values)
        if found is None and NodeFolder(path).log.exists() and not earlier.out.exists():
            found = _checkpoint(spec, folder.out, values)  # another node that shares the folder has moved it
        if found is None:
            continue
        curve = curve if curve.loss else _read_again(spec, earlier)
        write_atomically(folder.earlier_curve, to_json(curve))
        with suppress(FileNotFoundError):
            earlier.out.replace(folder.out)
        name = {"checkpoint": found}
        resumed = replace(
            spec.launch,
            argv=tuple(fill(word, name) for word in resume.argv),
            env={key: fill(text, name) for key, text in resume.env.items()},
            files={key: fill(text, name) for key, text in resume.files.items()},
        )
        write_files(resumed, folder)
        return Continued(replace(spec, launch=resumed), found, curve, resume.cost)
    return None


def _checkpoint(spec: TrialSpec, out: Path, values: Mapping[str, object]) -> str | None:
    resume, values = spec.resume, {**values, "out": out}
    assert resume
    states = dated_matches(resume.shared_state, values, out) if resume.shared_state else ()
    earliest = max((written for written, _ in states), default=0)
    path = newest(
        {
            (written, path)
            for written, path in dated_matches(resume.checkpoint, values, out)
            if written >= earliest and str(path.relative_to(out)) not in resume.unreadable
        }
    )
    return str(path.relative_to(out)) if path else None


def _read_again(spec: TrialSpec, attempt: NodeFolder) -> Curve:
    """An attempt whose worker was killed left only its logs."""
    before = None
    with suppress(OSError, ValueError):
        before = from_json(Curve, attempt.earlier_curve.read_text(encoding="utf-8"))
    monitor, events, log = TrialMonitor(spec, before), Tail(attempt.events), Tail(attempt.log)
    while any(chunks := (events.read(), log.read())):
        monitor.feed_kit(events.decode(chunks[0]))
        monitor.feed("console", log.decode(chunks[1]))
    monitor.close(exited_cleanly=False)
    return monitor.curve
