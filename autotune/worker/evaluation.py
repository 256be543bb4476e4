"""Scores a finished trial with the user's own evaluation command."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from autotune import logs
from autotune.core.curve import Rival
from autotune.core.layout import TrialFolder
from autotune.core.placeholders import fill
from autotune.core.spec import Evaluation, TrialSpec
from autotune.core.trial import Ending, Fault, Outcome
from autotune.worker import failures, outcomes
from autotune.worker.failures import Cause
from autotune.worker.folder import dated_matches, newest
from autotune.worker.supervised import Invocation, Supervised
from autotune.worker.tails import end_of
from autotune.worker.training import LINGER_SECONDS, cause_of_abort, poll_seconds
from autotune.worker.watchdog import Watchdog

ATTEMPTS = 3
_PAUSE_SHARE = 0.002  # of the training's time, between attempts: a minute is worth waiting after days
_LONGEST_PAUSE_SECONDS = 60
_READ_BYTES = 1 << 24


def evaluate(
    spec: TrialSpec,
    trained: Outcome,
    values: Mapping[str, object],
    stale: set[tuple[int, Path]],
    command_for: Callable[[list[str]], Invocation],
    cancelled: Callable[[], bool],
) -> Outcome:
    """Training again would not mend a failed evaluation, so it is retried here and then counts as a broken set-up.

    `stale` are the checkpoints from before the training, which are some other recipe's.
    """
    evaluation = spec.launch.evaluation
    assert evaluation
    problem = ""
    for attempt in range(ATTEMPTS):
        resume_at = time.monotonic() + bool(attempt) * min(_LONGEST_PAUSE_SECONDS, _PAUSE_SHARE * trained.cost.seconds)
        while time.monotonic() < resume_at and not cancelled():
            time.sleep(0.01)
        checkpoint = newest(checkpoints(spec, values) - stale)
        if evaluation.checkpoint and not checkpoint:
            problem = (
                f"the trial wrote nothing that matches trial.evaluate.checkpoint, {fill(evaluation.checkpoint, values)}"
            )
            continue
        argv = [fill(word, {**values, "checkpoint": checkpoint}) for word in evaluation.argv]
        result = _attempt(spec, evaluation, command_for(argv), cancelled)
        if not isinstance(result, str):
            score, rivals = result
            curve = replace(
                trained.curve, metric=trained.curve.metric or ((trained.curve.last_step, score),), rivals=rivals
            )
            unmatched = tuple(key for key in trained.unmatched if key != "metric")
            return replace(trained, metric=score, curve=curve, unmatched=unmatched)
        if cancelled():
            return replace(trained, ending=Ending.CANCELLED, fault=Fault.EVALUATION)
        problem = result
    return outcomes.failed(Cause(Fault.EVALUATION, f"the evaluation failed {ATTEMPTS} times: {problem}"), trained)


def take_over(spec: TrialSpec, values: Mapping[str, object]) -> Outcome | None:
    """The training of an earlier attempt whose evaluation failed, if its checkpoints are on this node."""
    if not spec.unevaluated or not spec.launch.evaluation or spec.launch.request.nodes > 1:
        return None
    earlier, own, outcome = TrialFolder(spec.unevaluated[0]), TrialFolder(spec.launch.folder), spec.unevaluated[1]
    if not earlier.log.exists() or not any(earlier.out.glob("*")):
        return None
    earlier.out.replace(own.out)
    if spec.launch.evaluation.checkpoint and not _are_inside(checkpoints(spec, values), own.out):
        own.out.replace(earlier.out)
        own.out.mkdir()
        return None
    shutil.copyfile(earlier.log, own.log)
    return replace(outcome, ending=Ending.FINISHED, fault=None, detail="", inherited=True, checkpoint=None)


def _are_inside(found: set[tuple[int, Path]], out: Path) -> bool:
    """A checkpoint anywhere else may since have been overwritten by another recipe."""
    return bool(found) and all(path.is_relative_to(out) for _, path in found)


def checkpoints(spec: TrialSpec, values: Mapping[str, object]) -> set[tuple[int, Path]]:
    glob = spec.launch.evaluation and spec.launch.evaluation.checkpoint
    return dated_matches(glob, values, spec.launch.workdir) if glob else set()


def _attempt(
    spec: TrialSpec, evaluation: Evaluation, command: Invocation, cancelled: Callable[[], bool]
) -> tuple[float, tuple[Rival, ...]] | str:
    """Returns the score with the other series that could be it, or else what went wrong."""
    start = command.log.stat().st_size if command.log.exists() else 0
    began = time.monotonic()
    watchdog = Watchdog(began, hang_minutes=spec.stop.hang_minutes, alone=True)
    with Supervised(command) as supervised:
        while (
            not supervised.gone
            and not supervised.exit_code
            and (supervised.exit_code is None or spec.stop.wait_for_all)
        ):
            if supervised.wait(poll_seconds(time.monotonic() - began)):
                watchdog.hear(time.monotonic(), 0)
            if cancelled() or watchdog.hangs(time.monotonic(), supervised.cpu_seconds):
                return "it hung"
        linger_until = time.monotonic() + LINGER_SECONDS
        while not supervised.gone and time.monotonic() < linger_until:
            supervised.wait(0.01)
    if cause := cause_of_abort(supervised):
        return cause.line
    if supervised.exit_code is None:
        return "it was ended from outside"
    text = end_of(command.log, _READ_BYTES, start=start)
    if supervised.exit_code:
        return failures.classify_exit(supervised.exit_code, failures.lines_of(text)[-1000:], trained=False).line
    number, rivals = logs.read_result(text, evaluation.metric)
    missing = f"trial.evaluate.metric, '{evaluation.metric}', finds no number in its output. {logs.ONLY_THE_LATEST}"
    return missing if number is None else (number, rivals)
