"""Until something gets through: the user's config, the probe's cures, a remedy, the control, then longer shots."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, product

from autotune.core.curve import are_identical
from autotune.core.decisions import Explore
from autotune.core.findings import NON_FINITE
from autotune.core.recipe import AMP_LEVEL, DYNAMIC, FULL_PRECISION, LOSS_SCALE, Recipe
from autotune.core.trial import Plan, Purpose
from autotune.search.confirmation import spread
from autotune.search.observations import NEAR, Grade
from autotune.search.plans import PAST_THE_LATEST, PROBED_STEPS, Idea, horizon, new_trials, trial
from autotune.search.stages import coordinate_search, last_resorts
from autotune.search.stages.remedies import (
    all_switches,
    free_remedies,
    overflowed,
    probe_cures,
    scale_is_settled,
    scale_remedies,
)
from autotune.search.stages.shrink import shrink
from autotune.search.state import State, Status

_HOPELESS_ERROR = 0.9  # A config that might be fine is ended only when its gradients or updates are nearly all lost.
_CHEAP = 1 / 3  # of a full run
_UNLIKELY_SCALES = 2  # tried at the safest precision although nothing overflowed
_MARGINAL_SCHEDULES = 3  # If this many pass narrowly, the best is probably among them.


def baseline(state: State) -> Iterator[Plan]:
    problem, start, runs = state.problem, state.start, state.runs.of(state.start)
    has_failed = state.status(start) is Status.FAILED
    is_close = len(runs) == 1 and runs[0].shortfall < min(NEAR, 1 + spread(problem.reference))
    plan = trial(state, start, Purpose.BASELINE, "your config as it is, to see how it fails")
    if state.is_open(start):
        yield replace(plan, seed=None, most_error=_HOPELESS_ERROR if plan.probe and not runs else None)
    elif (problem.awaits_start or (has_failed and plan.probe)) and all(run.number < 0 for run in runs):
        why = "a few steps of your config, for the probe to look at"
        yield Plan(start, None, Purpose.BASELINE, why, PROBED_STEPS, probe=True, most_error=0.0 if has_failed else None)
    elif has_failed and is_close and problem.can_confirm:
        yield replace(plan, why="your config again: it missed by less than seeds differ")


def _longer_baseline(state: State) -> Iterator[Plan]:
    """When the first steps of the user's config led to no cure, more of it is run before anything dearer."""
    runs = state.runs.of(state.start)
    ours = [run for run in runs if run.number >= 0]
    if runs and all(run.was_stopped_by_probe for run in runs):
        yield Plan(state.start, None, Purpose.BASELINE, "your config to its end, as the probe's cures did not help")
    elif len(ours) == 1 and ours[0].grade is Grade.SURVIVED and state.problem.attached and not state.space.faults:
        for run in (run for run in runs if run.grade is Grade.BROKE and run.step > ours[0].step):
            why = f"your config up to its failure at step {run.step}, as the probe saw nothing in its first steps"
            yield Plan(state.start, None, Purpose.BASELINE, why, round(PAST_THE_LATEST * run.step), probe=True)


def _safest_first(state: State) -> Iterator[Recipe]:
    space, start = state.space, state.start
    for level in reversed(space.levels):
        recipe = space.fully_pinned(start | {AMP_LEVEL: level} if AMP_LEVEL in start else start)
        if recipe != start:
            scaled = space.with_dynamic_scale(recipe)
            refused = state.runs.has(space.with_dynamic_scale(start), Grade.INVALID)
            for variant in [recipe] if refused else [scaled, recipe]:
                # A known pitfall would fail the control whatever the precision, so its cure is applied too.
                yield from (space.cured(variant), variant)


def changed_nothing(state: State, recipe: Recipe) -> bool:
    """Whether it failed with the very curve of the user's config, as it would if the trainer ignored the change."""
    ours = (run for run in state.runs.of(recipe) if run.grade in (Grade.MISSED, Grade.BROKE))
    return any(are_identical(a.outcome.curve, b.outcome.curve) for a, b in product(ours, state.runs.of(state.start)))


def control(state: State) -> Recipe | None:
    """The safest recipe that the trainer can run; None if the space offers nothing safer than the user's config."""
    usable = [recipe for recipe in _safest_first(state) if state.may_run(recipe)]
    if usable and changed_nothing(state, usable[0]):
        own_level = (r for r in usable if r.get(AMP_LEVEL) == state.start.get(AMP_LEVEL))
        return next((r for r in own_level if not changed_nothing(state, r)), usable[0])
    return usable[0] if usable else None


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


def _rounds(state: State, safest: Recipe | None) -> Iterator[Iterable[Plan | Explore]]:
    """Rounds of ideas, each less likely than the one before."""
    yield _plans(state, all_switches(state.space), short=True)
    if any(map(overflowed, state.runs.of(state.start))) and not state.space.faults:
        settings = ((r, f"{each.setting}, to tell whether {each.cause}") for r, each in state.space.diagnostics.items())
        yield new_trials(state, Purpose.CONTROL, settings, short=True)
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
    yield from last_resorts.rounds(state, centre)


def _beyond_precision(state: State, safest: Recipe | None) -> Iterator[Plan | Explore]:
    """Spare workers stay within one round, as the next is too long a shot. Then they look ahead to shrinking."""
    begun = [plan for plan in state.runs.running_for(Purpose.REMEDY) if not plan.until]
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
        why = f"the {problem.sampler} sampler's choice"
        choices = list(last_resorts.explore(state, state.start, state.space.dimensions, why))
        yield from choices or last_resorts.last_repeats(state)
        return
    safest = control(state)
    if longer := list(_longer_baseline(state)):
        yield longer[0]
        return
    # On a tight budget a sure pass is worth more than a chance of a small one.
    if safest is None or state.budget.affords(then=problem.full_confirming_runs + 2) or state.runs.running:
        yield from _plans(state, _symptoms_remedy(state), short=True)
    if state.space.dtype == "bf16":  # Rounding is seldom the fault in bf16, and a fused kernel often is.
        yield from _plans(state, all_switches(state.space), short=True)
    if state.space.wants_probe and state.runs.is_running(state.start):
        return  # its probe is still to come
    if safest is not None and state.is_open(safest):
        why = "the safest precision, as a control: if this misses too, the fault lies elsewhere"
        yield trial(state, safest, Purpose.CONTROL, why)
        if not state.runs.of(state.start):
            return
        # Spare workers go on as if the control had passed or had failed, whichever the symptom makes likelier.
        if state.runs.has(state.start, Grade.BROKE):
            yield from (plan for plan in shrink(state, safest) if plan.until)
        yield from islice(_plans(state, coordinate_search.moves(state, safest), short=False), 1)
        return
    yield from _beyond_precision(state, safest)


def make_room(state: State) -> Iterator[Plan]:
    """A schedule of ours that only just passes would take many seeds to confirm. One nearby may pass with room."""
    if not state.candidates or not all(map(state.is_marginal, state.candidates)):
        return
    if len({state.space.hyperparameters(recipe) for recipe in state.candidates}) >= _MARGINAL_SCHEDULES:
        return
    best = min(state.candidates, key=state.shortfall)
    # The neighbours run at the control's precision, so that only the schedule can fail them.
    safest = control(state)
    centre = best if safest is None else safest | state.space.hyperparameters(best).changes_from(state.start)
    ideas = coordinate_search.schedule_moves(state, centre)
    yield from _plans(state, ((recipe, f"it passed narrowly, so {why}") for recipe, why in ideas), short=False)
