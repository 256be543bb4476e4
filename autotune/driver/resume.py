"""What earlier trials are worth under today's target, and what a new attempt takes over. It writes nothing."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NoReturn

from autotune import audit, divergence, scoring
from autotune.core.errors import BadInputError
from autotune.core.findings import BEHIND_REFERENCE, STOCK_PRUNER
from autotune.core.layout import RunFolder, TrialFolder
from autotune.core.recipe import SEED
from autotune.core.reference import Reference
from autotune.core.serialize import from_json_file, to_json
from autotune.core.spec import TrialSpec
from autotune.core.trial import TRAINED, Cost, Ending, Fault, History, Outcome, Plan, Trial
from autotune.driver.options import Options, chooses_cards
from autotune.study.manifest import Manifest, load_manifest
from autotune.target import Target, load_target, render_baseline, with_observed
from autotune.target.fingerprint import Effect, edits, effect_of, fingerprint
from autotune.target.source_files import code_digests
from autotune.target.spaces import on_nodes
from autotune.worker.resumption import read_again

_MOST_DIFF_LINES = 30
_NOT_CONTINUED = (Fault.SETUP, Fault.EVALUATION)
_SEED_BINDING = f"trial.knobs.{SEED}"
_MOST_UNREADABLE = 2  # the newest checkpoint may be half written, but not the one before it too

Attempts = list[tuple[int, Outcome]]


@dataclass(frozen=True)
class Resumed:
    target: Target  # with what attach has seen of its script
    manifest: Manifest  # with today's problem
    facts: audit.Facts  # all of its trials have ended
    corrections: Mapping[int, Outcome]  # the outcomes that differ from the stored ones


def with_cards(target: Target, options: Options) -> Target:
    """The target with its default cards. A study that has trained keeps its own kind, whatever is here today."""
    if chooses_cards(target):
        return target
    folder = options.folder(target)
    before = load_manifest(folder) if os.access(folder.manifest, os.R_OK) else None
    outcomes = (from_json_file(Outcome, TrialFolder(path).outcome) for path in folder.trials.glob("*") if path.is_dir())
    if before and (before.verdict or any(outcome and outcome.ending in TRAINED for outcome in outcomes)):
        device = before.identity["trial.resources"].split()[-1]
    else:
        device = options.default_device()
    return target if device == target.request.device else load_target(target.path, device=device)


def reconcile(before: Manifest, stored: History, target: Target, options: Options, folder: RunFolder) -> Resumed:
    """Raises BadInputError for an edit that changes what the trials mean, and for a broken premise."""
    ended = [(trial, trial.outcome or left_by_last_driver(folder.trial(trial.number), target)) for trial in stored]
    edited = edits(before.identity, target)
    trained = [(trial, outcome) for trial, outcome in ended if outcome.ending in TRAINED]
    if refused := {label: texts for label, texts in edited.items() if _is_refused(label, target, before, trained)}:
        _refuse(target, folder, refused)
    finished = [outcome for trial, outcome in trained if outcome.ending is Ending.FINISHED]
    is_longer = target.steps != before.problem.steps and not target.reference.window
    if is_longer and not all(_has_length(run, target.steps) for run in finished):
        _refuse(target, folder, {"trial.steps": (str(before.problem.steps or ""), str(target.steps))})

    code = code_digests(target)
    is_recoded = bool(before.code) and code != before.code and not trained  # later on, the audit asks the user
    accepted = _AcceptedEdits(target, before, edited, is_recoded, any(run.metric is not None for run in finished))
    trials = tuple(replace(t, outcome=accepted.judge(t, outcome, folder.trial(t.number))) for t, outcome in ended)
    target = on_nodes(with_observed(target, trials), before.nodes)
    seed = before.problem.seed if options.seed is None else options.seed
    problem = target.problem(seed, options.parallel or before.problem.parallel)
    manifest = replace(
        before,
        name=target.name,
        identity=fingerprint(target),
        code=before.code if before.code and trained else code,
        problem=problem,
        tried=tuple(map(problem.normalized, target.tried)),
        verdict=None,
        warnings=(),
    )
    trials = tuple(map(problem.normalized, trials))
    facts = facts_of(target, manifest, trials, code)
    audit.require_premises(facts, target.path)
    changed = ((old, new.outcome) for old, new in zip(stored, trials, strict=True) if new.outcome is not old.outcome)
    return Resumed(target, manifest, facts, {trial.number: outcome for trial, outcome in changed if outcome})


def facts_of(target: Target, manifest: Manifest, trials: History, code: Mapping[str, str]) -> audit.Facts:
    accepted = tuple(target.file.accept)
    written = {path for trial in trials if trial.outcome for path in trial.outcome.files.written}
    written = {path for path in written if not path.endswith((".py", ".sh"))}  # such as results.json
    outputs = {os.path.relpath(path, target.workdir.resolve()) for path in written} | written
    then, now = ({name: digests[name] for name in digests.keys() - outputs} for digests in (manifest.code, code))
    return audit.Facts(
        manifest.problem, manifest.tried + trials, target.value_is_logged, accepted, then, now, bool(target.evaluation)
    )


def _is_refused(label: str, target: Target, before: Manifest, trained: Collection[tuple[Trial, Outcome]]) -> bool:
    effect, knob = effect_of(label), label.split(".", 2)[-1]
    if effect is Effect.REFUSE_ONCE_SCORED:
        scored = (outcome for _, outcome in trained if outcome.metric is not None and not outcome.missing_patterns)
        # Where a broken premise asked the user to choose among rival scores, this edit is the answer.
        return any(not (outcome.curve.rivals and before.broken_premise) for outcome in scored)
    if effect is not Effect.REFUSE or label == _SEED_BINDING:  # a seed that does nothing is mended there
        return False
    if label not in before.identity and label.startswith(("trial.knobs.", "trial.start.")):
        # A new knob is free at the value that the trials ran with.
        start, own = before.problem.start.get(knob), target.own.get(knob)
        is_moved = label.startswith("trial.start.") and target.file.trial.start[knob] not in (own, start)
        return any(is_moved or trial.plan.recipe.get(knob) != start for trial, _ in trained)
    return bool(trained)


def _has_length(outcome: Outcome, steps: int | None) -> bool:
    return not outcome.counts_steps or scoring.is_whole(outcome.curve, steps)


def _refuse(target: Target, folder: RunFolder, edited: Mapping[str, tuple[str, str]]) -> NoReturn:
    lines = [f"{target.path} has changed since the study in {folder.path} began, so its trials no longer apply:"]
    for label, (before, now) in edited.items():
        diff = list(difflib.unified_diff(before.splitlines(), now.splitlines(), n=0, lineterm=""))[2:]
        lines += [f"  {label}:", *[f"    {line}" for line in diff if not line.startswith("@@")][:_MOST_DIFF_LINES]]
    raise BadInputError("\n".join([*lines, "Undo the edit to resume, or start a new study with another --out."]))


@dataclass(frozen=True)
class _AcceptedEdits:
    """The edits to the target that do not stop a resume, and their effect on each stored trial."""

    target: Target
    before: Manifest
    labels: Collection[str]
    is_recoded: bool
    has_scores: bool

    def judge(self, trial: Trial, outcome: Outcome, files: TrialFolder) -> Outcome:
        """The outcome as it stands today, which is the very same object if nothing changes."""
        if reason := self._why_outdated(trial, outcome):
            return not_counted(outcome, f"{reason}, so it runs again")
        if outcome.ending is not Ending.FINISHED:
            return outcome
        if (outcome.is_unread and not self.has_scores) or self._has(Effect.REFUSE_ONCE_SCORED):
            return self._read_again(trial, outcome, files)
        if not (outcome.curve.loss or outcome.curve.metric):  # people delete trial folders
            needs_curve = _scoring_of(self.before.problem.reference) != _scoring_of(self.target.reference)
            return not_counted(outcome, "its curve is gone, and cannot be scored anew") if needs_curve else outcome
        rescored = self._scored(outcome)
        return outcome if (rescored.metric, rescored.detail) == (outcome.metric, outcome.detail) else rescored

    def _has(self, effect: Effect) -> bool:
        return any(effect_of(label) is effect for label in self.labels)

    @property
    def _has_new_loss_pattern(self) -> bool:
        return "trial.log.loss" in self.labels or "trial.log.step" in self.labels

    def _why_outdated(self, trial: Trial, outcome: Outcome) -> str | None:
        if outcome.fault is Fault.USER and self.before.verdict:  # That verdict said that running again retries it.
            return "you ended it"
        if outcome.ending is Ending.INVALID or outcome.fault is Fault.EVALUATION:
            has_new_limit = "trial.hang_minutes" in self.labels or self.before.problem.steps != self.target.steps
            if self._has(Effect.REFUSE) or (outcome.ending is Ending.INVALID and (self.is_recoded or has_new_limit)):
                return "it failed before the target was edited"
        if outcome.ending not in TRAINED:  # its checkpoints must not be taken over by another job
            is_edited = self._has(Effect.REFUSE) or "trial.from_checkpoint.args" in self.labels or self.is_recoded
            has_checkpoints = outcome.ending is Ending.INFRASTRUCTURE and outcome.fault not in _NOT_CONTINUED
            return "it was interrupted before the target was edited" if is_edited and has_checkpoints else None
        if trial.plan.seed is not None and _SEED_BINDING in self.labels:
            return "its seed went elsewhere"
        if (trial.plan.from_checkpoint or self.target.reference.window) and "trial.from_checkpoint.args" in self.labels:
            return "it started from another checkpoint"
        if outcome.ending is not Ending.FINISHED and self._has_new_loss_pattern:
            return "its loss was read by another pattern"
        if outcome.ending is Ending.DIVERGED and outcome.findings and not self._would_stop_again(outcome):
            return "it would not be stopped today"
        return None

    def _would_stop_again(self, outcome: Outcome) -> bool:
        kind = outcome.findings[0].kind
        if kind == STOCK_PRUNER:
            return self.target.pruner is not None
        before, target = self.before.problem, self.target
        if to_json(before.reference) == to_json(target.reference) and before.steps == target.steps:
            return True
        then, now = (divergence.replay(outcome.curve, each.reference, steps=each.steps) for each in (before, target))
        # A stop that the stored curve does not show either way came from the log, and owes nothing to the reference.
        return now.stopped or not (then.stopped or kind == BEHIND_REFERENCE)

    def _scored(self, outcome: Outcome) -> Outcome:
        target = self.target
        if target.evaluation and outcome.metric is None:
            return outcome
        return scoring.scored(outcome, target.reference, target.steps, by_evaluation=bool(target.evaluation))

    def _read_again(self, trial: Trial, outcome: Outcome, files: TrialFolder) -> Outcome:
        if self.target.evaluation:
            return replace(not_counted(outcome, "it is evaluated again"), fault=Fault.EVALUATION)
        if not files.log.exists():
            return not_counted(outcome, "its log could not be read again")
        curve = read_again(replace(render_baseline(self.target, trial.number, files), plan=trial.plan), files)
        if (outcome.attach and not self._has_new_loss_pattern) or not curve.loss:  # The stored loss still holds.
            curve = replace(scoring.with_metric(outcome.curve, curve.metric), rivals=curve.rivals)
        read = self._scored(replace(outcome, curve=curve, unmatched=()))
        return not_counted(outcome, "its metric could not be read") if read.is_unread else read


def _scoring_of(reference: Reference) -> object:
    """The part of the reference that a score depends on."""
    if reference.take == "curve":
        return [to_json(curve) for curve in reference.curves]
    return reference.mode if reference.take == "best" else None


def left_by_last_driver(files: TrialFolder, target: Target) -> Outcome:
    """A trial that ended by itself counts. Any other ending may have been the driver's doing."""
    written = from_json_file(Outcome, files.outcome)
    if written and written.ending in TRAINED:
        return written
    seen = written or Outcome(Ending.INFRASTRUCTURE, cost=_cost_by_file_times(files, target))
    fault = seen.fault if seen.fault in (Fault.EVALUATION, Fault.CHECKPOINT) else Fault.INTERRUPTED
    return replace(seen, ending=Ending.INFRASTRUCTURE, fault=fault, detail="interrupted, so it runs again")


