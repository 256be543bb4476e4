"""Everything that the history says, arranged by recipe. Each stage is one function over this."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from statistics import fmean

from autotune.search.cost import Purse, full_length
from autotune.search.curves import Yardstick, overflow_share
from autotune.search.knobs import Knobs
from autotune.search.readings import Reading, Result, read
from autotune.search.rule import FEWEST_RUNS, LIMIT, Ruling, rule
from autotune.values.problem import Problem
from autotune.values.recipe import Recipe
from autotune.values.trial import Fault, History, Purpose

ROOM_TO_SPARE = 0.6  # tolerances: a recipe that misses by more is slow to confirm, and often is not
NEAR = 2.0  # tolerances: a miss beyond this is not bad luck
MOST_STEPS = 0.5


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
        is_short = reading.result is Result.SURVIVED and not reading.plan.from_checkpoint
        if is_short and self.yardstick(reading.recipe).is_ahead_of(reading.outcome.curve, reading.step):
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
            passed = [r.outcome.curve for r in self.alike(recipe) if r.result is Result.PASSED and r.number >= 0]
            self._yardsticks[setting] = Yardstick(passed[:6])
        return self._yardsticks[setting]

    def confirming(self, recipe: Recipe) -> list[Reading]:
        return [reading for reading in self.of(recipe) if reading.confirms]

    def overflows_mostly(self, recipe: Recipe) -> bool:
        return any((overflow_share(r.outcome.curve) or 0) > MOST_STEPS for r in self.of(recipe) if not r.failed)

    def seeds_needed(self, recipe: Recipe) -> tuple[int, int]:
        """The fewest confirming runs, and the most."""
        asked = self.problem.confirm_runs
        if asked < FEWEST_RUNS:
            return asked, asked
        # Three seeds pass a recipe that blows up on one in five half of the time, so a warning sign calls for more.
        shaky = self.overflows_mostly(recipe) or any(r.result is Result.BROKE for r in self.of(recipe))
        return max(asked, FEWEST_RUNS + 2 * shaky), max(asked + FEWEST_RUNS, 2 * FEWEST_RUNS)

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
        if ruling is not Ruling.OPEN:
            return Standing.FAILED if ruling is Ruling.REFUTED else Standing.PASSED
        runs = [r for r in runs if r.result is not Result.SURVIVED or self._steers(r)]
        if not runs:
            return Standing.UNKNOWN
        misses = [r.miss for r in runs if r.is_whole]
        # Outcomes are noisy, so a recipe that was run again goes by the majority, and by the last run on a tie.
        votes = [r.result in (Result.PASSED, Result.SURVIVED, Result.MISSED) for r in runs]
        if (misses and fmean(misses) > LIMIT) or 2 * sum(votes) + votes[-1] <= len(votes):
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

    def setting_miss(self, recipe: Recipe) -> float | None:
        """The mean shortfall of the whole runs in this recipe's setting whose arithmetic was plainly sound."""
        misses = [r.miss for r in self.alike(recipe) if r.miss < NEAR]
        return fmean(misses) if misses else None

    def is_narrow(self, recipe: Recipe) -> bool:
        """Whether we moved the setting, and not far enough to leave room."""
        return self.knobs.setting(recipe) != self.start and (self.setting_miss(recipe) or 0) > ROOM_TO_SPARE

    @cached_property
    def contenders(self) -> list[Recipe]:
        """The recipes that have not failed, the smallest first."""
        good = (r for r in self.by_recipe if self.standing(r) in (Standing.PASSED, Standing.SURVIVED))
        usable = [recipe for recipe in good if self.knobs.offers(recipe) and self.knobs.allows(recipe)]

        def preference(recipe: Recipe) -> tuple[object, ...]:
            is_confirmed = self.ruling(recipe) is Ruling.CONFIRMED
            narrow = self.is_narrow(recipe) and not is_confirmed
            return narrow, self.knobs.size(recipe), not is_confirmed, self.setting_miss(recipe) if narrow else 0

        return sorted(usable, key=preference)

    @cached_property
    def leader(self) -> Recipe | None:
        return next((recipe for recipe in self.contenders if self.standing(recipe) is Standing.PASSED), None)
