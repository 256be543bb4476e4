"""The control run: the safest precision on the user's schedule. It tells which of the two is at fault."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.search.curves import are_identical
from autotune.search.evidence import Evidence
from autotune.search.knobs import FULL_PRECISION
from autotune.search.readings import Result
from autotune.values.recipe import AMP_LEVEL, FP32_OPS, Recipe
from autotune.values.space import Choices


def _safest_first(evidence: Evidence) -> Iterator[Recipe]:
    knobs, start = evidence.knobs, evidence.start
    for level in reversed(knobs.levels):
        plain = start | {AMP_LEVEL: level} if AMP_LEVEL in start else start
        pinned = knobs.pinning(plain, knobs.candidates)
        if isinstance(lists := knobs.space.get(FP32_OPS), Choices):
            pinned = plain | {FP32_OPS: max(lists.choices, key=lambda ops: len(ops) if isinstance(ops, tuple) else 0)}
        recipe = plain if level in FULL_PRECISION or not knobs.allows(pinned) else pinned
        if recipe != start:
            scaled = knobs.forgiving(recipe)
            refused = any(run.result is Result.INVALID for run in evidence.of(knobs.forgiving(start)))
            yield from [recipe] if refused else [scaled, recipe]


def changed_nothing(evidence: Evidence, recipe: Recipe) -> bool:
    """Whether it failed with the very curve of the user's config, as it would if the trainer ignored the change."""
    pairs = ((a, b) for a in evidence.of(recipe) for b in evidence.of(evidence.start) if a.failed)
    return any(are_identical(a.outcome.curve, b.outcome.curve) for a, b in pairs)


def control(evidence: Evidence) -> Recipe | None:
    """The safest recipe that the trainer can run; None if the space offers nothing safer than the user's config."""
    usable = [recipe for recipe in _safest_first(evidence) if evidence.may_run(recipe)]
    if usable and changed_nothing(evidence, usable[0]):
        own_level = (r for r in usable if r.get(AMP_LEVEL) == evidence.start.get(AMP_LEVEL))
        return next((r for r in own_level if not changed_nothing(evidence, r)), usable[0])
    return usable[0] if usable else None
