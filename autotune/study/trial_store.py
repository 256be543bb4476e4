"""The driver's record of trials, kept in an Optuna study by ask and tell."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, check_distribution_compatibility
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from autotune.core.files import write_atomically
from autotune.core.layout import RunFolder
from autotune.core.problem import Problem
from autotune.core.serialize import to_json
from autotune.core.snapshot import Snapshot
from autotune.core.spec import Progress
from autotune.core.trial import Ending, Fault, History, Outcome, Plan, Trial
from autotune.study import notes
from autotune.study.manifest import Manifest
from autotune.study.pruner import DivergencePruner
from autotune.study.sampling import params_of
from autotune.study.snapshot import ATTR, attr_of, cancelled_by_user, study_id, trial_of
from autotune.study.storage import CREATED_AS, original_names

_GRID_POINTS = 50  # SQLite rereads every running trial's points on each ask


def create_study(storage: BaseStorage, name: str) -> None:
    if name not in original_names(storage):
        optuna.create_study(storage=storage, study_name=name, direction="minimize", load_if_exists=True)


def grid_step(step: int, steps: int | None) -> int:
    """The grid that all trials report on, so that stock pruners compare like with like."""
    stride = math.ceil(steps / _GRID_POINTS) if steps else 1 << max(step.bit_length() - 3, 0)
    return step - step % stride


class TrialStore:
    def __init__(self, storage: BaseStorage, folder: RunFolder, manifest: Manifest) -> None:
        self._storage, self._folder, self._problem = storage, folder, manifest.problem
        self._study_id = study_id(storage, folder, manifest)
        # Every param is enqueued, so this sampler is never asked; `sampling` chooses.
        self._study = optuna.load_study(
            study_name=storage.get_study_name_from_id(self._study_id),
            storage=storage,
            sampler=optuna.samplers.RandomSampler(),
            pruner=DivergencePruner(),
        )
        self._study.set_user_attr(CREATED_AS, manifest.study_name)
        stored = self._study.get_trials(deepcopy=False)
        read = (trial_of(frozen, folder, manifest) for frozen in stored)
        self._trials = {trial.number: trial for trial in read if trial}
        self._distributions = {name: d for frozen in stored for name, d in frozen.distributions.items()}
        self._reported: dict[int, int] = {}
        self._lengths: dict[int, int] = {}
        self._id = cache(partial(storage.get_trial_id_from_study_id_trial_number, self._study_id))
        for frozen in stored:
            trial = self._trials.get(frozen.number)
            if trial and trial.outcome and not frozen.state.is_finished():  # killed between the attr and the tell
                self._tell(trial.number, trial.outcome)

    @property
    def trials(self) -> History:
        return tuple(self._trials.values())

    def __getitem__(self, number: int) -> Trial:
        return self._trials[number]

    def adopt(self, problem: Problem) -> None:
        self._problem = problem
        self._trials = {number: problem.normalized(trial) for number, trial in self._trials.items()}

    def begin(self, plan: Plan) -> Trial:
        params, distributions = self._renamed(*params_of(plan.recipe, self._problem))
        enqueued = optuna.trial.create_trial(  # as `enqueue_trial` does, but with the facts in the same write
            state=TrialState.WAITING,
            user_attrs={"purpose": plan.purpose.value, "why": plan.why, "seed": plan.seed},
            system_attrs={"fixed_params": params, ATTR: attr_of(plan)},
        )
        for waiting in self._study.get_trials(deepcopy=False, states=[TrialState.WAITING]):  # enqueued by someone else
            self._storage.set_trial_state_values(self._id(waiting.number), TrialState.FAIL)
        self._study.add_trial(enqueued)
        number = self._study.ask(distributions).number
        self._trials[number] = Trial(number, plan)
        return self._trials[number]

    def _renamed(
        self, params: Mapping[str, Any], distributions: Mapping[str, BaseDistribution]
    ) -> tuple[dict[str, Any], dict[str, BaseDistribution]]:
        """Optuna refuses a param whose choices have changed, so such a param gets a new name."""
        names = {}
        for knob, distribution in distributions.items():
            name, version = knob, 1
            while not _compatible(self._distributions.setdefault(name, distribution), distribution):
                version += 1
                name = f"{knob} ({version})"
            names[knob] = name
        return {names[k]: params[k] for k in names}, {names[k]: distributions[k] for k in names}

    def report(self, progress: Progress) -> bool:
        """Returns whether any point was new."""
        if progress.steps and progress.steps != self._lengths.get(progress.number):
            self._lengths[progress.number] = progress.steps
            with suppress(UpdateFinishedTrialError):
                self._storage.set_trial_user_attr(self._id(progress.number), "steps", progress.steps)
        return self._report(progress.number, progress.loss, self._problem.steps or progress.steps)

    def _report(self, number: int, points: Iterable[tuple[int, float]], steps: int | None) -> bool:
        before = self._reported.get(number, -1)
        with suppress(UpdateFinishedTrialError):
            for step, loss in points:
                if (at := grid_step(step, steps)) > self._reported.get(number, -1):
                    self._storage.set_trial_intermediate_value(self._id(number), at, loss)
                    self._reported[number] = at
        return self._reported.get(number, -1) > before

    def is_below_median(self, number: int) -> bool:
        return optuna.pruners.MedianPruner().prune(self._study, self._frozen(number))

    def was_ended_outside(self, number: int) -> bool:
        return self._frozen(number).state.is_finished()

    def end(self, number: int, outcome: Outcome) -> Trial:
        files, plan = self._folder.trial(number), self._trials[number].plan
        files.path.mkdir(parents=True, exist_ok=True)
        write_atomically(files.curve, to_json(outcome.curve))
        self._report(number, outcome.curve.loss, self._problem.steps or outcome.curve.steps)
        readable = {"ending": outcome.ending.value, "reason": outcome.reason}
        try:
            if outcome.ending is Ending.DIVERGED and outcome.curve.loss:  # the last point shows the divergence
                self._storage.set_trial_intermediate_value(self._id(number), *outcome.curve.loss[-1])
            for key, value in readable.items():
                self._storage.set_trial_user_attr(self._id(number), key, value)
            self._storage.set_trial_system_attr(self._id(number), ATTR, attr_of(plan, outcome))
            self._tell(number, outcome)
        except UpdateFinishedTrialError:
            outcome = cancelled_by_user(outcome)
        self._trials[number] = Trial(number, plan, outcome)
        return self._trials[number]

    def correct(self, number: int, outcome: Outcome) -> None:
        """Replaces an outcome in memory, and its curve's file. The caller stores the rest in the manifest."""
        before, self._trials[number] = self._trials[number].outcome, replace(self._trials[number], outcome=outcome)
        if self._folder.trial(number).path.is_dir() and (before is None or before.curve is not outcome.curve):
            write_atomically(self._folder.trial(number).curve, to_json(outcome.curve))

    def _tell(self, number: int, outcome: Outcome) -> None:
        shortfall = self._problem.reference.shortfall(outcome.metric)
        if self._frozen(number).state is TrialState.WAITING:  # killed between the enqueue and the ask
            self._storage.set_trial_state_values(self._id(number), TrialState.FAIL)
        elif outcome.ending is Ending.FINISHED and math.isfinite(shortfall):
            self._study.tell(number, shortfall, skip_if_finished=True)
        else:
            failed = outcome.ending in (Ending.INVALID, Ending.INFRASTRUCTURE) or outcome.fault is Fault.USER
            self._study.tell(number, state=TrialState.FAIL if failed else TrialState.PRUNED, skip_if_finished=True)

    def annotate_trial(self, number: int, config: str | None) -> None:
        trial = optuna.Trial(self._study, self._id(number))
        notes.save(trial, notes.of_trial(self._trials[number], self._problem, self._folder, config))

    def annotate_study(self, snapshot: Snapshot) -> None:
        self._study.set_user_attr("verdict", snapshot.verdict.kind if snapshot.verdict else "none yet")
        notes.save(self._study, notes.of_study(snapshot))

    def _frozen(self, number: int) -> FrozenTrial:
        return self._storage.get_trial(self._id(number))


def _compatible(old: BaseDistribution, new: BaseDistribution) -> bool:
    try:
        check_distribution_compatibility(old, new)
    except ValueError:
        return False
    return True
