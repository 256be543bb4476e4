"""Under `reference.window`, a trial continues the user's run, and the fault shows inside the window."""

from __future__ import annotations

import math
from dataclasses import replace
from statistics import fmean

from autotune.audit.facts import Facts
from autotune.core.attach import AttachReport
from autotune.core.curve import Points, is_measured
from autotune.core.decisions import Verdict

_FIRST_REPORTS = 4
_FAR = 3  # tolerances, so that the noise of so few reports seldom reaches it
_MOVE = "Move reference.window to where the runs part, which `autotune diagnose` shows"


def why_not_continued(window: tuple[int, int], first_losses: Points, report: AttachReport | None) -> str | None:
    """Known from a trial's first two reports, so the worker asks while the trial runs."""
    if len(first_losses) < 2:
        return None
    (start, _), (second, _) = first_losses[:2]
    first, last = window
    began = start - (second - start)
    fix = "Start it from your checkpoint, in trial.command or trial.from_checkpoint.args"
    if began <= 0 and first > second:
        return (
            f"it began at step 0, not at a checkpoint near reference.window, so its schedule starts afresh. {fix}, "
            "and check that trial.log.step reads the step since the start of the whole run"
        )
    if began > first + (last - first) / 20:
        return (
            f"it began at step {began}, inside or past reference.window. Use an earlier checkpoint, or a later window"
        )
    if began > 0 and report and report.observed and report.observed.optimizer_step == 0:
        return f"it loaded the weights of step {began}, but its optimizer began afresh. {fix}, optimizer state included"
    return None


def _error_at_start(facts: Facts, first: int) -> float:
    """The least of any run, relative to the reference's loss."""
    errors = []
    for run in facts.runs:
        ours = [point for point in run.outcome.curve.loss if point[0] >= first and is_measured(point[1])]
        if ours := ours[:_FIRST_REPORTS]:
            theirs = [point for point in facts.problem.reference.curves[0].loss if is_measured(point[1])]
            expected = fmean(min(theirs, key=lambda point: abs(point[0] - step))[1] for step, _ in ours)
            errors.append(abs(fmean(loss for _, loss in ours) - expected) / (abs(expected) or math.inf))
    return min(errors, default=0.0)


def limited_to(window: tuple[int, int], facts: Facts, verdict: Verdict) -> Verdict:
    steps = f"steps {window[0]} to {window[1]}"
    error = _error_at_start(facts, window[0]) if verdict.kind == "not-recovered" else 0
    if error > _FAR * facts.problem.reference.tolerance:
        summary = (
            f"The runs parted before the window: at step {window[0]} every recipe's loss is already "
            f"{error:.0%} off the reference's, so {steps} cannot show what would have prevented that."
        )
        advice = (f"Use an earlier checkpoint. {_MOVE}.",)
        return replace(verdict, kind="inconclusive", summary=summary, ruled_out=(), next_steps=advice, is_unmet=True)
    if verdict.has_answer and not verdict.changes:
        summary = f"The fault was not reproduced: your own config follows the reference's loss over {steps}."
        summary += " The whole run was not tried."
        return replace(verdict, kind="inconclusive", summary=summary, next_steps=(f"{_MOVE}, or widen it.",))
    return replace(verdict, summary=f"{verdict.summary} This covers {steps} only: the whole run was not tried.")
