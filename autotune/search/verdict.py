"""The answer, with the evidence for each part of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from autotune.core.decisions import Change, Verdict
from autotune.core.problem import Problem
from autotune.core.recipe import (
    AMP_LEVEL,
    CPU_OPS,
    FP32_OPS,
    FULL_PRECISION,
    LOSS_SCALE,
    OVERFLOW_MODE,
    SEED,
    SWITCHES,
    Recipe,
    show_changes,
    show_value,
)
from autotune.core.space import names_in
from autotune.core.trial import is_timed_well, step_seconds_of
from autotune.search.confirmation import CONFIDENCE, FEWEST_RUNS, Confirmation, bound
from autotune.search.observations import Observation
from autotune.search.ruled_out import diagnosed, no_effect, recipe_results, ruled_out, unjudged, unmet
from autotune.search.space import SPEED, SearchSpace
from autotune.search.stages.shrink import safer_failure, shrink
from autotune.search.state import State, Status

_NOTICEABLY_SLOWER = 1.1
_FAULTS_SHOWN = 3


def _action(space: SearchSpace, recipe: Recipe, knob: str) -> str:
    """The change in a user's words. Empty where the knob's own name says it all."""
    value = recipe[knob]
    added = ", ".join(name for name in names_in(value) if name not in names_in(space.start.get(knob)))
    if knob == AMP_LEVEL and value in FULL_PRECISION:
        return "train in fp32"
    has_half_weights = space.start.get(knob) == "O3" or space.loses_updates
    if knob == AMP_LEVEL and value == "O1" and (has_half_weights or (space.observed and space.observed.half_weights)):
        return "keep fp32 master weights"
    return {
        FP32_OPS: "keep fp32 master weights" if space.loses_updates else f"run {added} in fp32",
        CPU_OPS: f"run {added} on the CPU",
        SWITCHES: f"switch to {added}",
        LOSS_SCALE: f"scale the loss {'dynamically' if isinstance(value, str) else f'by {show_value(value)}'}",
    }.get(knob, "")


def _probes_evidence(space: SearchSpace, recipe: Recipe, knob: str) -> str:
    pinned = space.covered(recipe)
    for probe in space.probes:
        is_fix = knob in (probe.fix or ()) or (knob == AMP_LEVEL and space.loses_updates)
        blamed = [s for s in probe.ranking if s.score >= 1 and (is_fix or (knob == FP32_OPS and s.name in pinned))]
        if knob == LOSS_SCALE and probe.needed_scale:
            return f" The probe found that the gradients need a scale of about {probe.needed_scale:g}."
        if blamed:
            return f" The probe, on {blamed[0].line or blamed[0].name}: {blamed[0].evidence.rstrip('.')}."
    return ""


def _change(state: State, recipe: Recipe, knob: str) -> Change:
    reference = state.problem.reference
    before, without = state.start.get(knob), state.space.restored(recipe, knob)
    scaled = state.space.with_dynamic_scale(without) if knob in SPEED else None
    witnesses = (
        (without, "Without it, the run"),
        (safer_failure(state, without), "Without it, even the safest precision"),
        (scaled, "Without it, even with a dynamic scale, the run"),
        (state.start, "It is part of the cure, and was not tested alone. Your config"),
    )
    why, trials = "It is part of the recipe that passed, and was not tested alone.", []
    for witness, subject in witnesses:
        if run := state.failure(witness):
            why, trials = f"{subject} {run.describe(reference)}.", [run.number]
            break
    if not state.space.allows(without):
        why, trials = f"The rest of the recipe requires it: {state.problem.forbids(without)}", []
    elif state.status(without) is Status.PASSED:
        run = next(run for run in state.runs.of(without) if run.is_full_run)
        why, trials = f"Without it, the run {run.describe(reference)}: too close to confirm.", [run.number]
    why += "".join(
        f" It cures a known pitfall: {cure.reason.rstrip('.')}." for cure in state.space.cures if knob in cure.changes
    )
    why += _probes_evidence(state.space, recipe, knob)
    ours = tuple(number for number in trials if number >= 0)
    return Change(knob, before, recipe[knob], why, ours, _action(state.space, recipe, knob))


def _smaller_but_unconfirmed(state: State, recipe: Recipe) -> Iterator[str]:
    for other in state.candidates:
        is_undecided = state.confirmation(other) is Confirmation.UNDECIDED
        if is_undecided and state.space.size(other) < state.space.size(recipe):
            scores = [run.outcome.metric or 0 for run in state.confirming(other).full]
            yield (
                f"A smaller change, {show_changes(other, state.start)}, was within the tolerance on average "
                f"({fmean(scores):.4g} on {len(scores)} seeds), but too narrowly to be sure. "
                "If that is close enough, widen reference.tolerance and run again: the trials are kept."
            )


def remaining_faults(state: State, recipe: Recipe) -> Iterator[str]:
    """What the probe finds wrong in the recipe's own runs, though the score may not show it."""
    probes = [run.outcome.probe for run in state.runs.of(recipe) if run.outcome.probe in state.space.faults]
    suspects = {suspect.name: suspect for probe in probes if probe for suspect in probe.suspects}
    for suspect in list(suspects.values())[:_FAULTS_SHOWN]:
        saved = f" Its inputs are in {suspect.inputs}." if suspect.inputs else ""
        yield f"The probe still finds a fault on {suspect.line or suspect.name}: {suspect.evidence.rstrip('.')}.{saved}"
    for scale in [probe.needed_scale for probe in probes if probe and probe.needed_scale][:1]:
        yield f"The probe still finds that the gradients need a scale of about {scale:g}."


