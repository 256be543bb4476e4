"""Shrink to the fewest fp32 ops at one amp level, by group testing."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from autotune.core.recipe import FP32_OPS, Recipe
from autotune.core.trial import Plan, Purpose
from autotune.search.confirmation import Confirmation
from autotune.search.observations import NEAR, Grade, Observation
from autotune.search.plans import chance_of_later, onsets, trial
from autotune.search.space import SCALING, SPEED, SearchSpace
from autotune.search.state import State, Status

if TYPE_CHECKING:
    from autotune.search.group_testing import Belief, Flags

_WRONG = 0.05  # the chance that a test's outcome misleads
_REPEATS = 3  # of one test
_HOPELESS = 0.03  # the prior that no list is enough at this level
# Confirmation finds out a list that is too short, but nothing later finds out one that is too long.
_NEEDED, _EXACT = 0.8, 0.5
_WHOLE_NEEDED = 0.95  # a whole module, where one of its parts might do, costs more speed than one op too many
# Sums of squares, exponentials and logarithms overflow or cancel in half precision more often than the rest.
_FRAGILE = re.compile("norm|softmax|exp|log|pow|sqrt|loss|entropy", re.IGNORECASE)


def _prior(space: SearchSpace) -> list[float]:
    """The probe's real faults get most of the weight, but never so much that a wrong probe cannot be overruled."""
    weights = {name: 2.0 if _FRAGILE.search(name) else 1.0 for name in space.candidates}
    total = sum(weights.values())
    scores = {s.name: s.score for probe in space.probes for s in probe.ranking if s.score > 0 and s.name in weights}
    for rank, (name, score) in enumerate(scores.items(), 1):
        weights[name] += total * (3 if score >= 1 else 0.3) / rank**1.5
    return list(weights.values())


def _odds(state: State, run: Observation, base: Recipe, failures_at: list[int | None]) -> float:
    """How much likelier this run's outcome is if its list lacks a culprit."""
    clear = (1 - _WRONG) / _WRONG
    if run.failed and state.space.restored(run.recipe, *SPEED) == state.space.restored(base, *SPEED):
        return math.pow(clear, min(run.shortfall, NEAR) - 1)  # A near miss may be the seed's doing.
    if state.confirmation(run.recipe) is Confirmation.REFUTED:  # It fails on some seeds, so its passes mean nothing.
        return 1.0
    if run.grade is Grade.SURVIVED and run.plan.from_checkpoint:
        return 1.0 if state.runs.checkpoint_misleads else 1 / clear
    if run.grade is Grade.SURVIVED:  # It may have ended before the fault would have shown.
        return min(1.0, (_WRONG + chance_of_later(failures_at, run.step)) / (1 - _WRONG))
    return 1 / clear if run.grade is Grade.PASSED else 1.0


class OpSearch:
    """`base` has no pins of ours, and the values of all other knobs under which lists are tested."""

    def __init__(self, state: State, base: Recipe) -> None:
        self._state, self._base, self._space = state, base, state.space
        self._runs = [run for run in state.runs.same_hyperparameters(base) if self._is_test(run.recipe)]
        searching = (trial.plan for trial in state.runs.running if trial.plan.purpose is not Purpose.CONFIRM)
        self._running = [plan for plan in searching if self._is_test(plan.recipe)]

    def _is_test(self, recipe: Recipe) -> bool:
        rest, own = (self._space.restored(each, FP32_OPS, *SCALING) for each in (recipe, self._base))
        return rest == own and bool(self._space.covered(recipe))

    def _flags(self, recipe: Recipe) -> Flags:
        import numpy as np

        covered = self._space.covered(recipe)
        return np.array([name in covered for name in self._space.candidates])

    def _recipe(self, pinned: Flags) -> Recipe:
        return self._space.pinning(self._base, {n for n, on in zip(self._space.candidates, pinned, strict=True) if on})

    def _belief(self) -> Belief:
        import numpy as np

        from autotune.search.group_testing import Belief, Test

        names, failures_at = self._space.candidates, onsets(self._state, self._base)
        places, ancestry = {name: i for i, name in enumerate(names)}, np.eye(len(names), dtype=bool)
        for i, name in enumerate(names):
            ancestry[i, [places[parent] for parent in SearchSpace.parents(name) if parent in places]] = True
        weighed = ((run, _odds(self._state, run, self._base, failures_at)) for run in self._runs)
        tests = [Test(self._flags(run.recipe), odds) for run, odds in weighed if odds != 1][-150:]
        return Belief(np.array(_prior(self._space)), ancestry, tests, _HOPELESS)

    def _plan(self, recipe: Recipe, why: str, *, may_be_the_answer: bool) -> Plan:
        """A list that may be the answer first gets the user's own loss scaling: a pass then settles both."""
        own = self._space.restored(recipe, *SCALING)
        if may_be_the_answer and not self._state.runs.of(recipe) and self._state.is_open(own):
            recipe = own
        return trial(self._state, recipe, Purpose.SHRINK, why, short=True)

    def plans(self) -> Iterator[Plan]:
        """The next tests. There are none once the list is settled, or if no list is enough."""
        state, count = self._state, len(self._space.candidates)
        done = [run for run in self._runs if run.plan.purpose is not Purpose.CONFIRM]
        refused = sum(run.grade is Grade.INVALID for run in done)
        extremes = (state.space.pinning(self._base, state.space.candidates[:size]) for size in (count, 1))
        if refused > len(done) - refused + 3 or not any(map(state.space.allows, extremes)):
            return
        belief = self._belief()
        if belief.hopeless > _NEEDED:
            return
        likeliest = self._recipe(belief.likeliest)
        is_spent = len(done) >= 2 * (belief.likeliest.sum() + 2) * math.log2(2 * count)
        has_parts = (belief.with_children(belief.likeliest) != belief.likeliest).any()
        if is_spent or (belief.needed > (_WHOLE_NEEDED if has_parts else _NEEDED) and belief.exact > _EXACT):
            yield from self._last_test(likeliest)
            return
        yield from self._running
        running = [self._flags(plan.recipe) for plan in self._running]
        most = 1 if running else _REPEATS  # A repeat uses up a fresh seed, so it is never run as a guess.
        for pinned in belief.tests(running):
            recipe, is_running = self._recipe(pinned), any((pinned == flags).all() for flags in running)
            if state.may_run(recipe) and not is_running and len(state.runs.of(recipe)) < most:
                why = f"{pinned.sum()} of {count} candidates in fp32, to narrow down which are needed"
                yield self._plan(recipe, why, may_be_the_answer=recipe == likeliest and belief.exact > _EXACT / 2)
                return
        yield from self._last_test(likeliest)

    def _last_test(self, likeliest: Recipe) -> Iterator[Plan]:
        state = self._state
        has_passed = self._space.restored(likeliest, *SCALING) in state.candidates
        if has_passed or not state.may_run(likeliest):
            return
        is_outvoted = state.status(likeliest) is Status.FAILED and not state.runs.confirming(likeliest)
        if state.is_open(likeliest) or (is_outvoted and len(state.runs.of(likeliest)) < _REPEATS):
            yield self._plan(likeliest, "the ops that the tests so far point to, and no others", may_be_the_answer=True)
