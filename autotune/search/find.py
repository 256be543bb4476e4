"""Until something gets through: the symptom's remedy, the control, the schedule, then a sampler."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from autotune.search import descent
from autotune.search.control import control
from autotune.search.evidence import Evidence, Standing
from autotune.search.explore import explore, near, patience, scale_is_settled
from autotune.search.lengths import horizon, trial
from autotune.search.readings import NEAR, Result
from autotune.search.remedies import Remedy, free_remedies, overflowed, scale_remedies
from autotune.search.rule import spread
from autotune.search.shrink import shrink
from autotune.values.moves import Explore
from autotune.values.recipe import DYNAMIC, LOSS_SCALE, Recipe
from autotune.values.trial import Plan, Purpose

_CHEAP = 1 / 3  # of a full run
_SUSPECTS = 4
_UNLIKELY_SCALES = 2  # tried at the safest precision although nothing overflowed
_NARROW_SETTINGS = 3  # if this many pass narrowly, the best is probably among them


def baseline(evidence: Evidence) -> Iterator[Plan]:
    start, runs = evidence.start, evidence.of(evidence.start)
    if evidence.is_open(start):
        yield trial(evidence, start, Purpose.BASELINE, "your config as it is, to see how it fails")
    elif not evidence.may_run(start) or evidence.standing(start) is not Standing.FAILED:
        return
    elif evidence.knobs.wants_probe and all(run.number < 0 for run in runs):
        yield trial(evidence, start, Purpose.BASELINE, "your config as it is, for the probe to look at")
    elif len(runs) == 1 and evidence.can_confirm and runs[0].miss < min(NEAR, 1 + spread(evidence.reference)):
        yield trial(evidence, start, Purpose.BASELINE, "your config again: it missed by less than seeds differ")


def _plans(evidence: Evidence, remedies: Iterator[Remedy] | list[Remedy], *, short: bool) -> Iterator[Plan]:
    for recipe, why in remedies:
        if evidence.is_open(recipe):
            yield trial(evidence, recipe, Purpose.REMEDY, why, short=short)


def _probes_suspects(evidence: Evidence) -> Iterator[Remedy]:
    start, knobs = evidence.start, evidence.knobs
    ranking = knobs.probe.ranking if knobs.probe else ()
    faults = [suspect for suspect in ranking if suspect.score >= 1 and suspect.name in knobs.candidates][:_SUSPECTS]
    if faults:
        yield knobs.pinning(start, {faults[0].name}), f"the probe blames {faults[0].name}: {faults[0].evidence}"
        yield knobs.pinning(start, {suspect.name for suspect in faults}), "the probe's chief suspects, all in fp32"


def _first_aid(evidence: Evidence) -> Iterator[Remedy]:
    """What is likely enough to be worth a run before the control."""
    yield from _probes_suspects(evidence)
    start = evidence.start
    failures = [run for run in evidence.of(start) if run.failed]
    broke = any(run.result is Result.BROKE for run in failures)
    until = horizon(evidence, start) if failures else None
    is_cheap = broke or (until is not None and until <= _CHEAP * (evidence.length or until / _CHEAP))
    if is_cheap and (start.get(LOSS_SCALE) != DYNAMIC or any(map(overflowed, failures))):
        for recipe, why in islice(scale_remedies(evidence, start), 1):
            yield recipe, f"your config {failures[0].told(evidence.reference)}, and {why}"


def _second_opinion(evidence: Evidence, recipe: Recipe, *, is_control: bool) -> Iterator[Plan]:
    """Giving up should not rest on one run that was cut off, or that only just missed."""
    runs = evidence.of(recipe)
    if len(runs) != 1 or not runs[0].failed or not evidence.may_run(recipe) or runs[0].plan.from_checkpoint:
        return
    run = runs[0]
    if run.result is Result.BEHIND or run.miss < NEAR or (is_control and run.result is Result.BROKE):
        why = f"a second opinion on the closest recipe, which {run.told(evidence.reference)}"
        yield replace(trial(evidence, recipe, Purpose.REMEDY, why), stop_if_behind=False)


def _ideas(evidence: Evidence, safest: Recipe | None) -> Iterator[Iterator[Plan | Explore]]:
    """Rounds of ideas, each less likely than the one before."""
    if safest is None:
        yield _plans(evidence, free_remedies(evidence, evidence.start), short=True)
    centre = descent.best_like(evidence, safest or evidence.start)
    scales = [] if scale_is_settled(evidence, centre) else list(scale_remedies(evidence, centre))
    overflows = any(map(overflowed, evidence.of(centre)))
    yield _plans(evidence, scales[:overflows], short=True)
    yield _plans(evidence, descent.moves(evidence, centre), short=False)
    yield _plans(evidence, descent.all_at_once(evidence, centre), short=False)
    new = [scale for scale in scales if scale[0].get(LOSS_SCALE) != evidence.start.get(LOSS_SCALE)]
    yield _plans(evidence, scales if overflows else new[:_UNLIKELY_SCALES], short=True)
    if all(run.result is Result.BROKE for run in evidence.of(centre)):  # the safest precision is then no guide
        yield _plans(evidence, free_remedies(evidence, evidence.start), short=True)
    yield _second_opinion(evidence, centre, is_control=safest is not None)
    if patience(evidence, centre) > 0:
        yield explore(evidence, centre, near(evidence, centre), "the sampler's choice near the best recipe so far")
    yield (t.plan for t in evidence.running if t.plan.purpose is Purpose.EXPLORE)


def _beyond_precision(evidence: Evidence, safest: Recipe | None) -> Iterator[Plan | Explore]:
    """Spare workers stay within one round, as the next is too long a shot. Then they look ahead to shrinking."""
    begun = [t.plan for t in evidence.running if t.plan.purpose is Purpose.REMEDY and not t.plan.until]
    yield from begun
    yield from next(filter(None, map(list, _ideas(evidence, safest))), [])
    for plan in begun[:1]:
        yield from (guess for guess in shrink(evidence, plan.recipe) if guess.until)


def find(evidence: Evidence) -> Iterator[Plan | Explore]:
    problem = evidence.problem
    if problem.sampler != "guided":
        yield from explore(evidence, evidence.start, evidence.knobs.space, f"the {problem.sampler} sampler's choice")
        return
    safest = control(evidence)
    # On a tight budget a sure pass is worth more than a chance of a small one.
    if safest is None or evidence.purse.affords(then=problem.confirm_runs + 2) or evidence.running:
        yield from _plans(evidence, _first_aid(evidence), short=True)
    awaits_probe = evidence.knobs.wants_probe and evidence.is_running(evidence.start)
    if awaits_probe or any(evidence.is_running(recipe) for recipe, _ in _probes_suspects(evidence)):
        return  # the probe is right too often for the control to be worth a guess
    if safest is not None and evidence.is_open(safest):
        why = "the safest precision, as a control: if this misses too, the fault lies elsewhere"
        yield trial(evidence, safest, Purpose.CONTROL, why)
        if not evidence.of(evidence.start):
            return
        # Spare workers go on as if the control had passed or had failed, whichever the symptom makes likelier.
        if any(run.result is Result.BROKE for run in evidence.of(evidence.start)):
            yield from (plan for plan in shrink(evidence, safest) if plan.until)
        yield from islice(_plans(evidence, descent.moves(evidence, safest), short=False), 1)
        return
    yield from _beyond_precision(evidence, safest)


def make_room(evidence: Evidence) -> Iterator[Plan]:
    """A schedule of ours that only just passes would take many seeds to confirm. One nearby may pass with room."""
    if not evidence.contenders or not all(map(evidence.is_narrow, evidence.contenders)):
        return
    if len({evidence.knobs.setting(recipe) for recipe in evidence.contenders}) >= _NARROW_SETTINGS:
        return
    best = min(evidence.contenders, key=evidence.setting_miss)
    # Its first whole run has the precision of the runs that led to it, so the neighbours stay comparable.
    centre = next((run.recipe for run in evidence.alike(best) if run.miss < NEAR), best)
    moves = ((recipe, f"it passed narrowly, so {why}") for recipe, why in descent.schedule_moves(evidence, centre))
    yield from _plans(evidence, moves, short=False)
