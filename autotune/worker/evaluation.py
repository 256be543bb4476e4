"""Scores a finished trial with the user's own evaluation command."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from autotune import logs
from autotune.values.layout import TrialFolder
from autotune.values.placeholders import fill
from autotune.values.spec import Evaluation, TrialSpec
from autotune.values.trial import Ending, Fault, Outcome
from autotune.worker import endings, failures
from autotune.worker.failures import Cause
from autotune.worker.folder import matches
from autotune.worker.guarded import Command, Guarded
from autotune.worker.pace import Pace
from autotune.worker.tails import end_of
from autotune.worker.training import LINGER_SECONDS, cause_of_abort, poll_seconds

ATTEMPTS = 3
_PAUSE_SHARE = 0.002  # of the training's time, between attempts: a minute is worth waiting after days
_LONGEST_PAUSE_SECONDS = 60
_READ_BYTES = 1 << 24


def evaluate(
    spec: TrialSpec,
    trained: Outcome,
    values: Mapping[str, object],
    stale: set[tuple[int, Path]],
    command_for: Callable[[list[str]], Command],
    cancelled: Callable[[], bool],
) -> Outcome:
    """Training again would not mend a failed evaluation, so it is retried here and then counts as a broken set-up.

    `stale` are the checkpoints from before the training, which are some other recipe's.
    """
    evaluation = spec.evaluation
    assert evaluation
    problem = ""
    for attempt in range(ATTEMPTS):
        resume_at = time.monotonic() + bool(attempt) * min(_LONGEST_PAUSE_SECONDS, _PAUSE_SHARE * trained.cost.seconds)
        while time.monotonic() < resume_at and not cancelled():
            time.sleep(0.01)
        checkpoint = _newest(checkpoints(spec, values) - stale)
        if evaluation.checkpoint and not checkpoint:
            problem = (
                f"the trial wrote nothing that matches trial.evaluate.checkpoint, {fill(evaluation.checkpoint, values)}"
            )
            continue
        argv = [fill(word, {**values, "checkpoint": checkpoint}) for word in evaluation.argv]
        result = _attempt(spec, evaluation, command_for(argv), cancelled)
        if isinstance(result, float):
            points = trained.curve.metric or ((trained.curve.last_step, result),)
            unmatched = tuple(key for key in trained.unmatched if key != "metric")
            return replace(trained, metric=result, curve=replace(trained.curve, metric=points), unmatched=unmatched)
        if cancelled():
            return replace(trained, ending=Ending.CANCELLED, fault=Fault.EVALUATION)
        problem = result
    return endings.failed(Cause(Fault.EVALUATION, f"the evaluation failed {ATTEMPTS} times: {problem}"), trained)


def take_over(spec: TrialSpec, values: Mapping[str, object]) -> Outcome | None:
    """The training of an earlier attempt whose evaluation failed, if its checkpoints are on this node."""
    if not spec.unevaluated or not spec.evaluation or spec.request.nodes > 1:
        return None
    earlier, own, outcome = TrialFolder(spec.unevaluated[0]), TrialFolder(spec.folder), spec.unevaluated[1]
    if not earlier.log.exists() or not any(earlier.out.glob("*")):
        return None
    earlier.out.replace(own.out)
    if spec.evaluation.checkpoint and not _are_inside(checkpoints(spec, values), own.out):
        own.out.replace(earlier.out)
        own.out.mkdir()
        return None
    shutil.copyfile(earlier.log, own.log)
    return replace(outcome, ending=Ending.FINISHED, fault=None, detail="", inherited=True)


def _are_inside(found: set[tuple[int, Path]], out: Path) -> bool:
    """A checkpoint anywhere else may since have been overwritten by another recipe."""
    return bool(found) and all(path.is_relative_to(out) for _, path in found)


def checkpoints(spec: TrialSpec, values: Mapping[str, object]) -> set[tuple[int, Path]]:
    """Each match, with when it was last written. A checkpoint may be a folder."""
    glob = spec.evaluation and spec.evaluation.checkpoint
    found = (path for path in (matches(glob, values, spec.workdir) if glob else ()) if path.exists())
    return {(max(part.stat().st_mtime_ns for part in (path, *path.glob("*")) if part.exists()), path) for path in found}


def _newest(found: set[tuple[int, Path]]) -> Path | None:
    # Of files written within one tick of the clock, epoch 10 comes after epoch 9.
    return max((written, len(path.name), path) for written, path in found)[-1] if found else None


def _attempt(spec: TrialSpec, evaluation: Evaluation, command: Command, cancelled: Callable[[], bool]) -> float | str:
    """The score, or what went wrong."""
    start = command.log.stat().st_size if command.log.exists() else 0
    began = time.monotonic()
    pace = Pace(began, hang_minutes=spec.hang_minutes, alone=True)
    with Guarded(command) as guarded:
        while not guarded.gone and not guarded.exit_code and (guarded.exit_code is None or spec.wait_for_all):
            if guarded.wait(poll_seconds(time.monotonic() - began)):
                pace.hear(time.monotonic(), 0)
            if cancelled() or pace.hangs(time.monotonic(), guarded.cpu_seconds):
                return "it hung"
        linger_until = time.monotonic() + LINGER_SECONDS
        while not guarded.gone and time.monotonic() < linger_until:
            guarded.wait(0.01)
    if cause := cause_of_abort(guarded):
        return cause.line
    if guarded.exit_code is None:
        return "it was ended from outside"
    text = end_of(command.log, _READ_BYTES, start=start)
    if guarded.exit_code:
        return failures.sort_exit(guarded.exit_code, failures.lines_of(text)[-1000:], trained=False).line
    numbers = map(logs.UserPattern(evaluation.metric).number_in, reversed(text.splitlines()))
    missing = f"trial.evaluate.metric, '{evaluation.metric}', finds no number in its output"
    return next((number for number in numbers if number is not None), missing)
