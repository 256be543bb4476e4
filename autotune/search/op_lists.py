"""Shrink to the fewest fp32 ops at one amp level, by group testing."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from autotune.search.descent import is_better
from autotune.search.evidence import Evidence, Standing
from autotune.search.knobs import FULL_PRECISION, SCALING, SPEED, Knobs
from autotune.search.lengths import chance_of_later, onsets, trial
from autotune.search.readings import NEAR, Reading, Result
from autotune.search.rule import Ruling
from autotune.values.recipe import AMP_LEVEL, Recipe
from autotune.values.trial import Plan, Purpose

if TYPE_CHECKING:
    from autotune.search.culprits import Belief, Flags

_WRONG = 0.05  # the chance that a test's outcome misleads
_WRONG_ELSEWHERE = 0.15  # likewise, of a test under another schedule
_REPEATS = 3  # of one test
_HOPELESS = 0.03  # the prior that no list is enough at this level
# Confirmation finds out a list that is too short, but nothing later finds out one that is too long.
_NEEDED, _EXACT = 0.8, 0.5
_WHOLE_NEEDED = 0.9  # a whole module, where one of its parts might do, costs more speed than one op too many
# Sums of squares, exponentials and logarithms overflow or cancel in half precision more often than the rest.
_FRAGILE = re.compile("norm|softmax|exp|log|pow|sqrt|loss|entropy", re.IGNORECASE)


def _prior(knobs: Knobs) -> list[float]:
    """The probe's real faults get most of the weight, but never so much that a wrong probe cannot be overruled."""
    weights = {name: 2.0 if _FRAGILE.search(name) else 1.0 for name in knobs.candidates}
    total = sum(weights.values())
    suspects = [s for s in (knobs.probe.ranking if knobs.probe else ()) if s.score > 0 and s.name in weights]
    for rank, suspect in enumerate(suspects, 1):
        weights[suspect.name] += total * (3 if suspect.score >= 1 else 0.3) / rank**1.5
    return list(weights.values())


def _luck(evidence: Evidence, base: Recipe) -> float:
    """How often a recipe that confirmation has shown to break got through a full run: some faults strike at random."""
    broken = {run.recipe for run in evidence.alike(base) if run.confirms and run.result is Result.BROKE}
    runs = [run for run in evidence.alike(base) if run.recipe in broken and run.result is not Result.SURVIVED]
    return sum(run.is_whole for run in runs) / (len(runs) + 1)


def _odds(evidence: Evidence, run: Reading, base: Recipe, failures_at: list[int | None], luck: float) -> float:
    """How much likelier this run's outcome is if its list lacks a culprit."""
    knobs = evidence.knobs
    is_here = knobs.setting(run.recipe) == knobs.setting(base)
    if not is_here and not any(other.miss < NEAR for other in evidence.alike(run.recipe)):
        return 1.0
    wrong = _WRONG if is_here else _WRONG_ELSEWHERE
    if run.result is Result.MISSED and run.miss < NEAR:
        # Where a safer recipe does no better on the same seed, the list is not what it lacks.
        paired = (other for other in evidence.alike(run.recipe) if other.plan.seed == run.plan.seed and other.is_whole)
        safer = [other.miss for other in paired if other.recipe.get(AMP_LEVEL) in FULL_PRECISION]
        if safer and not is_better(min(safer), run.miss):
            return wrong / (1 - wrong)
    if run.failed:
        scaling = knobs.restored(run.recipe, *SPEED).changes_from(knobs.setting(run.recipe))
        is_comparable = scaling == knobs.restored(base, *SPEED).changes_from(knobs.setting(base))
        is_borderline = run.miss < NEAR and (
            evidence.is_narrow(run.recipe) or evidence.standing(run.recipe) is Standing.PASSED
        )
        return (1 - wrong) / wrong if is_comparable and not is_borderline else 1.0
    if run.result is Result.SURVIVED:  # it may have ended before the fault would have shown
        if run.plan.from_checkpoint and evidence.checkpoint_misleads:
            return 1.0
        later = 0.0 if run.plan.from_checkpoint else chance_of_later(failures_at, run.step)
        return min(1.0, max(wrong + later, luck) / (1 - wrong))
    return max(wrong, luck) / (1 - wrong) if run.result is Result.PASSED else 1.0


