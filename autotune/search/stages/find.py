"""Until something gets through: the probe's cures, the symptom's remedy, the control, then longer shots."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import islice

from autotune.core.decisions import Explore
from autotune.core.findings import NON_FINITE
from autotune.core.recipe import AMP_LEVEL, DYNAMIC, FULL_PRECISION, LOSS_SCALE, SWITCHES, Recipe
from autotune.core.trial import Plan, Purpose
from autotune.search.observations import Grade
from autotune.search.plans import Idea, horizon, new_trials, trial
from autotune.search.stages import coordinate_search
from autotune.search.stages.baseline import control, longer_baseline
from autotune.search.stages.last_resorts import (
    exhaustive,
    explore,
    last_repeats,
    near,
    patience,
    repeat_closest,
    scale_is_settled,
)
from autotune.search.stages.probed import probe_cures
from autotune.search.stages.remedies import free_remedies, overflowed, scale_remedies
from autotune.search.stages.shrink import shrink
from autotune.search.state import State

_CHEAP = 1 / 3  # of a full run
_UNLIKELY_SCALES = 2  # tried at the safest precision although nothing overflowed
_MARGINAL_SCHEDULES = 3  # if this many pass narrowly, the best is probably among them


def _plans(state: State, remedies: Iterable[Idea], *, short: bool) -> Iterator[Plan]:
    return new_trials(state, Purpose.REMEDY, remedies, short=short)


def _symptoms_remedy(state: State) -> Iterator[Idea]:
    """Another loss scale, where it is likely and cheap enough to be worth a run before the control."""
    start = state.start
    failures = [run for run in state.runs.of(start) if run.failed]
    until = horizon(state, start) if failures else None
    early = _CHEAP * (state.runs.length or math.inf)
    # A NaN counts however late it came, since the scale is so often its cause.
    broke = any(run.grade is Grade.BROKE and (run.step <= early or NON_FINITE in run.kinds) for run in failures)
    is_cheap = broke or (until is not None and until <= early)
    if is_cheap and (start.get(LOSS_SCALE) != DYNAMIC or any(map(overflowed, failures))):
        for recipe, why in islice(scale_remedies(state, start), 1):
            yield recipe, f"your config {failures[0].describe(state.problem.reference)}, and {why}"


def _switches(state: State) -> Iterator[Idea]:
    for switches in state.space.values(SWITCHES)[:1]:
        yield state.start | {SWITCHES: switches}, "every fused kernel and other optimisation turned off at once"


def _rounds(state: State, safest: Recipe | None) -> Iterator[Iterator[Plan | Explore]]:
    """Rounds of ideas, each less likely than the one before."""
    yield _plans(state, _switches(state), short=True)
    if safest is None:
        yield _plans(state, free_remedies(state, state.start), short=True)
    centre = coordinate_search.best_like(state, safest or state.start)
    scales = [] if scale_is_settled(state, centre) else list(scale_remedies(state, centre))
    overflows = any(map(overflowed, state.runs.of(centre)))
    yield _plans(state, scales[:overflows], short=True)
    yield _plans(state, coordinate_search.moves(state, centre), short=False)
    yield _plans(state, coordinate_search.all_at_once(state, centre), short=False)
    new = [scale for scale in scales if scale[0].get(LOSS_SCALE) != state.start.get(LOSS_SCALE)]
    unlikely = [] if centre.get(AMP_LEVEL) in FULL_PRECISION else new[:_UNLIKELY_SCALES]
    yield _plans(state, scales if overflows else unlikely, short=True)
    if all(run.grade is Grade.BROKE for run in state.runs.of(centre)):  # the safest precision is then no guide
        yield _plans(state, free_remedies(state, state.start), short=True)
    yield repeat_closest(state, centre)
    yield exhaustive(state, centre)
    if patience(state, centre) > 0:
        yield explore(state, centre, near(state, centre), "the sampler's choice near the best recipe so far")
    yield (t.plan for t in state.runs.running if t.plan.purpose is Purpose.EXPLORE)
    yield last_repeats(state)


def _beyond_precision(state: State, safest: Recipe | None) -> Iterator[Plan | Explore]:
    """Spare workers stay within one round, as the next is too long a shot. Then they look ahead to shrinking."""
    begun = [t.plan for t in state.runs.running if t.plan.purpose is Purpose.REMEDY and not t.plan.until]
    yield from begun
    yield from next(filter(None, map(list, _rounds(state, safest))), [])
    for plan in begun[:1]:
        yield from (guess for guess in shrink(state, plan.recipe) if guess.until)


def find(state: State) -> Iterator[Plan | Explore]:
    problem = state.problem
    cures = list(probe_cures(state))
    yield from cures
    if any(state.runs.is_running(plan.recipe) for plan in cures):
        return  # These cures are right too often for anything else to be worth a guess.
    if problem.sampler != "guided":
        choices = list(explore(state, state.start, state.space.dimensions, f"the {problem.sampler} sampler's choice"))
        yield from choices or last_repeats(state)
        return
    safest = control(state)
    if longer := list(longer_baseline(state)):
        yield longer[0]
        return
    # On a tight budget a sure pass is worth more than a chance of a small one.
    if safest is None or state.budget.affords(then=problem.full_confirming_runs + 2) or state.runs.running:
        yield from _plans(state, _symptoms_remedy(state), short=True)
    if state.space.dtype == "bf16":  # Rounding is seldom the fault in bf16, and a fused kernel often is.
        yield from _plans(state, _switches(state), short=True)
    if state.space.wants_probe and state.runs.is_running(state.start):
        return  # its probe is still to come
    if safest is not None and state.assessment.is_open(safest):
        why = "the safest precision, as a control: if this misses too, the fault lies elsewhere"
        yield trial(state, safest, Purpose.CONTROL, why)
        if not state.runs.of(state.start):
            return
        # Spare workers go on as if the control had passed or had failed, whichever the symptom makes likelier.
        if any(run.grade is Grade.BROKE for run in state.runs.of(state.start)):
            yield from (plan for plan in shrink(state, safest) if plan.until)
        yield from islice(_plans(state, coordinate_search.moves(state, safest), short=False), 1)
        return
    yield from _beyond_precision(state, safest)


def make_room(state: State) -> Iterator[Plan]:
    """A schedule of ours that only just passes would take many seeds to confirm. One nearby may pass with room."""
    if not state.ranking.candidates or not all(map(state.ranking.is_marginal, state.ranking.candidates)):
        return
    if len({state.space.hyperparameters(recipe) for recipe in state.ranking.candidates}) >= _MARGINAL_SCHEDULES:
        return
    best = min(state.ranking.candidates, key=state.ranking.shortfall)
    # The neighbours run at the control's precision, so that only the schedule can fail them.
    safest = control(state)
    centre = best if safest is None else safest | state.space.hyperparameters(best).changes_from(state.start)
    ideas = coordinate_search.schedule_moves(state, centre)
    yield from _plans(state, ((recipe, f"it passed narrowly, so {why}") for recipe, why in ideas), short=False)
