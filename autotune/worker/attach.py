"""What attach's report means for a trial: no change counts unless it was seen to take effect."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from autotune import scoring
from autotune.core.attach import ATTACH_KNOBS, AttachReport
from autotune.core.curve import Curve
from autotune.core.recipe import SEED
from autotune.core.spec import TrialSpec
from autotune.core.trial import Fault
from autotune.worker.failures import Cause

# Losses in the log, after which a training step should have been seen. An evaluation may print some first.
_LOSSES_WITHOUT_FRAMEWORK = 10
_LOSSES_WITH_FRAMEWORK = 100
_ISOLATED_SCRIPT = re.compile(r"\S*python[\d.]*(?: -[a-zA-Z]+)*? -[a-zA-Z]*[IES][a-zA-Z]*(?: -[uBOsq]+)* \S+\.py\b")
_SETTLED_STEP = 2  # A pinned module may not have run yet when the first step is reported.


def changes_in(spec: TrialSpec) -> list[str]:
    return [knob for knob in spec.launch.attach or () if knob != SEED]  # One run cannot show a seed's effect.


def merged(reports: Sequence[AttachReport]) -> AttachReport | None:
    """Returns the report of the node that saw the training, with the errors of all nodes."""
    if not reports:
        return None
    return replace(
        max(reports, key=lambda report: report.saw_training),
        started=all(report.started for report in reports),
        error=max(report.error for report in reports),
        detached=max(report.detached for report in reports),
    )


def with_unreached_knobs(report: AttachReport) -> AttachReport:
    """Marks every knob but the seed as unsupported, if attach saw no training or failed in it."""
    if report.saw_training and not report.detached:
        return report
    why = f"attach failed with {report.detached}" if report.saw_training else report.why_no_training
    return replace(report, unsupported={knob: why for knob in ATTACH_KNOBS if knob != SEED} | dict(report.unsupported))


def announced_updates(logged: Curve, updates: int) -> int | None:
    """Returns the length that the log announces, in updates. It may count batches, of which an update takes several."""
    steps = [step for step, _ in logged.loss]
    if not (logged.steps and steps):
        return None
    if scoring.is_whole(logged, logged.steps):
        return updates
    next_line = 2 * steps[-1] - steps[-2] if steps[1:] else math.inf
    if updates > next_line + 1:  # Each step in the log makes several updates.
        return logged.steps * round(updates / steps[-1])
    return logged.steps // max(1, math.ceil(steps[-1] / (updates + 1)))


def misses_training(argv: Sequence[str], report: AttachReport, logged_losses: int) -> bool:
    """Whether the command is surely training where the hooks do not see it."""
    if report.saw_training:
        return False
    most = _LOSSES_WITH_FRAMEWORK if report.imported else _LOSSES_WITHOUT_FRAMEWORK
    return logged_losses >= most or (not report.started and bool(_ISOLATED_SCRIPT.match(" ".join(argv))))


def cause_while_running(spec: TrialSpec, report: AttachReport, logged_losses: int) -> Cause | None:
    """Returns the reason to end a running trial, if attach's report gives one."""
    is_alone = spec.launch.request.nodes == 1  # else another node may report
    if is_alone and misses_training(spec.launch.argv, report, logged_losses):
        return cause_at_end(spec, report, trained=True)
    if report.error or report.detached or (report.in_force and report.in_force.step >= _SETTLED_STEP):
        return cause_at_end(spec, report, trained=False)
    return None


def cause_at_end(spec: TrialSpec, report: AttachReport, *, trained: bool) -> Cause | None:
    """Returns why a trial is invalid, if it is. `trained` says that it would otherwise count as a result."""
    if report.error:
        return Cause(Fault.SETUP, report.error)
    changes = changes_in(spec)
    if report.in_force and report.in_force.not_applied:
        reasons = (f"{knob} did not take effect: {why}" for knob, why in report.in_force.not_applied.items())
        return Cause(Fault.REFUSED, "; ".join(reasons))
    if trained and report.idle_pins:
        return Cause(Fault.REFUSED, f"{', '.join(report.idle_pins)} did not take effect: its code never ran")
    if trained and (not report.started or (spec.stop.needs_hooks and not report.saw_training)):
        return Cause(Fault.SETUP, report.why_no_training)
    if changes and (report.detached or (trained and not report.in_force)):
        why = f"attach failed with {report.detached}" if report.detached else "attach saw no update"
        return Cause(Fault.REFUSED, f"{', '.join(changes)} did not take effect: {why}")
    return None