class OpSearch:
    """`base` has the amp level, the setting and the loss scaling under which lists are tested, and no pins of ours."""

    def __init__(self, evidence: Evidence, base: Recipe) -> None:
        self._evidence, self._base, self._knobs = evidence, base, evidence.knobs
        at_level = (r for r in evidence.readings if r.recipe.get(AMP_LEVEL) == base.get(AMP_LEVEL))
        self._runs = [run for run in at_level if self._knobs.covered(run.recipe)]
        self._running = [t.plan for t in evidence.running if self._is_test(t.plan)]

    def _is_test(self, plan: Plan) -> bool:
        knobs, recipe = self._knobs, plan.recipe
        is_here = knobs.restored(knobs.pinning(recipe, ()), *SCALING) == knobs.restored(self._base, *SCALING)
        return is_here and bool(knobs.covered(recipe)) and plan.purpose is not Purpose.CONFIRM

    def _flags(self, recipe: Recipe) -> Flags:
        import numpy as np

        covered = self._knobs.covered(recipe)
        return np.array([name in covered for name in self._knobs.candidates])

    def _recipe(self, pinned: Flags) -> Recipe:
        return self._knobs.pinning(self._base, {n for n, on in zip(self._knobs.candidates, pinned, strict=True) if on})

    def _belief(self) -> Belief:
        import numpy as np

        from autotune.search.culprits import Belief, Test

        names, failures_at = self._knobs.candidates, onsets(self._evidence, self._base)
        places, ancestry = {name: i for i, name in enumerate(names)}, np.eye(len(names), dtype=bool)
        for i, name in enumerate(names):
            ancestry[i, [places[parent] for parent in Knobs.parents(name) if parent in places]] = True
        luck = _luck(self._evidence, self._base)
        weighed = ((run, _odds(self._evidence, run, self._base, failures_at, luck)) for run in self._runs)
        tests = [Test(self._flags(run.recipe), odds) for run, odds in weighed if odds != 1][-150:]
        return Belief(np.array(_prior(self._knobs)), ancestry, tests, _HOPELESS)

    def _plan(self, recipe: Recipe, why: str, *, may_be_the_answer: bool) -> Plan:
        """A list that may be the answer first gets the user's own loss scaling: a pass then settles both."""
        own = self._knobs.restored(recipe, *SCALING)
        if may_be_the_answer and not self._evidence.of(recipe) and self._evidence.is_open(own):
            recipe = own
        return trial(self._evidence, recipe, Purpose.SHRINK, why, short=True)

    def plans(self) -> Iterator[Plan]:
        """Nothing, once the list is settled or no list is enough."""
        evidence, count = self._evidence, len(self._knobs.candidates)
        done = [run for run in self._runs if self._is_test(run.plan)]
        refused = sum(run.result is Result.INVALID for run in done)
        if refused > len(done) - refused + 3 or not any(map(evidence.knobs.allows, self._extremes())):
            return
        belief = self._belief()
        if belief.hopeless > _NEEDED:
            return
        likeliest = self._recipe(belief.likeliest)
        is_spent = len(done) >= 2 * (belief.likeliest.sum() + 2) * math.log2(2 * count)
        has_parts = (belief.with_children(belief.likeliest) != belief.likeliest).any()
        if is_spent or (belief.needed > (_WHOLE_NEEDED if has_parts else _NEEDED) and belief.exact > _EXACT):
            yield from self._last_test(belief, likeliest)
            return
        yield from self._running
        running = [self._flags(plan.recipe) for plan in self._running]
        for pinned in belief.tests(running):
            recipe, is_running = self._recipe(pinned), any((pinned == flags).all() for flags in running)
            if evidence.may_run(recipe) and not is_running and len(evidence.of(recipe)) < _REPEATS:
                why = f"{pinned.sum()} of {count} candidates in fp32, to narrow down which are needed"
                yield self._plan(recipe, why, may_be_the_answer=recipe == likeliest and belief.exact > _EXACT / 2)
                return
        yield from self._last_test(belief, likeliest)

    def _extremes(self) -> list[Recipe]:
        names = self._knobs.candidates
        return [self._knobs.pinning(self._base, part) for part in (names, names[:1])]

    def _last_test(self, belief: Belief, likeliest: Recipe) -> Iterator[Plan]:
        evidence = self._evidence
        if evidence.ruling(likeliest) is Ruling.REFUTED:  # a seed has failed it, so it needs the next suspect too
            pinned = belief.likeliest.copy()
            pinned[(belief.blame - belief.with_children(pinned)).argmax()] = True
            likeliest = self._recipe(pinned)
        if self._knobs.restored(likeliest, *SCALING) in evidence.contenders or not evidence.may_run(likeliest):
            return
        is_outvoted = evidence.standing(likeliest) is Standing.FAILED and not evidence.confirming(likeliest)
        if evidence.is_open(likeliest) or (is_outvoted and len(evidence.of(likeliest)) < _REPEATS):
            yield self._plan(likeliest, "the ops that the tests so far point to, and no others", may_be_the_answer=True)
