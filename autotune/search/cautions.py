"""What a user should know before committing a recipe, even one that is confirmed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

from autotune.search.curves import are_identical, overflow_share
from autotune.search.evidence import Evidence
from autotune.search.knobs import FULL_PRECISION, SCALING
from autotune.search.readings import Reading
from autotune.search.rule import deviation_of
from autotune.search.shrink import shrink
from autotune.values.recipe import AMP_LEVEL, FP32_OPS, LR, Recipe, show_value
from autotune.values.trial import is_timed_well, step_seconds_of

_NOTICEABLY_SLOWER = 1.1
_COMPARED = 60  # trials; the first ones vary one knob at a time


def ignored_knobs(evidence: Evidence) -> dict[str, tuple[Reading, Reading]]:
    """Knobs that never changed a curve, each with a pair of runs that differ in it alone."""
    pairs: dict[str, list[tuple[Reading, Reading]]] = defaultdict(list)
    for a, b in combinations([run for run in evidence.readings[:_COMPARED] if len(run.outcome.curve.loss) > 2], 2):
        differing = list(a.recipe.changes_from(b.recipe))
        if AMP_LEVEL in differing:  # the control also changes the scale, and any amp level should show in the digits
            differing = [knob for knob in differing if knob not in SCALING]
        # Scaling by a power of two is exact, and so is an op that is in fp32 already.
        may_be_exact = set(differing) <= {*SCALING, FP32_OPS} and (
            not a.failed or a.recipe.get(AMP_LEVEL) in FULL_PRECISION
        )
        if len(differing) == 1 and a.plan.seed == b.plan.seed and not may_be_exact:
            pairs[differing[0]].append((a, b))
    same = {k: v for k, v in pairs.items() if all(are_identical(a.outcome.curve, b.outcome.curve) for a, b in v)}
    return {knob: found[0] for knob, found in same.items()}


def no_effect(evidence: Evidence, recipe: Recipe) -> Iterator[str]:
    ignored = ignored_knobs(evidence)
    if evidence.contenders:
        ignored = {knob: pair for knob, pair in ignored.items() if recipe.get(knob) == evidence.start.get(knob)}
    pairs = [
        f"{knob} ({show_value(a.recipe.get(knob))} in {a.name}, {show_value(b.recipe.get(knob))} in {b.name})"
        for knob, (a, b) in ignored.items()
    ]
    if pairs:
        yield (
            f"Changing {', '.join(pairs)} had no effect: the curve stayed the same. "
            f"Check that the trainer reads {'it' if len(pairs) == 1 else 'them'}."
        )


def _ignores_its_seed(runs: list[Reading]) -> bool:
    return len(runs) > 1 and all(are_identical(runs[0].outcome.curve, run.outcome.curve) for run in runs[1:])


def cautions(evidence: Evidence, recipe: Recipe) -> Iterator[str]:
    changes, start = recipe.changes_from(evidence.start), evidence.start
    if evidence.overflows_mostly(recipe):
        share = max(overflow_share(run.outcome.curve) or 0 for run in evidence.of(recipe) if not run.failed)
        yield (
            f"The recipe overflows on most steps ({share:.0%}). It trains through them here, "
            "but may not on a chip that turns an overflow into NaN."
        )
    if LR in changes:
        yield (
            f"The LR is {show_value(recipe[LR])}, not your {show_value(start.get(LR))}. If the reference trained with "
            "yours, this is a workaround and not a faithful port: compare the global batch and the gradient scaling."
        )
    if AMP_LEVEL in changes and recipe[AMP_LEVEL] in FULL_PRECISION:
        yield f"{recipe[AMP_LEVEL]} gives up mixed precision. Nothing faster in the search space was found to recover."
    before, after = step_seconds_of(evidence.history, start), step_seconds_of(evidence.history, recipe)
    if before and after and after > before * _NOTICEABLY_SLOWER and is_timed_well(evidence.history, start):
        yield f"A step takes {after / before - 1:.0%} longer than with your config ({after:.3g} s, not {before:.3g} s)."
    if changes and not evidence.running and next(shrink(evidence, recipe), None):
        yield "Shrinking gave way to confirmation, so a smaller change may exist. Raise the budget and run again."
    scores = [run.miss for run in evidence.confirming(recipe)]
    if len(scores) > 1 and (deviation := deviation_of(scores)) > 1:
        yield (
            f"The seeds differ by more than the tolerance (standard deviation "
            f"{deviation * evidence.reference.tolerance:.3g}), so a single run may well miss it."
        )
    if evidence.knobs.wants_probe and changes:
        yield "fp32_ops is auto, but no trial reported a probe, so no module was tried. Apply the recipe with the kit."
    if evidence.same_seed:
        yield "With `take: curve` every run uses your own seed, so the result holds for that seed, not for fresh ones."
    elif _ignores_its_seed(evidence.confirming(recipe)):
        yield (
            "The seed had no effect: the confirming runs gave the same curve to the last digit, so they show only that "
            "this one run repeats. Check that the trainer reads the seed."
        )
    yield from no_effect(evidence, recipe)