def _cost_by_file_times(files: TrialFolder, target: Target) -> Cost:
    if not (files.log.exists() and files.command.exists()):
        return Cost()
    seconds = files.log.stat().st_mtime - files.command.stat().st_mtime
    return Cost(seconds=max(seconds, 0), devices=target.request.devices)


def not_counted(outcome: Outcome, detail: str) -> Outcome:
    return replace(outcome, ending=Ending.INFRASTRUCTURE, metric=None, fault=Fault.SETUP, detail=detail)


def earlier_attempts(plan: Plan, trials: History) -> Attempts:
    """The attempts since the run's last result, newest first, that ended for no fault of the recipe or the set-up."""
    run = (plan.recipe, plan.seed, plan.from_checkpoint)
    same = (
        (trial.number, trial.outcome)
        for trial in reversed(trials)
        if trial.outcome and (trial.plan.recipe, trial.plan.seed, trial.plan.from_checkpoint) == run
    )
    return list(takewhile(lambda pair: _was_interrupted(pair[1]), same))


def _was_interrupted(outcome: Outcome) -> bool:
    is_unevaluated = outcome.fault is Fault.EVALUATION
    return is_unevaluated or (
        outcome.ending is Ending.INFRASTRUCTURE and outcome.fault not in (Fault.SETUP, Fault.SHARED_FILE)
    )


