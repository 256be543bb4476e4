"""What a user should know before committing a recipe, even one that is confirmed."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean

from autotune import audit
from autotune.audit.facts import TrainedRun
from autotune.core.recipe import AMP_LEVEL, FP32_OPS, FULL_PRECISION, Recipe, show_changes, show_value
from autotune.core.trial import is_timed_well, step_seconds_of
from autotune.search.assessment import Status
from autotune.search.curve_checks import overflow_share
from autotune.search.noninferiority import CONFIDENCE, Confirmation, deviation_of
from autotune.search.space import SCALING
from autotune.search.stages.shrink import shrink
from autotune.search.state import State

_NOTICEABLY_SLOWER = 1.1


def ignored_knobs(state: State) -> dict[str, tuple[TrainedRun, TrainedRun]]:
    """Each with a pair of runs that differ in it alone, and should have differed in their curves."""

    def may_be_exact(knob: str, run: TrainedRun) -> bool:
        """Scaling by a power of two is exact, and so is pinning an op that is in fp32 already."""
        is_sound = state.problem.reference.is_met_by(run.outcome.metric)
        return knob in (*SCALING, FP32_OPS) and (is_sound or run.plan.recipe.get(AMP_LEVEL) in FULL_PRECISION)

    ignored = audit.ignored_knobs(audit.Facts(state.problem, state.history))
    return {knob: pair for knob, pair in ignored.items() if not may_be_exact(knob, pair[0])}


def no_effect(state: State, recipe: Recipe) -> Iterator[str]:
    ignored = ignored_knobs(state)
    if state.ranking.candidates:
        ignored = {knob: pair for knob, pair in ignored.items() if recipe.get(knob) == state.start.get(knob)}
    pairs = [
        f"{knob} ({show_value(a.plan.recipe.get(knob))} in {a.name}, {show_value(b.plan.recipe.get(knob))} in {b.name})"
        for knob, (a, b) in ignored.items()
    ]
    if pairs:
        yield (
            f"Changing {', '.join(pairs)} had no effect: the curve stayed the same. "
            f"Check that the trainer reads {'it' if len(pairs) == 1 else 'them'}."
        )


def unjudged(state: State) -> Iterator[tuple[Recipe, str, str]]:
    """Each recipe whose trial gave no result, with the words for that and how to retry it."""
    for recipe, number in state.runs.cancelled_by_user.items():
        if state.assessment.status(recipe) is Status.UNKNOWN:
            yield recipe, f"was cancelled by hand (trial {number})", "Run the same command again to retry it."
    for (recipe, _), trial in state.runs.crashed_once.items():
        if state.assessment.is_open(recipe):
            yield recipe, f"crashed once (trial {trial.number})", "Raise the budget and run again to repeat it."


def _smaller_but_unconfirmed(state: State, recipe: Recipe) -> Iterator[str]:
    for other in state.ranking.candidates:
        is_undecided = state.assessment.confirmation(other) is Confirmation.UNDECIDED
        if is_undecided and state.space.size(other) < state.space.size(recipe):
            scores = [run.outcome.metric or 0 for run in state.runs.confirming(other)]
            yield (
                f"A smaller change, {show_changes(other, state.start)}, was within the tolerance on average "
                f"({fmean(scores):.4g} on {len(scores)} seeds), but not with {CONFIDENCE:.0%} confidence. "
                "If that is close enough, widen reference.tolerance and run again: the trials are kept."
            )


def cautions(state: State, recipe: Recipe) -> Iterator[str]:
    changes, start = recipe.changes_from(state.start), state.start
    if state.runs.overflows_mostly(recipe):
        share = max(overflow_share(run.outcome.curve) or 0 for run in state.runs.of(recipe) if not run.failed)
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
    scores = [run.shortfall for run in state.runs.confirming(recipe)]
    if len(scores) > 1 and (deviation := deviation_of(scores)) > 1:
        yield (
            f"The seeds differ by more than the tolerance (standard deviation "
            f"{deviation * state.problem.reference.tolerance:.3g}), so a single run may well miss it."
        )
    if state.space.wants_probe and changes:
        yield "fp32_ops is auto, but no trial reported a probe, so no module was tried. Set trial.attach."
    if state.problem.same_seed:
        yield "With `take: curve` every run uses your own seed, so the result holds for that seed, not for fresh ones."
    yield from no_effect(state, recipe)
