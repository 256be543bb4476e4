"""What a study may carry over from an earlier driver."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import replace

from autotune import divergence, sources, worker
from autotune.study.facts import written_outcome
from autotune.target import Target
from autotune.values.errors import BadInputError
from autotune.values.layout import RunFolder, TrialFolder
from autotune.values.trial import TRAINED, Cost, Ending, Fault, History, Outcome, Plan, Trial

_METRIC_LABELS = ("reference.metric", "trial.log.metric", "trial.evaluate.command", "trial.evaluate.metric")
_KNOB_LABELS = ("trial.knobs.", "trial.start.")
_MOST_DIFF_LINES = 30


def identity_of(target: Target) -> dict[str, str]:
    identity = {**target.identity, "trial.log.metric": target.patterns.metric or ""}
    if target.evaluation:
        identity["trial.evaluate.command"] = worker.redact(" ".join(target.evaluation.argv))
        identity["trial.evaluate.metric"] = target.evaluation.metric
    return identity


def _edits(now: Mapping[str, str], before: Mapping[str, str]) -> list[str]:
    edited = (label for label in {**before, **now} if before.get(label, "") != now.get(label, ""))
    return [label for label in edited if label in before or not label.startswith(_KNOB_LABELS)]  # knobs may be added


def edits_to_training(target: Target, before: Mapping[str, str]) -> list[str]:
    return [label for label in _edits(identity_of(target), before) if label not in _METRIC_LABELS]


def require_same_job(target: Target, before: Mapping[str, str], trials: History, folder: RunFolder) -> None:
    """An edit is refused only when it would change the meaning of what a trial taught us."""
    outcomes = [t.outcome or left_by_last_driver(folder.trial(t.number), target) for t in trials]
    if not any(outcome.ending in TRAINED for outcome in outcomes):
        return
    now, scored = identity_of(target), any(outcome.metric is not None for outcome in outcomes)
    edited = _edits(now, before) if scored else edits_to_training(target, before)
    if edited:
        differences = "\n".join(_difference(label, before.get(label, ""), now.get(label, "")) for label in edited)
        raise BadInputError(
            f"{target.path} has changed since the study in {folder.path} began, so its trials no longer apply:\n"
            f"{differences}\nUndo the edit to resume, or start a new study with another --out."
        )


def _difference(label: str, before: str, now: str) -> str:
    lines = list(difflib.unified_diff(before.splitlines(), now.splitlines(), n=0, lineterm=""))[2:]
    shown = [line for line in lines if not line.startswith("@@")][:_MOST_DIFF_LINES]
    return "\n".join([f"  {label}:", *(f"    {line}" for line in shown)])


def left_by_last_driver(files: TrialFolder, target: Target) -> Outcome:
    """A trial that ended by itself counts. Any other ending may have been the driver's doing."""
    written = written_outcome(files)
    if written and written.ending in TRAINED:
        return written
    seen = written or Outcome(Ending.INFRASTRUCTURE, cost=_cost_by_file_times(files, target))
    fault = Fault.EVALUATION if seen.fault is Fault.EVALUATION else Fault.INTERRUPTED  # its training can be taken over
    return replace(seen, ending=Ending.INFRASTRUCTURE, fault=fault, detail="interrupted, so it runs again")


def _cost_by_file_times(files: TrialFolder, target: Target) -> Cost:
    if not (files.log.exists() and files.command.exists()):
        return Cost()
    seconds = files.log.stat().st_mtime - files.command.stat().st_mtime
    return Cost(seconds=max(seconds, 0), devices=target.request.devices)


def rescored(outcome: Outcome, files: TrialFolder, target: Target) -> Outcome:
    """A full run whose metric we could not read is read again, as the target now says, before it is given up."""
    try:
        curve = sources.read_curve(files.log, metric=target.reference.metric, patterns=target.patterns)
        metric = divergence.score(curve, target.reference)
    except BadInputError:
        metric = None
    if metric is None:
        return not_counted(outcome, "its metric could not be read")
    return replace(outcome, metric=metric, curve=curve, unmatched=())


def unevaluated(plan: Plan, trials: History) -> Trial | None:
    """The latest attempt at this very run that trained to the end, but whose evaluation failed."""
    same = (t for t in reversed(trials) if (t.plan.recipe, t.plan.seed) == (plan.recipe, plan.seed))
    return next((t for t in same if t.outcome and t.outcome.fault is Fault.EVALUATION), None)


def not_counted(outcome: Outcome, detail: str) -> Outcome:
    return replace(outcome, ending=Ending.INFRASTRUCTURE, fault=Fault.SETUP, detail=detail)
