"""Scores a finished trial with the user's own evaluation command."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from autotune import logs
from autotune.core.curve import Rival
from autotune.core.placeholders import fill
from autotune.core.spec import StopSpec
from autotune.core.trial import Ending, Fault, Outcome
from autotune.worker.environment import NodeLaunch
from autotune.worker.failures import Cause, classify_exit, lines_of
from autotune.worker.folder import dated_matches, newest
from autotune.worker.outcomes import failed
from autotune.worker.supervised import follow
from autotune.worker.tails import end_of

ATTEMPTS = 3
_PAUSE_SHARE = 0.002  # of the training's time, between attempts: a minute is worth waiting after days
_LONGEST_PAUSE_SECONDS = 60
_READ_BYTES = 1 << 24


def checkpoints(node: NodeLaunch) -> set[tuple[int, Path]]:
    glob = node.launch.evaluation and node.launch.evaluation.checkpoint
    return dated_matches(glob, node.placeholders, node.launch.workdir) if glob else set()


def evaluate(
    node: NodeLaunch, stop: StopSpec, trained: Outcome, stale: set[tuple[int, Path]], cancelled: Callable[[], bool]
) -> Outcome:
    """Training again would not mend a failed evaluation, so it is retried here and then counts as a broken set-up.

    `stale` are the checkpoints from before the training, which are some other recipe's.
    """
    evaluation, folder, problem = node.launch.evaluation, node.folder, ""
    assert evaluation
    for attempt in range(ATTEMPTS):
        resume_at = time.monotonic() + bool(attempt) * min(_LONGEST_PAUSE_SECONDS, _PAUSE_SHARE * trained.cost.seconds)
        while time.monotonic() < resume_at and not cancelled():
            time.sleep(0.01)
        checkpoint = newest(checkpoints(node) - stale)
        if evaluation.checkpoint and not checkpoint:
            glob = fill(evaluation.checkpoint, node.placeholders)
            problem = f"the trial wrote nothing that matches trial.evaluate.checkpoint, {glob}"
            continue
        command = node.command(evaluation.argv, folder.evaluation_command, folder.evaluation_log, checkpoint=checkpoint)
        start = command.log.stat().st_size if command.log.exists() else 0
        how = follow(command, stop, cancelled)
        text = end_of(command.log, _READ_BYTES, start=start)
        if how.cause or how.code:
            problem = (how.cause or classify_exit(how.code, lines_of(text)[-1000:], trained=False)).line
        elif not how.cancelled:
            score, rivals = logs.read_result(text, evaluation.metric)
            if score is not None:
                return _with_score(trained, score, rivals)
            problem = (
                f"trial.evaluate.metric, '{evaluation.metric}', finds no number in its output. {logs.ONLY_THE_LATEST}"
            )
        if cancelled():
            return replace(trained, ending=Ending.CANCELLED, fault=Fault.EVALUATION)
    return failed(Cause(Fault.EVALUATION, f"the evaluation failed {ATTEMPTS} times: {problem}"), trained)


def _with_score(trained: Outcome, score: float, rivals: tuple[Rival, ...]) -> Outcome:
    """`rivals` are the other series in the output that could be the score."""
    curve = replace(trained.curve, metric=trained.curve.metric or ((trained.curve.last_step, score),), rivals=rivals)
    unmatched = tuple(key for key in trained.unmatched if key != "metric")
    return replace(trained, metric=score, curve=curve, unmatched=unmatched)
