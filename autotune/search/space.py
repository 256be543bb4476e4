"""What the search knows about knobs: their roles, their values, and which of two recipes is the smaller change."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from autotune.core.problem import Problem
from autotune.core.recipe import (
    AMP_LEVEL,
    DROP_OVERFLOW,
    DYNAMIC,
    FP32_OPS,
    FULL_PRECISION,
    LOSS_SCALE,
    LOSS_SCALE_START,
    LOSS_SCALE_WINDOW,
    LR,
    LR_FACTOR,
    WARMUP,
    Recipe,
    Value,
    number,
)
from autotune.core.space import Choices, Dimension, Range, Subset, names_in
from autotune.core.trial import History
from autotune.search.repeated_modules import repeated_modules

SPEED = (AMP_LEVEL, FP32_OPS)
SCALING = (LOSS_SCALE, LOSS_SCALE_START, LOSS_SCALE_WINDOW, DROP_OVERFLOW)


class Size(NamedTuple):
    """How large a change a recipe is. Sizes compare field by field, in this order."""

    safer_levels: float
    fp32_ops: int
    changed_knobs: int
    schedule_knobs: int
    list_entries: int

    @property
    def slowdown(self) -> tuple[float, int]:
        """The part that costs speed."""
        return self.safer_levels, self.fp32_ops


def _grid(span: Range) -> tuple[Value, ...]:
    """Round numbers across a range: 1, 2, 5, 10... on a log scale, else eighths."""
    if span.log:
        decades = range(math.floor(math.log10(span.low)), math.ceil(math.log10(span.high)) + 1)
        inner = [float(f"{digit}e{decade}") for decade in decades for digit in (1, 2, 5)]
    if not span.log or span.high < 10 * span.low:
        inner = [float(f"{span.low + (span.high - span.low) * i / 8:.3g}") for i in range(1, 8)]
    points = sorted({span.low, span.high, *(point for point in inner if span.low < point < span.high)})
    return tuple(dict.fromkeys(map(round, points))) if span.integer else tuple(points)


class SearchSpace:
    """The search space, with the probe's candidates filled in."""

    def __init__(self, problem: Problem, history: History) -> None:
        self.start, self._forbids, self.cures = problem.start, problem.forbids, problem.cures
        self.probes = [t.outcome.probe for t in history if t.outcome and t.outcome.probe]
        self.probe = next(iter(self.probes), None)
        self.dimensions: dict[str, Dimension] = dict(problem.space)
        self._subset = Subset(())
        self._hyperparameters: dict[Recipe, Recipe] = {}
        if isinstance(subset := self.dimensions.get(FP32_OPS), Subset):
            probed = [suspect.name for suspect in self.probe.ranking] if self.probe and subset.auto else []
            self.dimensions[FP32_OPS] = self._subset = Subset(
                tuple(dict.fromkeys([*subset.subset_of, *probed])), subset.auto
            )
        self.wants_probe = self._subset.auto and self.probe is None
        own = set(names_in(self.start.get(FP32_OPS)))
        self.candidates = tuple(name for name in self._subset.subset_of if not own & {name, *self.parents(name)})
        self.lr = LR_FACTOR if LR_FACTOR in self.dimensions and LR not in self.dimensions else LR
        self.schedule = {self.lr, WARMUP}
        self.unfamiliar = tuple(knob for knob in self.dimensions if knob not in (*SPEED, *SCALING, *self.schedule))

    def allows(self, recipe: Recipe) -> bool:
        return recipe == self.start or self._forbids(recipe) is None

    def mended(self, recipe: Recipe) -> Recipe:
        """Some scaling policies are allowed only with the matching treatment of overflows."""
        variants = (recipe | {DROP_OVERFLOW: value} for value in self.values(DROP_OVERFLOW))
        return recipe if self.allows(recipe) else next(filter(self.allows, variants), recipe)

    def values(self, knob: str) -> tuple[Value, ...]:
        """The values that are worth trying one by one."""
        dimension = self.dimensions.get(knob)
        if isinstance(dimension, Range):
            return _grid(dimension)
        if isinstance(dimension, Subset):
            names = dimension.subset_of
            return tuple(dimension.added_to(self.start.get(knob), part) for part in (names, *([n] for n in names)))
        return dimension.choices if dimension else ()

    def numbers(self, knob: str) -> list[float]:
        """Those of the knob's values that are numbers, in ascending order."""
        return sorted(v for v in self.values(knob) if isinstance(v, int | float) and not isinstance(v, bool))

    def nearest_scale(self, wanted: float) -> float | None:
        scales = (scale for scale in self.numbers(LOSS_SCALE) if scale > 0 and wanted > 0)
        return min(scales, key=lambda scale: abs(math.log(scale / wanted)), default=None)

    def offers(self, recipe: Recipe) -> bool:
        """Whether each value is the user's own or lies in the space, which may have been edited since the trial."""
        return all(self._holds(knob, value) for knob, value in recipe.changes_from(self.start).items())

    def _holds(self, knob: str, value: Value) -> bool:
        dimension, own = self.dimensions.get(knob), self.start.get(knob)
        if any((knob, value) in cure.changes.items() for cure in self.cures):
            return True
        if isinstance(dimension, Subset):
            kept, offered = set(names_in(own)), {*dimension.subset_of, *self.patterns}
            return isinstance(value, tuple) and kept <= set(names_in(value)) <= kept | offered
        if isinstance(dimension, Range):
            return (x := number(value)) is not None and dimension.low <= x <= dimension.high
        return dimension is not None and value in dimension.choices

    @cached_property
    def levels(self) -> tuple[Value, ...]:
        """The user's amp level, then each safer one."""
        own, listed = self.start.get(AMP_LEVEL), self.values(AMP_LEVEL)
        ladder = list(dict.fromkeys([*listed, own]))
        if all(re.fullmatch("O[0-3]", str(level)) for level in listed):
            ladder.sort(key=lambda level: str(level) if re.fullmatch("O[0-3]", str(level)) else "Z")
        elif own in FULL_PRECISION:
            return (own,)
        return tuple(reversed(ladder[: ladder.index(own) + 1]))

    @staticmethod
    def parents(name: str) -> list[str]:
        return [name[:i] for i, letter in enumerate(name) if letter == "."]

    @cached_property
    def patterns(self) -> dict[str, list[str]]:
        """Each pins the same module in every repeated block."""
        return repeated_modules(self.probe.ranking) if self.probe and self._subset.auto else {}

    @cached_property
    def _families(self) -> dict[str, set[str]]:
        families = {name: {name} for name in self.candidates}
        for name in self.candidates:
            for parent in families.keys() & self.parents(name):
                families[parent].add(name)
        return families | {
            pattern: set().union(*(families.get(path, ()) for path in paths))
            for pattern, paths in self.patterns.items()
        }

    def covered(self, recipe: Recipe) -> set[str]:
        """The candidates that a recipe keeps in fp32: pinning a module pins all that is inside it."""
        return set().union(*(self._families.get(name, ()) for name in names_in(recipe.get(FP32_OPS))))

    def pinning(self, recipe: Recipe, names: Iterable[str]) -> Recipe:
        """The recipe with the user's own pins and these."""
        if not self.candidates:
            return recipe
        chosen = set(names)
        outermost = [name for name in chosen if chosen.isdisjoint(self.parents(name))]
        offered = Subset((*self._subset.subset_of, *self.patterns))
        return recipe | {FP32_OPS: offered.added_to(self.start.get(FP32_OPS), outermost)}

    def fully_pinned(self, recipe: Recipe) -> Recipe:
        """The recipe with the longest list of fp32 ops on offer. Pins change nothing in full precision."""
        pinned = self.pinning(recipe, self.candidates)
        if isinstance(lists := self.dimensions.get(FP32_OPS), Choices):
            pinned = recipe | {FP32_OPS: max(lists.choices, key=lambda ops: len(names_in(ops)))}
        return recipe if recipe.get(AMP_LEVEL) in FULL_PRECISION or not self.allows(pinned) else pinned

    def cured(self, recipe: Recipe) -> Recipe:
        """The recipe with the cure of every known pitfall."""
        return recipe | {knob: value for cure in self.cures for knob, value in cure.changes.items()}

    def is_safest(self, recipe: Recipe) -> bool:
        """Whether the space offers no safer precision than the recipe's."""
        return recipe.get(AMP_LEVEL) == self.levels[-1] and self.fully_pinned(recipe) == recipe

    def restored(self, recipe: Recipe, *knobs: str) -> Recipe:
        """The recipe with the user's own values for these knobs."""
        kept = (knob for knob in recipe if knob in self.start or knob not in knobs)
        return Recipe({knob: (self.start if knob in knobs else recipe)[knob] for knob in kept})

    def hyperparameters(self, recipe: Recipe) -> Recipe:
        """All but precision and loss scaling. Recipes that share them would train alike in exact arithmetic."""
        if recipe not in self._hyperparameters:
            self._hyperparameters[recipe] = self.restored(recipe, *SPEED, *SCALING)
        return self._hyperparameters[recipe]

    def with_dynamic_scale(self, recipe: Recipe) -> Recipe:
        """The recipe with a dynamic scale, if there is one: it suits whichever ops stay in half precision."""
        dynamic = self.mended(recipe | {LOSS_SCALE: DYNAMIC})
        return dynamic if DYNAMIC in self.values(LOSS_SCALE) and self.allows(dynamic) else recipe

    def size(self, recipe: Recipe) -> Size:
        level, changes = recipe.get(AMP_LEVEL), recipe.changes_from(self.start)
        safer = self.levels.index(level) if level in self.levels else 0.5  # a faster level is a change all the same
        listed = isinstance(self.dimensions.get(FP32_OPS), Choices) and FP32_OPS in changes
        ops = max(1, len(names_in(recipe.get(FP32_OPS)))) if listed else len(self.covered(recipe))
        entries = sum(len(value) for value in changes.values() if isinstance(value, tuple))
        return Size(safer, ops, len(changes), len(changes.keys() & self.schedule), entries)
