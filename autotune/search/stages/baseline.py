"""The two runs that locate a fault: the user's config, and the control at the safest precision."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from autotune.core.curve import are_identical
from autotune.core.recipe import AMP_LEVEL, Recipe
from autotune.core.trial import Plan, Purpose
from autotune.search.confirmation import spread
from autotune.search.observations import NEAR, Grade
from autotune.search.plans import PAST_THE_LATEST, PROBED_STEPS, trial
from autotune.search.state import State, Status

_HOPELESS_ERROR = 0.9  # A config that might be fine is ended only when its gradients or updates are nearly all lost.


def baseline(state: State) -> Iterator[Plan]:
    problem, start, runs = state.problem, state.start, state.runs.of(state.start)
    has_failed = state.assessment.status(start) is Status.FAILED
    is_close = len(runs) == 1 and runs[0].shortfall < min(NEAR, 1 + spread(problem.reference))
    plan = trial(state, start, Purpose.BASELINE, "your config as it is, to see how it fails")
    if state.assessment.is_open(start):
        yield replace(plan, seed=None, most_error=_HOPELESS_ERROR if plan.probe and not runs else None)
    elif (problem.awaits_start or (has_failed and plan.probe)) and all(run.number < 0 for run in runs):
        why = "a few steps of your config, for the probe to look at"
        yield Plan(start, None, Purpose.BASELINE, why, PROBED_STEPS, probe=True, most_error=0.0 if has_failed else None)
    elif has_failed and is_close and problem.can_confirm:
        yield replace(plan, why="your config again: it missed by less than seeds differ")


def longer_baseline(state: State) -> Iterator[Plan]:
    """When the first steps of the user's config led to no cure, more of it is run before anything dearer."""
    runs = state.runs.of(state.start)
    ours = [run for run in runs if run.number >= 0]
    if runs and all(run.was_stopped_by_probe for run in runs):
        yield Plan(state.start, None, Purpose.BASELINE, "your config to its end, as the probe's cures did not help")
    elif len(ours) == 1 and ours[0].grade is Grade.SURVIVED and state.problem.attached and not state.space.has_fault:
        for run in (run for run in runs if run.grade is Grade.BROKE and run.step > ours[0].step):
            why = f"your config up to its failure at step {run.step}, as the probe saw nothing in its first steps"
            yield Plan(state.start, None, Purpose.BASELINE, why, round(PAST_THE_LATEST * run.step), probe=True)


def _safest_first(state: State) -> Iterator[Recipe]:
    space, start = state.space, state.start
    for level in reversed(space.levels):
        recipe = space.fully_pinned(start | {AMP_LEVEL: level} if AMP_LEVEL in start else start)
        if recipe != start:
            scaled = space.with_dynamic_scale(recipe)
            refused = any(run.grade is Grade.INVALID for run in state.runs.of(space.with_dynamic_scale(start)))
            for variant in [recipe] if refused else [scaled, recipe]:
                # A known pitfall would fail the control whatever the precision, so its cure is applied too.
                yield from (space.cured(variant), variant)


def changed_nothing(state: State, recipe: Recipe) -> bool:
    """Whether it failed with the very curve of the user's config, as it would if the trainer ignored the change."""
    pairs = (
        (a, b)
        for a in state.runs.of(recipe)
        for b in state.runs.of(state.start)
        if a.failed and a.grade is not Grade.BEHIND
    )
    return any(are_identical(a.outcome.curve, b.outcome.curve) for a, b in pairs)


def control(state: State) -> Recipe | None:
    """The safest recipe that the trainer can run; None if the space offers nothing safer than the user's config."""
    usable = [recipe for recipe in _safest_first(state) if state.assessment.may_run(recipe)]
    if usable and changed_nothing(state, usable[0]):
        own_level = (r for r in usable if r.get(AMP_LEVEL) == state.start.get(AMP_LEVEL))
        return next((r for r in own_level if not changed_nothing(state, r)), usable[0])
    return usable[0] if usable else None
