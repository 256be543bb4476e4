"""Confirmation: full runs of the frozen recipe, on seeds that played no part in choosing it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from autotune.search.evidence import Evidence, Standing
from autotune.search.rule import Ruling
from autotune.values.recipe import Recipe
from autotune.values.trial import Ending, Fault, Plan, Purpose, Trial


def _uses_up_its_seed(trial: Trial, recipe: Recipe) -> bool:
    """A confirming run that came to nothing may be repeated on the same seed."""
    outcome = trial.outcome
    is_void = outcome is not None and outcome.ending in (Ending.INFRASTRUCTURE, Ending.CANCELLED)
    is_ours = trial.plan.recipe == recipe and trial.plan.purpose is Purpose.CONFIRM
    return not (is_ours and is_void and outcome is not None and outcome.fault is not Fault.USER)


def runs_left(evidence: Evidence, recipe: Recipe) -> int:
    """The confirming runs that the recipe needs yet, if they all go well."""
    if not evidence.can_confirm or evidence.ruling(recipe) is not Ruling.OPEN:
        return 0
    return max(1, evidence.seeds_needed(recipe)[0] - len(evidence.confirming(recipe)))


def confirm(evidence: Evidence, recipe: Recipe) -> Iterator[Plan]:
    if not (left := runs_left(evidence, recipe)):
        return
    running = [t.plan for t in evidence.running if t.plan.recipe == recipe and t.plan.purpose is Purpose.CONFIRM]
    yield from running
    used = {trial.plan.seed for trial in evidence.history if _uses_up_its_seed(trial, recipe)}
    fresh = (seed for seed in count(evidence.problem.seed + 1) if seed not in used)
    done = len(evidence.confirming(recipe))
    fewest, most = evidence.seeds_needed(recipe)
    # Once the result is close, spare workers take all the seeds that it may need.
    for place in range(done + len(running) + 1, (done + left if done < fewest else most) + 1):
        why = f"confirming run {place}, on {'your own seed' if evidence.same_seed else 'a fresh seed'}"
        if place > evidence.problem.confirm_runs:
            is_close = place > fewest or any(run.failed for run in evidence.confirming(recipe))
            why += ": the result is close" if is_close else ": the recipe has shown signs of instability"
        # Once a full run has passed, a slow start proves nothing, and stopping on one would refute a good recipe.
        unproven = evidence.standing(recipe) is not Standing.PASSED and place == 1
        yield Plan(recipe, None if evidence.same_seed else next(fresh), Purpose.CONFIRM, why, stop_if_behind=unproven)
