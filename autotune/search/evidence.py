"""Everything that the history says, arranged by recipe. Each stage is one function over this."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from statistics import fmean

from autotune.search.cost import Purse, full_length
from autotune.search.curves import Yardstick, overflow_share
from autotune.search.knobs import Knobs
from autotune.search.readings import NEAR, SETTLING, Reading, Result, read
from autotune.search.rule import FEWEST_RUNS, LIMIT, Ruling, has_stalled, room, rule
from autotune.search.settings import setting_misses
from autotune.values.curve import Curve
from autotune.values.problem import Problem
from autotune.values.recipe import AMP_LEVEL, Recipe
from autotune.values.trial import Fault, History, Purpose

_ROOM = 0.6  # tolerances that a new setting may miss by on its first run
_CLEARLY = 0.3  # tolerances between two settings
_MOST_STEPS = 0.5


class Standing(Enum):
    UNKNOWN = auto()
    FAILED = auto()
    SURVIVED = auto()  # short runs only: enough to choose it, never to pass it
    PASSED = auto()


class Evidence:
    def __init__(self, problem: Problem, history: History) -> None:
        self.problem, self.history, self.start, self.reference = problem, history, problem.start, problem.reference
        self.knobs = Knobs(problem, history)
        self.purse = Purse(problem, history)
        self.length = full_length(problem, history)
        self.running = [t for t in history if t.outcome is None]
        self.same_seed = problem.reference.take == "curve"  # another seed would give another curve
        self.can_confirm = self.same_seed or problem.has_seed_knob
        self.first_seed = problem.seed if problem.has_seed_knob and not self.same_seed else None
        called_off = (t.plan for t in history if t.outcome and t.outcome.fault is Fault.USER)
        self._barred = {plan.recipe for plan in called_off if plan.purpose is not Purpose.CONFIRM}
        self._yardsticks: dict[Recipe, Yardstick] = {}
        self._standings: dict[Recipe, Standing] = {}

        readings = [reading for trial in history if (reading := read(trial, problem.reference))]
        self._by_setting: dict[Recipe, list[Reading]] = defaultdict(list)
        for reading in readings:
            self._by_setting[self.knobs.setting(reading.recipe)].append(reading)
        self.readings = [self._measured(reading) for reading in readings]
        self._by_setting.clear()
        self.by_recipe: dict[Recipe, list[Reading]] = {}
        for reading in self.readings:
            self._by_setting[self.knobs.setting(reading.recipe)].append(reading)
            self.by_recipe.setdefault(reading.recipe, []).append(reading)

    def _measured(self, reading: Reading) -> Reading:
        if reading.result is not Result.SURVIVED or reading.plan.from_checkpoint:
            return reading
        curve, step = reading.outcome.curve, reading.step
        is_skipping = reading.delay and step >= 2 * SETTLING and (overflow_share(curve, last=0.25) or 0) > _MOST_STEPS
        if is_skipping or self.yardstick(reading.recipe).is_ahead_of(curve, step, reading.delay):
            return replace(reading, result=Result.BEHIND)
        return reading

    def of(self, recipe: Recipe) -> list[Reading]:
        return self.by_recipe.get(recipe, [])

    def alike(self, recipe: Recipe) -> list[Reading]:
        """The runs that differ from the recipe in their arithmetic alone."""
        return self._by_setting.get(self.knobs.setting(recipe), [])

    def yardstick(self, recipe: Recipe) -> Yardstick:
        setting = self.knobs.setting(recipe)
        if setting not in self._yardsticks:
            passed = (r.outcome.curve for r in self.alike(recipe) if r.result is Result.PASSED and r.number >= 0)
            self._yardsticks[setting] = Yardstick(next(passed, Curve()))
        return self._yardsticks[setting]

    def confirming(self, recipe: Recipe) -> list[Reading]:
        return [reading for reading in self.of(recipe) if reading.confirms]

    def overflows_mostly(self, recipe: Recipe) -> bool:
        return any((overflow_share(r.outcome.curve) or 0) > _MOST_STEPS for r in self.of(recipe) if not r.failed)

    def seeds_needed(self, recipe: Recipe) -> tuple[int, int]:
        """The fewest confirming runs, and the most."""
        asked = self.problem.confirm_runs
        if asked < FEWEST_RUNS:
            return asked, asked
        # Three seeds pass a recipe that blows up on one in five half of the time, so a warning sign calls for more.
        shaky = self.overflows_mostly(recipe) or self._strikes_at_random(recipe)
        has_missed = any(run.result is Result.MISSED for run in self.confirming(recipe))
        return max(asked, FEWEST_RUNS + 2 * shaky + has_missed), asked + FEWEST_RUNS

    def _strikes_at_random(self, recipe: Recipe) -> bool:
        """Whether the recipe has broken before, or one that is no less safe has both passed and broken."""
        if any(run.result is Result.BROKE for run in self.of(recipe)):
            return True
        alike, safety = self.alike(recipe), self.knobs.size(recipe)[:2]
        passed = {run.recipe for run in alike if run.result is Result.PASSED}
        erratic = {run.recipe for run in alike if run.recipe in passed and run.failed and run.miss > NEAR}
        return any(self.knobs.size(other)[:2] >= safety for other in erratic)

    def ruling(self, recipe: Recipe) -> Ruling:
        misses = [reading.miss for reading in self.confirming(recipe)]
        if not misses:
            return Ruling.OPEN
        fewest, most = self.seeds_needed(recipe)
        if not self.running and not self.purse.affords(then=1):  # the extra seeds give way to the budget
            fewest = self.problem.confirm_runs
        return rule(self.reference, misses, fewest, most)

    @cached_property
    def checkpoint_misleads(self) -> bool:
        """Whether a recipe has got through from the checkpoint that should not have."""
        through = {r.recipe for r in self.readings if r.plan.from_checkpoint and not r.failed}
        return self.start in through or any(r.failed for recipe in through for r in self.of(recipe))

    def standing(self, recipe: Recipe) -> Standing:
        if recipe not in self._standings:
            self._standings[recipe] = self._standing(recipe)
        return self._standings[recipe]

    def _standing(self, recipe: Recipe) -> Standing:
        ruling, runs = self.ruling(recipe), self.of(recipe)
        if self.confirming(recipe):
            return Standing.FAILED if ruling is Ruling.REFUTED else Standing.PASSED
        runs = [r for r in runs if r.result is not Result.SURVIVED or self._steers(r)]
        if not runs:
            return Standing.UNKNOWN
        misses = [r.miss for r in runs if r.is_whole]
        # Outcomes are noisy, so a recipe that was run again goes by the majority, and by the last run on a tie.
        votes = [r.result in (Result.PASSED, Result.SURVIVED, Result.MISSED) for r in runs]
        # A control that is run again and fails does so on a seed that another recipe has failed, which is two votes.
        is_unstable = any(r.plan.purpose is Purpose.CONTROL and r.failed and r.miss > NEAR for r in runs[1:])
        if is_unstable or (misses and fmean(misses) > LIMIT) or 2 * sum(votes) + votes[-1] <= len(votes):
            return Standing.FAILED
        return Standing.PASSED if misses else Standing.SURVIVED

    def _steers(self, short: Reading) -> bool:
        if short.plan.from_checkpoint:
            return not self.checkpoint_misleads
        return short.plan.purpose is not Purpose.TRIED and short.recipe != self.start

    def is_open(self, recipe: Recipe) -> bool:
        """Not yet judged, and fit to be proposed. A recipe that is running is still open."""
        return self.standing(recipe) is Standing.UNKNOWN and self.may_run(recipe)

    def may_run(self, recipe: Recipe) -> bool:
        refused = any(reading.result is Result.INVALID for reading in self.of(recipe))
        return not refused and recipe not in self._barred and self.knobs.allows(recipe)

    def is_running(self, recipe: Recipe) -> bool:
        return any(trial.plan.recipe == recipe for trial in self.running)

    @cached_property
    def _setting_misses(self) -> dict[Recipe, float]:
        return setting_misses(self._by_setting)

    def setting_miss(self, recipe: Recipe) -> float:
        return self._setting_misses.get(self.knobs.setting(recipe), 0.0)

    @cached_property
    def _stalled(self) -> set[Recipe]:
        """Settings of ours in which confirmation is going nowhere."""
        most = self.problem.confirm_runs + FEWEST_RUNS
        misses = {recipe: [run.miss for run in self.confirming(recipe)] for recipe in self.by_recipe}
        stalled = (recipe for recipe in misses if has_stalled(self.reference, misses[recipe], most))
        return set(map(self.knobs.setting, stalled)) - {self.start}

    @cached_property
    def _narrow(self) -> set[Recipe]:
        moved = {setting: miss for setting, miss in self._setting_misses.items() if setting != self.start}
        limit = room(self.reference, self.problem.confirm_runs + FEWEST_RUNS) if moved else 0.0
        # Once confirmation has begun, looking elsewhere costs more.
        begun = {self.knobs.setting(run.recipe) for run in self.readings if run.confirms}
        limits = {setting: limit + _CLEARLY / 2 if setting in begun else min(limit, _ROOM) for setting in moved}
        return {setting for setting, miss in moved.items() if miss > limits[setting]} | self._stalled

    def is_narrow(self, recipe: Recipe) -> bool:
        """Whether we moved the setting, and not far enough to leave room: it would be slow to confirm, if ever."""
        return self.knobs.setting(recipe) in self._narrow

    def _is_overtaken(self, recipe: Recipe) -> bool:
        """Whether the safest precision has failed in this setting since the recipe last ran to the end."""
        safest = self.knobs.levels[-1]
        last = max((run.number for run in self.of(recipe) if run.is_whole), default=-math.inf)
        later = (run.recipe for run in self.alike(recipe) if run.number > last and run.failed)
        is_safer = safest != recipe.get(AMP_LEVEL) and self.ruling(recipe) is not Ruling.CONFIRMED
        return is_safer and any(r.get(AMP_LEVEL) == safest and self.standing(r) is Standing.FAILED for r in later)

    @cached_property
    def contenders(self) -> list[Recipe]:
        """The recipes that have not failed, the smallest first."""
        good = (r for r in self.by_recipe if self.standing(r) in (Standing.PASSED, Standing.SURVIVED))
        usable = [r for r in good if self.knobs.offers(r) and self.knobs.allows(r) and not self._is_overtaken(r)]

        least = min(map(self.setting_miss, usable), default=0.0)
        has_roomy = not all(map(self.is_narrow, usable))

        def preference(recipe: Recipe) -> tuple[object, ...]:
            is_open = self.ruling(recipe) is not Ruling.CONFIRMED
            has_better = has_roomy or self.setting_miss(recipe) > least
            is_stalled = is_open and has_better and self.knobs.setting(recipe) in self._stalled
            is_outclassed = is_open and self.is_narrow(recipe) and self.setting_miss(recipe) > least + _CLEARLY
            return is_stalled, is_outclassed, self.knobs.size(recipe), is_open

        return sorted(usable, key=preference)

    @cached_property
    def leader(self) -> Recipe | None:
        return next((recipe for recipe in self.contenders if self.standing(recipe) is Standing.PASSED), None)
