"""What a trial takes over from an earlier attempt: a checkpoint to go on from, or a training to evaluate."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.core.curve import Curve
from autotune.core.files import write_atomically
from autotune.core.layout import TrialFolder
from autotune.core.placeholders import fill
from autotune.core.serialize import from_json_file, to_json
from autotune.core.spec import LaunchSpec, TrialSpec
from autotune.core.trial import Cost, Ending, Outcome
from autotune.worker.environment import NodeLaunch
from autotune.worker.evaluation import checkpoints
from autotune.worker.folder import dated_matches, newest, write_files
from autotune.worker.monitor import TrialMonitor
from autotune.worker.tails import Tail


@dataclass(frozen=True)
class Continued:
    launch: LaunchSpec  # with the arguments and the config that resume
    checkpoint: str  # inside `{out}`
    curve: Curve  # up to the interruption
    cost: Cost

    def with_earlier(self, outcome: Outcome) -> Outcome:
        cost = outcome.cost
        whole = replace(cost, steps=max(cost.steps, self.cost.steps), seconds=cost.seconds + self.cost.seconds)
        return replace(outcome, cost=whole, inherited=True, checkpoint=self.checkpoint)


def continued(spec: TrialSpec, folder: TrialFolder, values: Mapping[str, object]) -> Continued | None:
    """Moves the attempt's `{out}` here. None if this node has no checkpoint of it, so the trial starts afresh."""
    resume = spec.resume
    if resume is None:
        return None
    for path, curve in resume.attempts:
        earlier = TrialFolder(path, folder.node_rank)
        found = _checkpoint(spec, earlier.out, values)
        if found is None and TrialFolder(path).log.exists() and not earlier.out.exists():
            found = _checkpoint(spec, folder.out, values)  # another node that shares the folder has moved it
        if found is None:
            continue
        if not curve.loss:  # A worker that was killed left only its logs.
            curve = read_again(spec, earlier, from_json_file(Curve, earlier.earlier_curve))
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
        return Continued(resumed, found, curve, resume.cost)
    return None


def _checkpoint(spec: TrialSpec, out: Path, values: Mapping[str, object]) -> str | None:
    resume, values = spec.resume, {**values, "out": out}
    assert resume
    states = dated_matches(resume.shared_state, values, out) if resume.shared_state else ()
    earliest = max((written for written, _ in states), default=0)
    found = dated_matches(resume.checkpoint, values, out)
    path = newest(
        {(at, path) for at, path in found if at >= earliest and str(path.relative_to(out)) not in resume.unreadable}
    )
    return str(path.relative_to(out)) if path else None


def read_again(spec: TrialSpec, folder: TrialFolder, before: Curve | None = None) -> Curve:
    """The curve in the logs that a run left in `folder`, read as `spec` says and joined to `before`."""
    monitor, events, log = TrialMonitor(spec, before), Tail(folder.events), Tail(folder.log)
    while any(chunks := (events.read(), log.read())):
        monitor.feed_kit(events.decode(chunks[0]))
        monitor.feed("console", log.decode(chunks[1]))
    monitor.close(exited_cleanly=folder.outcome.exists())  # A killed trainer may have left half a line.
    return monitor.whole_curve


def take_over(spec: TrialSpec, node: NodeLaunch) -> Outcome | None:
    """The training of an earlier attempt whose evaluation failed, if its checkpoints are on this node."""
    evaluation = spec.launch.evaluation
    if not spec.unevaluated or not evaluation or spec.launch.request.nodes > 1:
        return None
    earlier, own, outcome = TrialFolder(spec.unevaluated[0]), node.folder, spec.unevaluated[1]
    if not earlier.log.exists() or not any(earlier.out.glob("*")):
        return None
    earlier.out.replace(own.out)
    found = checkpoints(node)
    # A checkpoint anywhere else may since have been overwritten by another recipe.
    if evaluation.checkpoint and not (found and all(path.is_relative_to(own.out) for _, path in found)):
        own.out.replace(earlier.out)
        own.out.mkdir()
        return None
    shutil.copyfile(earlier.log, own.log)
    return replace(outcome, ending=Ending.FINISHED, fault=None, detail="", inherited=True, checkpoint=None)