def _cautions(state: State, recipe: Recipe) -> Iterator[str]:
    changes, start = recipe.changes_from(state.start), state.start
    yield from remaining_faults(state, recipe)
    if state.runs.overflows_mostly(recipe):
        share = max(run.overflow_share or 0 for run in state.runs.of(recipe) if not run.failed)
        yield (
            f"The recipe overflows on most steps ({share:.0%}). It trains through them here, "
            "but may not on a chip that turns an overflow into NaN."
        )
    if (lr := state.space.lr) in changes:
        yield (
            f"{lr} is {show_value(recipe[lr])}, not your {show_value(start.get(lr))}. If the reference trained with "
            "your LR, this is a workaround and not a faithful port: compare the global batch and the gradient scaling."
        )
    if AMP_LEVEL in changes and recipe[AMP_LEVEL] in FULL_PRECISION:
        yield f"{recipe[AMP_LEVEL]} gives up mixed precision. Nothing faster in the search space was confirmed."
    before, after = step_seconds_of(state.history, start), step_seconds_of(state.history, recipe)
    if before and after and after > before * _NOTICEABLY_SLOWER and is_timed_well(state.history, start):
        yield f"A step takes {after / before - 1:.0%} longer than with your config ({after:.3g} s, not {before:.3g} s)."
    if changes and not state.runs.running and next(shrink(state, recipe), None):
        yield "Shrinking gave way to confirmation, so a smaller change may exist. Raise the budget and run again."
    yield from _smaller_but_unconfirmed(state, recipe)
    for other, what, retry in unjudged(state):
        if state.space.size(other) < state.space.size(recipe):
            yield f"A smaller change is not ruled out: {show_changes(other, start)} {what}. {retry}"
    if state.space.wants_probe and changes:
        yield "fp32_ops is auto, but no trial reported a probe, so no module was tried. Set trial.attach."
    if changes.get(OVERFLOW_MODE) == "SATURATION_MODE":
        yield (
            "SATURATION_MODE hides an overflow and does not cure it: infinity becomes the largest number, and NaN 0. "
            "Run `autotune probe` to find the line that overflows."
        )
    if changes and (runs := state.runs.of(start)) and all(run.was_stopped_by_probe for run in runs):
        yield f"Your config was not run to its end, so its score is unknown. {runs[0].outcome.reason}"
    yield from no_effect(state, recipe)
    yield from diagnosed(state)


