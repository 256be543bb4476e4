"""The seed and the length of a search trial.

A question about precision is answered by a run that goes well past the step at which the fault is known to show.
A run is shortened by ending it, never by editing its length, which would change the schedule.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator
from itertools import count
from statistics import NormalDist, fmean, median

from autotune.core.findings import NON_FINITE
from autotune.core.problem import Problem
from autotune.core.recipe import DYNAMIC, LOSS_SCALE, SWITCHES, Recipe
from autotune.core.trial import Plan, Purpose
from autotune.search.observations import NEAR, SETTLING, Grade, Observation, Observations
from autotune.search.space import SPEED
from autotune.search.state import State

Idea = tuple[Recipe, str]  # and the reason to try it

PAST_THE_LATEST, _PAST_THE_USUAL = 1.2, 1.5
PROBED_STEPS = 50  # enough for the probe to find an early fault
_MOST_ERROR = 0.5  # of the gradients or the updates, at which the probe may end a search trial
_LOG_LINES = 6  # the fewest on which the detectors can judge a run
_WITH_NO_FAILURE_KNOWN = 1 / 3  # of a full run
_BRIEF = 0.1  # of a full run
_NOT_WORTH_CUTTING = 0.7
_REMEMBERED = 12  # failures
_SCATTER = math.log(2)  # of the step at which one fault shows on different runs


def can_change_seed(problem: Problem) -> bool:
    return problem.has_seed_knob and not problem.same_seed


def other_seeds(problem: Problem, used: Container[int | None]) -> Iterator[int]:
    """Unused seeds. They never include 0, which some trainers refuse and others take for "do not seed"."""
    return (seed for seed in count(problem.seed + 1) if seed != problem.own_seed and seed not in used)


def search_seed(problem: Problem, runs: Observations, recipe: Recipe, *, short: bool) -> int | None:
    """A search trial takes the user's seed, on which the fault is known to show. A repeat takes another.

    A short run takes a seed on which a confirming run broke, if there is one: that fault may be rare.
    """
    if not can_change_seed(problem):
        return None
    broke = (r.seed for r in runs.same_hyperparameters(recipe) if short and r.confirms and r.grade is Grade.BROKE)
    used = {run.seed for run in runs.of(recipe) if not run.plan.from_checkpoint}
    preferred = [seed for seed in (None, *broke) if seed not in used]
    return preferred[-1] if preferred else next(other_seeds(problem, used))


def _is_scaled(recipe: Recipe) -> bool:
    return recipe.get(LOSS_SCALE) == DYNAMIC or recipe.number(LOSS_SCALE) > 1


def is_unscaled_nan(run: Observation) -> bool:
    """Whether the run turned non-finite with no loss scale to blame."""
    return run.grade is Grade.BROKE and NON_FINITE in run.kinds and not _is_scaled(run.recipe)


def onsets(state: State, recipe: Recipe) -> list[int | None]:
    """The step at which each failure showed that a run of this recipe might repeat."""
    recipe = state.space.restored(recipe, SWITCHES)
    failures = [run for run in state.runs.same_hyperparameters(recipe) if run.failed and state.failure(run.recipe)]
    if state.is_marginal(recipe):  # A near miss is then due to the schedule.
        failures = [run for run in failures if run.shortfall >= NEAR]
    unpinned = state.space.restored(recipe, *SPEED)
    same_scaling = [run for run in failures if state.space.restored(run.recipe, *SPEED) == unpinned]
    if not same_scaling and _is_scaled(recipe) and any(map(is_unscaled_nan, failures)):
        return [None]  # A scaler skips such steps, which may hide the fault for any length of time.
    return [state.runs.onset(run, recipe) for run in (same_scaling or failures[:1])[-_REMEMBERED:]]


def chance_of_later(onsets: list[int | None], step: int) -> float:
    """The chance that a fault shows only after `step`, if onsets are log-normal with a wide prior."""
    logs = [math.log(onset) for onset in onsets if onset]
    if not logs:
        return float(bool(onsets))
    centre = fmean(logs)
    scatter = math.sqrt((_SCATTER**2 + sum((x - centre) ** 2 for x in logs)) / len(logs))
    return 1 - NormalDist(centre, scatter).cdf(math.log(step)) * len(logs) / len(onsets)


def horizon(state: State, recipe: Recipe) -> int | None:
    """The step at which a short run may end; None if it takes a full one."""
    seen, length = onsets(state, recipe), state.runs.length
    steps = [step for step in seen if step]
    if state.problem.reference.window or len(steps) < len(seen) or not (steps or length):
        return None
    usual = _PAST_THE_USUAL * median(steps) if steps else _WITH_NO_FAILURE_KNOWN * (length or 0)
    steps = steps or [run.step for run in state.runs.of(state.start) if run.grade is Grade.BROKE]
    losses = max((r.outcome.curve.loss for r in state.runs.all[:_REMEMBERED] if r.number >= 0), key=len, default=())
    interval = losses[-1][0] / len(losses) if losses else 1
    least = max(_LOG_LINES * interval, 2 * SETTLING * (recipe.get(LOSS_SCALE) == DYNAMIC))
    # Outlasting the latest failure too is worth it only while that leaves the run short.
    ends = (round(max(usual, latest, least)) for latest in (PAST_THE_LATEST * max(steps, default=0), 0))
    return next((end for end in ends if not length or end <= _NOT_WORTH_CUTTING * length), None)


def _brief(runs: Observations, recipe: Recipe) -> int | None:
    """A likely cure runs only just past any step that broke. Confirmation will find a later fault."""
    broke = [run.step for run in runs.same_hyperparameters(recipe) if run.grade is Grade.BROKE]
    until = math.ceil(max(PAST_THE_LATEST * max(broke, default=0), _BRIEF * (runs.length or 0)))
    return until if until < (runs.length or 0) else None


def trial(
    state: State, recipe: Recipe, purpose: Purpose, why: str, *, short: bool = False, is_likely: bool = False
) -> Plan:
    """A search trial of the least length that answers its question."""
    space = state.space
    probe = space.is_probed(recipe) or (purpose is Purpose.BASELINE and bool(state.problem.attached))
    # The probe shows within a few steps whether a switch has taken a wrong kernel away.
    tests_a_switch = bool(space.kernels) and SWITCHES in recipe.changes_from(state.start)
    is_likely = is_likely or tests_a_switch
    # A run from the checkpoint can reject a new recipe, unless the user's own config gets through there.
    is_useless = any(run.plan.from_checkpoint and not run.failed for run in state.runs.of(state.start))
    is_useless = is_useless or (purpose is Purpose.EXPLORE and state.runs.checkpoint_misleads)
    if (until := state.problem.checkpoint_until) and not (is_useless or state.runs.of(recipe)):
        return Plan(recipe, None, purpose, why, until, from_checkpoint=True, probe=probe)
    # What cannot be confirmed afterwards must pass on this run.
    short = short and state.problem.can_confirm and recipe != state.start
    short = short and state.budget.affords(then=state.problem.full_confirming_runs + 2)
    until = horizon(state, recipe) if short else None
    if short and is_likely and not state.problem.reference.window:
        until = until or _brief(state.runs, recipe)
    if until and probe and is_likely:
        until = max(until, PROBED_STEPS)
    seed = search_seed(state.problem, state.runs, recipe, short=short)
    most_error = (0.0 if tests_a_switch else _MOST_ERROR) if probe and not state.runs.of(recipe) else None
    return Plan(recipe, seed, purpose, why, until, probe=probe, most_error=most_error)


def new_trials(state: State, purpose: Purpose, ideas: Iterable[Idea], *, short: bool) -> Iterator[Plan]:
    """A trial for each idea that has not been judged yet."""
    return (trial(state, recipe, purpose, why, short=short) for recipe, why in ideas if state.is_open(recipe))
