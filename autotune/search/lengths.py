"""How long a trial needs to be, and on which seed.

A question about arithmetic is answered by a run that goes well past the step at which the fault is known to show.
A run is shortened by ending it, never by editing its length, which would change the schedule.
"""

from __future__ import annotations

import math
from statistics import NormalDist, fmean, median

from autotune.search.evidence import Evidence, Standing
from autotune.search.knobs import SPEED, number
from autotune.search.readings import NEAR, SETTLING, Reading, Result
from autotune.values.findings import NON_FINITE, SCALE_COLLAPSE
from autotune.values.recipe import AMP_LEVEL, DYNAMIC, LOSS_SCALE, Recipe
from autotune.values.trial import Plan, Purpose

_PAST_THE_USUAL, _PAST_THE_LATEST = 2.0, 1.5
_LOG_LINES = 8  # the fewest on which the detectors can judge a run
_WITH_NO_FAILURE_KNOWN = 1 / 3  # of a full run
_NOT_WORTH_CUTTING = 0.7
_REMEMBERED = 12  # failures
_SCATTER = math.log(2)  # of the step at which one fault shows on different runs


def onset(evidence: Evidence, failure: Reading) -> int | None:
    """The step by which the failure could be seen; None if only the final score showed it."""
    yardstick = evidence.yardstick(failure.recipe)
    parted = None if failure.plan.from_checkpoint else yardstick.parts_from(failure.outcome.curve, failure.delay)
    if failure.is_whole:
        found = [finding.step for finding in failure.outcome.findings[:1] if failure.miss == float("inf")]
        return parted or next(iter(found), None)
    return min(parted or failure.step, failure.step)


def is_unscaled_nan(run: Reading) -> bool:
    """Whether the run turned non-finite with no loss scale to blame."""
    scale = run.recipe.get(LOSS_SCALE)
    return run.result is Result.BROKE and NON_FINITE in run.kinds and scale != DYNAMIC and (number(scale) or 1) <= 1


def onsets(evidence: Evidence, recipe: Recipe) -> list[int | None]:
    """Of the failures in its setting that this recipe might repeat."""
    failures = [r for r in evidence.alike(recipe) if r.failed and evidence.standing(r.recipe) is Standing.FAILED]
    if evidence.is_narrow(recipe):  # then a near miss is the setting's doing
        failures = [r for r in failures if not r.miss < NEAR]
    unpinned = evidence.knobs.restored(recipe, *SPEED)
    kindred = [r for r in failures if evidence.knobs.restored(r.recipe, *SPEED) == unpinned]
    is_scaled = recipe.get(LOSS_SCALE) == DYNAMIC or (number(recipe.get(LOSS_SCALE)) or 1) > 1
    if not kindred and is_scaled and any(map(is_unscaled_nan, failures)):
        return [None]  # a scaler skips such steps, which hides the fault for who knows how long
    # Under another loss scaling, only a run that broke, and not for its scale, says when this fault strikes.
    others = [r for r in failures if r not in kindred and r.result is Result.BROKE and SCALE_COLLAPSE not in r.kinds]
    return [onset(evidence, failure) for failure in (others + (kindred or failures[:1]))[-_REMEMBERED:]]


def chance_of_later(onsets: list[int | None], step: int) -> float:
    """That a fault would show only after `step`. Onsets are log-normal, and scattered until seen not to be."""
    logs = [math.log(onset) for onset in onsets if onset]
    if not logs:
        return float(bool(onsets))
    centre = fmean(logs)
    scatter = math.sqrt((_SCATTER**2 + sum((x - centre) ** 2 for x in logs)) / len(logs))
    return 1 - NormalDist(centre, scatter).cdf(math.log(step)) * len(logs) / len(onsets)


def horizon(evidence: Evidence, recipe: Recipe) -> int | None:
    """The step at which a short run may end; None if it takes a full one."""
    seen, length = onsets(evidence, recipe), evidence.length
    steps = [step for step in seen if step]
    if len(steps) < len(seen) or not (steps or length):
        return None
    usual = _PAST_THE_USUAL * median(steps) if steps else _WITH_NO_FAILURE_KNOWN * (length or 0)
    steps = steps or [run.step for run in evidence.of(evidence.start) if run.result is Result.BROKE]
    losses = max((r.outcome.curve.loss for r in evidence.readings[:_REMEMBERED] if r.number >= 0), key=len, default=())
    interval = losses[-1][0] / len(losses) if losses else 1
    least = max(_LOG_LINES * interval, 2 * SETTLING * (recipe.get(LOSS_SCALE) == DYNAMIC))
    until = round(max(usual, _PAST_THE_LATEST * max(steps, default=0), least))
    return None if length and until > _NOT_WORTH_CUTTING * length else until


def _seed(evidence: Evidence, recipe: Recipe, *, short: bool) -> int | None:
    """One seed keeps runs comparable. A repeat takes another, and a seed that exposed a rare fault is kept."""
    if evidence.first_seed is None:
        return None
    exposed = [r.plan.seed for r in evidence.alike(recipe) if short and r.confirms and r.result is Result.BROKE]
    used = {r.plan.seed for r in evidence.of(recipe) if not r.plan.from_checkpoint}
    seeds = [*reversed(exposed), *range(evidence.first_seed, evidence.first_seed + len(used) + 1)]
    return next(seed for seed in seeds if seed not in used)


def _starts_from_checkpoint(evidence: Evidence, recipe: Recipe) -> bool:
    if evidence.problem.checkpoint_until is None or evidence.of(recipe):
        return False
    return not any(r.plan.from_checkpoint and not r.failed for r in evidence.of(evidence.start))


def trial(evidence: Evidence, recipe: Recipe, purpose: Purpose, why: str, *, short: bool = False) -> Plan:
    """A search trial of the least length that answers its question."""
    # The probe compares against half precision, so it has nothing to say at another amp level.
    probe = evidence.knobs.wants_probe and recipe.get(AMP_LEVEL) == evidence.start.get(AMP_LEVEL)
    if _starts_from_checkpoint(evidence, recipe):
        until = evidence.problem.checkpoint_until
        return Plan(recipe, evidence.first_seed, purpose, why, until, from_checkpoint=True, probe=probe)
    # What cannot be confirmed afterwards must pass on this run.
    short = short and evidence.can_confirm and recipe != evidence.start
    short = short and evidence.purse.affords(then=evidence.problem.confirm_runs + 2)
    until = horizon(evidence, recipe) if short else None
    return Plan(recipe, _seed(evidence, recipe, short=short), purpose, why, until, probe=probe)