def _scores(problem: Problem, runs: list[Observation]) -> str:
    reference, mean = problem.reference, fmean(run.outcome.metric or 0.0 for run in runs)
    if reference.take == "curve":
        return f"a mean loss error of {mean:.3g}, with a tolerance of {reference.tolerance:.3g}"
    return f"{reference.metric} {mean:.5g} against {reference.value:.5g}, with a tolerance of {reference.tolerance:.5g}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _what_would_settle_it(state: State, recipe: Recipe) -> tuple[str, tuple[str, ...]]:
    asked, seen = state.problem.full_confirming_runs, state.confirming(recipe)
    if not state.problem.can_confirm:
        return "there is no seed knob", ("Bind `seed` under trial.knobs, or put {seed} in the command, and run again.",)
    if asked < FEWEST_RUNS:
        return f"confirm.runs is {asked}", (f"Raise confirm.runs to {FEWEST_RUNS} and run again: the study continues.",)
    worst = bound(state.problem.reference, [run.shortfall for run in seen.full], seen.confidence) if seen.full else 0
    if len(seen.full) < seen.fewest or worst <= 1:
        more = _count(max(1, seen.full_left + seen.short_left), "trial")
        return "the budget ran out", (f"Raise the budget by {more} and run again.",)
    worst *= state.problem.reference.tolerance
    limit = "the budget" if seen.result is Confirmation.OPEN else "confirm.runs"
    return f"the seeds differ so much that the shortfall could be {worst:.3g}", (
        f"Raise {limit} and run again, for more seeds.",
        f"Give more reference runs, or accept a tolerance of {worst * 1.01:.3g}.",
    )


def _confirmed(state: State, recipe: Recipe) -> tuple[str, str]:
    """What was run, to follow the recipe as its subject; and what that can and cannot rule out."""
    problem, seen = state.problem, state.confirming(recipe)
    runs = _count(len(seen.full), "repeat" if problem.same_seed else "fresh seed")
    missed = sum(run.failed for run in seen.full)
    met = f"on average over {runs}, of which {missed} missed it" if missed else f"on {runs}"
    summary = f"met the reference {met}{' in full' * bool(seen.short)}: {_scores(problem, seen.full)}."
    if recipe == state.start and len(seen.full) < FEWEST_RUNS:
        summary += " Its first run, on your own seed, met it too."
    scope = f"The shortfall is within the tolerance with {CONFIDENCE:.0%} confidence"
    scope += ", if the recipe's seeds differ no more than the reference's." if len(seen.full) < FEWEST_RUNS else "."
    seeds = len(seen.full) + len(seen.short) + (recipe == state.start)
    if seen.short:
        step = min(run.step for run in seen.short)
        summary += f" {_count(len(seen.short), 'more fresh seed')} showed nothing wrong up to step {step}."
        if len(seen.full) < FEWEST_RUNS:
            summary += f" The fault had shown by step {seen.fault_step}, and the probe found none in these runs."
        scope += f" A collapse after step {step} was looked for on only {_count(len(seen.full), 'seed')}"
        scope += ", and is not ruled out on others."
    if problem.same_seed:
        return summary, f"{scope} Every run used your own seed, so nothing is known of other seeds."
    if SEED in problem.attached:
        scope += " Each seed named here is attach's shift of the script's own seeds, and no value for its flag."
    chance = (5 / 6) ** seeds
    scope += f" A recipe that collapses on one seed in six would get this far {chance:.0%} of the time or more."
    return summary, f"{scope} Set confirm.runs for more full runs."


def _met(state: State, recipe: Recipe) -> Verdict:
    seen, notes = state.confirming(recipe), tuple(_cautions(state, recipe))
    changes = tuple(_change(state, recipe, knob) for knob in recipe.changes_from(state.start))
    subject = "The recipe" if changes else "Your config, unchanged,"
    full, short = (tuple(run.number for run in runs) for runs in (seen.full, seen.short))
    facts = Verdict("recovered", recipe, "", changes, full, notes, short_confirming=short)
    if seen.result is Confirmation.CONFIRMED:
        summary, scope = _confirmed(state, recipe)
        model = max((run.number for run in seen.full if not run.failed), default=None)
        return replace(facts, summary=f"{subject} {summary}", scope=scope, model_trial=model)
    reason, steps = _what_would_settle_it(state, recipe)
    scores = _scores(state.problem, [run for run in state.runs.of(recipe) if run.is_full_run])
    summary = f"{subject} met the reference ({scores}), but is not confirmed: {reason}."
    return replace(facts, kind="inconclusive", summary=summary, ruled_out=tuple(ruled_out(state)), next_steps=steps)


def verdict(state: State) -> Verdict:
    confirmed = (r for r in state.candidates if state.confirmation(r) is Confirmation.CONFIRMED)
    recipe = next(confirmed, state.leader)
    return replace(unmet(state) if recipe is None else _met(state, recipe), recipes=tuple(recipe_results(state)))
