"""The answer, with the evidence for each part of it."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean

from autotune.search.cautions import cautions, ignored_knobs, no_effect
from autotune.search.control import changed_nothing, control
from autotune.search.descent import badness
from autotune.search.evidence import Evidence, Standing
from autotune.search.find import find
from autotune.search.knobs import FULL_PRECISION, SPEED, number
from autotune.search.readings import NEAR, Reading, Result
from autotune.search.rule import CONFIDENCE, FEWEST_RUNS, Ruling, bound
from autotune.search.shrink import safer_failure
from autotune.values.moves import Change, Verdict
from autotune.values.recipe import AMP_LEVEL, FP32_OPS, LR, Recipe, show_changes, show_value

_SHOWN = 4
_IF_READ = " The curve did not change, so this holds only if the trainer reads the setting."


def _failure(evidence: Evidence, recipe: Recipe | None) -> Reading | None:
    runs = evidence.of(recipe) if recipe is not None and evidence.standing(recipe) is Standing.FAILED else []
    return next((run for run in reversed(runs) if run.failed or run.result is Result.INVALID), None)


def _change(evidence: Evidence, recipe: Recipe, knob: str) -> Change:
    before, without = evidence.start.get(knob), evidence.knobs.restored(recipe, knob)
    witnesses = (
        (without, "Without it, the run"),
        (safer_failure(evidence, without), "Without it, even the safest precision"),
        (
            evidence.knobs.forgiving(without) if knob in SPEED else None,
            "Without it, even with a dynamic scale, the run",
        ),
        (evidence.start, "It is part of the cure, and was not tested alone. Your config"),
    )
    why, trials = "It is part of the recipe that passed, and was not tested alone.", []
    for witness, subject in witnesses:
        if run := _failure(evidence, witness):
            why, trials = f"{subject} {run.told(evidence.reference)}.", [run.number]
            break
    if not evidence.knobs.allows(without):
        why, trials = f"The rest of the recipe requires it: {evidence.problem.forbids(without)}", []
    elif evidence.standing(without) is Standing.PASSED and (runs := [r for r in evidence.of(without) if r.is_whole]):
        why, trials = f"Without it, the run {runs[0].told(evidence.reference)}: too close to confirm.", [runs[0].number]
    if knob == FP32_OPS and (probe := evidence.knobs.probe):
        pinned = evidence.knobs.covered(recipe)
        blamed = next((s for s in probe.ranking if s.score >= 1 and s.name in pinned), None)
        why += f" The probe, on {blamed.name}: {blamed.evidence}" if blamed else ""
    return Change(knob, before, recipe[knob], why, tuple(number for number in trials if number >= 0))


def _scores(evidence: Evidence, runs: list[Reading]) -> str:
    reference, mean = evidence.reference, fmean(run.outcome.metric or 0.0 for run in runs)
    if evidence.same_seed:
        return f"a mean loss error of {mean:.3g}, with a tolerance of {reference.tolerance:.3g}"
    return f"{reference.metric} {mean:.5g} against {reference.value:.5g}, with a tolerance of {reference.tolerance:.3g}"


def _what_would_settle_it(evidence: Evidence, recipe: Recipe) -> tuple[str, tuple[str, ...]]:
    asked, misses = evidence.problem.confirm_runs, [run.miss for run in evidence.confirming(recipe)]
    if not evidence.can_confirm:
        return "there is no seed knob", ("Bind `seed` under trial.knobs, or put {seed} in the command, and run again.",)
    if asked < FEWEST_RUNS:
        return f"confirm.runs is {asked}", (f"Raise confirm.runs to {FEWEST_RUNS} and run again: the study continues.",)
    if len(misses) < asked:
        more = asked - len(misses)
        return "the budget ran out", (f"Raise the budget by {more} full run{'s' * (more > 1)} and run again.",)
    worst = bound(evidence.reference, misses) * evidence.reference.tolerance
    limit = "the budget" if evidence.ruling(recipe) is Ruling.OPEN else "confirm.runs"
    return f"the seeds differ so much that the shortfall could be {worst:.3g}", (
        f"Raise {limit} and run again, for more seeds.",
        f"Give more reference runs, or accept a tolerance of {worst * 1.01:.3g}.",
    )


def _met(evidence: Evidence, recipe: Recipe) -> Verdict:
    changes = tuple(_change(evidence, recipe, knob) for knob in recipe.changes_from(evidence.start))
    runs, notes = evidence.confirming(recipe), tuple(cautions(evidence, recipe))
    numbers = tuple(run.number for run in runs)
    subject = "The recipe" if changes else "Your config, unchanged,"
    if evidence.ruling(recipe) is Ruling.CONFIRMED:
        where = "repeats" if evidence.same_seed else "fresh seeds"
        summary = (
            f"{subject} met the reference on {len(runs)} {where}: {_scores(evidence, runs)}. "
            f"The shortfall is within it with {CONFIDENCE:.0%} confidence."
        )
        return Verdict("recovered", recipe, summary, changes, numbers, notes)
    reason, steps = _what_would_settle_it(evidence, recipe)
    scores = _scores(evidence, [run for run in evidence.of(recipe) if run.is_whole])
    summary = f"{subject} met the reference ({scores}), but is not confirmed: {reason}."
    return Verdict("inconclusive", recipe, summary, changes, numbers, notes, next_steps=steps)


def closest(evidence: Evidence) -> Recipe:
    def distance(recipe: Recipe) -> tuple[bool, float]:
        return not any(run.is_whole for run in evidence.of(recipe)), badness(evidence, recipe)

    return min(filter(evidence.knobs.offers, evidence.by_recipe), key=distance, default=evidence.start)


def ruled_out(evidence: Evidence) -> Iterator[str]:
    safest, reference, ignored = control(evidence), evidence.reference, ignored_knobs(evidence)
    if safest is not None and (run := _failure(evidence, safest)):
        what = "full fp32" if safest.get(AMP_LEVEL) in FULL_PRECISION else "the safest precision on offer"
        yield (
            f"Precision alone: {what} ({show_changes(safest, evidence.start)}) misses too. It {run.told(reference)}."
            + _IF_READ * changed_nothing(evidence, safest)
        )
    for knob in evidence.knobs.space:
        best: dict[str, Reading] = {}
        for recipe in sorted(evidence.by_recipe, key=lambda recipe: badness(evidence, recipe)):
            if (run := _failure(evidence, recipe)) and recipe.get(knob) != evidence.start.get(knob):
                best.setdefault(show_value(recipe.get(knob)), run)
        is_moot = any(r.get(knob) != evidence.start.get(knob) for r in evidence.contenders)
        if best and knob not in SPEED and not is_moot:
            told = [f"{value} {run.told(reference)}" for value, run in best.items()]
            rest = f"; and {len(told) - _SHOWN} more" * (len(told) > _SHOWN)
            yield f"{knob}: {'; '.join(told[:_SHOWN])}{rest}." + _IF_READ * (knob in ignored)


def _next_steps(evidence: Evidence, recipe: Recipe, *, has_more: bool) -> Iterator[str]:
    if has_more:
        yield "Raise the budget and run again: the study continues, and has untried ideas."
    if badness(evidence, recipe) < NEAR:
        yield "The closest recipe misses narrowly. Check the tolerance against the spread of the reference's own seeds."
    lrs = [x for value in evidence.knobs.values(LR) if (x := number(value))]
    if len(lrs) > 1 and recipe.get(LR) != evidence.start.get(LR) and number(recipe.get(LR)) in (min(lrs), max(lrs)):
        yield f"The best LR, {show_value(recipe[LR])}, is at the edge of the search space: widen it."
    safest = control(evidence)
    if safest is None or safest.get(AMP_LEVEL) not in FULL_PRECISION:
        if evidence.start.get(AMP_LEVEL) not in FULL_PRECISION:
            yield "Full fp32 was not run. Offer it in search.amp_level, to tell whether precision is the fault at all."
    elif _failure(evidence, safest):
        yield "A first-generation Ascend 910 multiplies matrices in fp16 even at O0: compare a few steps on CPU or GPU."
    yield "Set reference.config and run `autotune check`, to compare the global batch, effective LR, decay and EMA."
    yield "Compare what no knob reaches: the data pipeline, the initialisation and the evaluation."


def _not_recovered(evidence: Evidence) -> Verdict:
    recipe = evidence.contenders[0] if evidence.contenders else closest(evidence)
    has_more = bool(evidence.contenders) or next(find(evidence), None) is not None
    summary = "No recipe met the reference" + (" before the budget ran out." if has_more else ".")
    if runs := evidence.of(recipe):
        run = _failure(evidence, recipe) or runs[-1]
        summary += f" The closest, {show_changes(recipe, evidence.start)}, {run.told(evidence.reference)}."
    return Verdict(
        "not-recovered",
        recipe,
        summary,
        cautions=tuple(no_effect(evidence, recipe)),
        ruled_out=tuple(ruled_out(evidence)),
        next_steps=tuple(_next_steps(evidence, recipe, has_more=has_more)),
    )


def verdict(evidence: Evidence) -> Verdict:
    confirmed = (recipe for recipe in evidence.contenders if evidence.ruling(recipe) is Ruling.CONFIRMED)
    recipe = next(confirmed, evidence.leader)
    return _not_recovered(evidence) if recipe is None else _met(evidence, recipe)
