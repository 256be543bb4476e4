"""The order of the stages, and the budget's say in it.

The agenda lists the trials that are worth running, the most useful first, and includes those that already run.
One worker takes the first entry. More workers go down the list, as if the entries above had failed.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain

from autotune.search.confirm import confirm, runs_left
from autotune.search.evidence import Evidence, Standing
from autotune.search.find import baseline, find, make_room
from autotune.search.lengths import trial
from autotune.search.rule import Ruling
from autotune.search.shrink import shrink
from autotune.values.moves import Explore
from autotune.values.recipe import Recipe
from autotune.values.trial import Plan, Purpose

Entry = Plan | Explore

_UNDECIDED_RECIPES = 2  # after this many, the noise is at fault and no other recipe will do better


def running_as(evidence: Evidence, entry: Entry) -> int | None:
    """The number of the running trial that answers this entry's question."""
    if isinstance(entry, Explore):
        return None
    for other in evidence.running:
        confirms = Purpose.CONFIRM in (entry.purpose, other.plan.purpose)
        if other.plan is entry or (other.plan.recipe == entry.recipe and not confirms):
            return other.number
    return None


def _within_budget(evidence: Evidence, entries: Iterable[Entry], reserve: int) -> Iterator[Entry]:
    for entry in entries:
        plan = entry.plan if isinstance(entry, Explore) else entry
        # A guess beside a running trial may be wasted, so it must leave room for the search to go on without it.
        spare = 2 * reserve * (bool(evidence.running) and evidence.problem.sampler == "guided")
        if running_as(evidence, entry) is not None or evidence.purse.affords(plan, then=reserve + spare):
            yield entry


def held(evidence: Evidence) -> Recipe | None:
    """The recipe to shrink and confirm: the smallest, unless the budget has to fall back on a surer one."""
    rulings = {recipe: evidence.ruling(recipe) for recipe in evidence.contenders}
    for recipe, ruling in rulings.items():
        if ruling is Ruling.UNDECIDED:
            continue
        started = sum(t.plan.recipe == recipe and t.plan.purpose is Purpose.CONFIRM for t in evidence.running)
        needed = max(1, evidence.problem.confirm_runs - len(evidence.confirming(recipe))) - started
        if ruling is Ruling.CONFIRMED or needed <= 0 or evidence.purse.affords(then=needed):
            return recipe
    return next((recipe for recipe, ruling in rulings.items() if ruling is Ruling.OPEN), None)


def _is_too_noisy(evidence: Evidence) -> bool:
    rulings = [evidence.ruling(recipe) for recipe in evidence.contenders]
    fewer = evidence.problem.confirm_runs < 3
    return rulings.count(Ruling.UNDECIDED) >= (1 if fewer else _UNDECIDED_RECIPES)


def _may_overturn(evidence: Evidence, recipe: Recipe) -> list[Plan]:
    """Runs under way that may replace the recipe, or that bear on it while only short runs have chosen it."""
    knobs, plans = evidence.knobs, [trial.plan for trial in evidence.running]
    smaller = [p for p in plans if p.purpose is Purpose.REMEDY and knobs.size(p.recipe)[:2] < knobs.size(recipe)[:2]]
    if evidence.standing(recipe) is not Standing.SURVIVED:
        return smaller
    purposes = [Purpose.REMEDY] * (knobs.setting(recipe) != evidence.start)
    purposes += [Purpose.CONTROL] * (knobs.size(recipe)[:2] > (0, 0))
    return smaller + [plan for plan in plans if plan.purpose in purposes and not plan.until]


def _improve_and_confirm(evidence: Evidence, recipe: Recipe, reserve: int) -> Iterator[Entry]:
    pending = _may_overturn(evidence, recipe)
    yield from pending
    is_searching = any(plan.purpose is Purpose.REMEDY for plan in pending)
    is_confirmed, is_unproven = (
        evidence.ruling(recipe) is Ruling.CONFIRMED,
        evidence.standing(recipe) is Standing.SURVIVED,
    )
    smaller = chain(baseline(evidence), () if is_confirmed else make_room(evidence), shrink(evidence, recipe))
    # A recipe that has only survived may yet fail its first full run, which must leave enough to confirm another.
    for entry in _within_budget(evidence, smaller, reserve + is_unproven):
        is_searching = True
        yield entry
    if is_searching:
        return
    if runs_left(evidence, recipe):
        yield from _within_budget(evidence, confirm(evidence, recipe), 0)
    elif is_unproven:
        whole = trial(evidence, recipe, Purpose.SHRINK, "a full run, since a short one cannot pass a recipe")
        yield from _within_budget(evidence, [whole], 0)


def agenda(evidence: Evidence) -> Iterator[Entry]:
    """Empty when it is time for the verdict."""
    if _is_too_noisy(evidence):
        return
    reserve = evidence.problem.confirm_runs if evidence.can_confirm else 0
    if (recipe := held(evidence)) is not None:
        yield from _improve_and_confirm(evidence, recipe, reserve)
    elif evidence.contenders:
        yield from _within_budget(evidence, chain(make_room(evidence), find(evidence)), reserve)
    else:  # with nothing to confirm, the reserve may as well go on looking
        yield from _within_budget(evidence, baseline(evidence), 0)
        yield from _within_budget(evidence, find(evidence), reserve if evidence.running else 0)