def taking_over(spec: TrialSpec, attempts: Attempts, folder: RunFolder) -> TrialSpec:
    """The spec, with what the worker needs to go on from these attempts if their files are on its node."""
    unevaluated = next(((folder.trial(n).path, o) for n, o in attempts if o.fault is Fault.EVALUATION), None)
    unreadable = [o.checkpoint for _, o in takewhile(lambda pair: pair[1].fault is Fault.CHECKPOINT, attempts)]
    resume = None
    if spec.resume and attempts and len(unreadable) < _MOST_UNREADABLE:
        costs = [outcome.cost for _, outcome in attempts]
        resume = replace(
            spec.resume,
            attempts=tuple((folder.trial(number).path, outcome.curve) for number, outcome in attempts),
            unreadable=tuple(filter(None, unreadable)),
            cost=Cost(sum(cost.steps for cost in costs), sum(cost.seconds for cost in costs)),
        )
    return replace(spec, unevaluated=unevaluated, resume=resume, keeps_checkpoints=spec.resume is not None)


def taken_over(number: int, outcome: Outcome, attempts: Attempts) -> Attempts:
    """The attempts whose cost this trial now includes, as they are to be stored."""
    if not outcome.inherited:
        return []
    if outcome.checkpoint:
        return [(n, replace(o, cost=Cost(), detail=f"trial {number} went on from its checkpoint")) for n, o in attempts]
    detail = f"it was not evaluated, and trial {number} took it over"
    unevaluated = [(n, o) for n, o in attempts if o.fault is Fault.EVALUATION][:1]
    return [
        (n, Outcome(Ending.INFRASTRUCTURE, curve=o.curve, fault=Fault.SETUP, detail=detail)) for n, o in unevaluated
    ]
