"""What the search knows about knobs: their roles, their values, and which of two recipes is the smaller change."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from autotune.core.attach import parse_pin
from autotune.core.probe import Suspect
from autotune.core.problem import Cure, Problem
from autotune.core.recipe import (
    AMP_LEVEL,
    CPU_OPS,
    DROP_OVERFLOW,
    DYNAMIC,
    FP32_OPS,
    FULL_PRECISION,
    LOSS_SCALE,
    LOSS_SCALE_START,
    LOSS_SCALE_WINDOW,
    LR,
    LR_FACTOR,
    OVERFLOW_MODE,
    SWITCHES,
    WARMUP,
    Recipe,
    Value,
    number,
)
from autotune.core.space import Choices, Dimension, Range, Subset, names_in
from autotune.core.trial import History

SPEED = (AMP_LEVEL, FP32_OPS)
DYNAMIC_SETTINGS = (LOSS_SCALE_START, LOSS_SCALE_WINDOW)
SCALING = (LOSS_SCALE, *DYNAMIC_SETTINGS, DROP_OVERFLOW)
ARITHMETIC = {*SPEED, *SCALING, CPU_OPS, SWITCHES}  # The probe can see what these knobs do.
_WIDE_RANGE = ("bf16", "bfloat16", "fp32", "float32")  # Nothing overflows in these that a loss scale could cure.
_MOST_LOST = 0.3  # of the updates
_BLOCK_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class Size(NamedTuple):
    """How large a change a recipe is. Sizes compare field by field, in this order."""

    safer_levels: float
    cpu_ops: int
    fp32_ops: int
    changed_knobs: int
    schedule_knobs: int
    list_entries: int

    @property
    def slowdown(self) -> tuple[float, int, int]:
        """The part that costs speed."""
        return self.safer_levels, self.cpu_ops, self.fp32_ops


def _grid(span: Range) -> tuple[Value, ...]:
    """Round numbers across a range: 1, 2, 5, 10... on a log scale, else eighths."""
    if span.log:
        decades = range(math.floor(math.log10(span.low)), math.ceil(math.log10(span.high)) + 1)
        inner = [float(f"{digit}e{decade}") for decade in decades for digit in (1, 2, 5)]
    if not span.log or span.high < 10 * span.low:
        inner = [float(f"{span.low + (span.high - span.low) * i / 8:.3g}") for i in range(1, 8)]
    points = sorted({span.low, span.high, *(point for point in inner if span.low < point < span.high)})
    return tuple(dict.fromkeys(map(round, points))) if span.integer else tuple(points)


def nearest(points: Iterable[float], target: float) -> float:
    """The point that is the smallest factor away."""
    return min(points, key=lambda point: abs(math.log(point / target)))


def pattern_of(path: str) -> str:
    return _BLOCK_INDEX.sub("*", path, count=1)


def repeated_modules(modules: Sequence[Suspect]) -> dict[str, list[str]]:
    """Paths by their pattern, where it stands for several modules of one class and for nothing else."""
    groups = defaultdict(list)
    for module in modules:
        groups[pattern_of(module.name)].append(module)

    def is_exact(pattern: str, group: list[Suspect]) -> bool:
        inside = tuple(f"{module.name}." for module in group)  # A star also matches dots.
        matched = (module.name for module in modules if fnmatchcase(module.name, pattern))
        return len({m.module_class for m in group}) == 1 and all(f"{path}.".startswith(inside) for path in matched)

    return {p: [m.name for m in group] for p, group in groups.items() if len(group) > 1 and is_exact(p, group)}


class SearchSpace:
    """The search space, with the probe's candidates filled in, and without the knobs that cannot help."""

    def __init__(self, problem: Problem, history: History) -> None:
        self.start, self._problem = problem.start, problem
        outcomes = [trial.outcome for trial in history if trial.outcome]
        pitfalls = {why: fix for outcome in outcomes if outcome.attach for why, fix in outcome.attach.pitfalls.items()}
        self.cures = (*problem.cures, *(Cure(fix, why) for why, fix in pitfalls.items()))
        self.diagnostics = {self.start | {SWITCHES: [each.switch]}: each for each in problem.diagnostics}

        self.probes = [outcome.probe for outcome in outcomes if outcome.probe and not outcome.probe.is_prediction]
        self.faults = [probe for probe in self.probes if probe.has_fault or probe.fix]
        self.fixes = [probe.fix for probe in self.faults if probe.fix]
        self.suspects = [suspect for probe in self.faults for suspect in probe.suspects]
        self.kernels = [suspect for suspect in self.suspects if suspect.kind == "kernel"]
        self.needed_scale = next((probe.needed_scale for probe in self.faults if probe.needed_scale), None)
        self.loses_updates = any((p.lost_updates or 0) > _MOST_LOST and p in self.faults for p in self.probes[:1])
        self.observed = next((o.attach.observed for o in outcomes if o.attach and o.attach.observed), None)

        level = self.start.get(AMP_LEVEL)
        seen = self.observed and ("fp32" if level in FULL_PRECISION else self.observed.amp_dtype)
        self.dtype = seen or problem.dtype or level
        for_overflows = [] if self.needed_scale else [*SCALING, OVERFLOW_MODE]
        self.idle = [knob for knob in for_overflows if self.dtype in _WIDE_RANGE and knob in problem.space]
        self.dimensions = {k: self._with_probed(k, d) for k, d in problem.space.items() if k not in self.idle}
        self.lr = LR_FACTOR if LR_FACTOR in self.dimensions and LR not in self.dimensions else LR
        self.schedule = {self.lr, WARMUP}
        self.unfamiliar = tuple(knob for knob in self.dimensions if knob not in (*SPEED, *SCALING, *self.schedule))
        # These knobs could only mask the probe's fault. A NaN that fp32 has too is of the kind `kernel`, but has no
        # measured error, and may well come from the LR.
        self.has_wrong_kernel = any(suspect.error is not None for suspect in self.kernels)
        is_known = self.has_wrong_kernel or self.fixes or self.needed_scale or self.suspects != self.kernels
        self.masking = self.schedule.union(for_overflows if self.has_wrong_kernel else ()) if is_known else set()

        subset = self.dimensions.get(FP32_OPS)
        self._subset = subset if isinstance(subset, Subset) else Subset(())
        self.wants_probe = self._subset.auto and not any(outcome.probe for outcome in outcomes)
        own = set(names_in(self.start.get(FP32_OPS)))
        self.candidates = tuple(name for name in self._subset.subset_of if not own & {name, *self.parents(name)})
        # A pattern pins the same module in every repeated block.
        self.patterns = repeated_modules(self.probes[0].ranking) if self.probes and self._subset.auto else {}
        self._hyperparameters: dict[Recipe, Recipe] = {}

    def _with_probed(self, knob: str, dimension: Dimension) -> Dimension:
        """No target file can list a model's lines, so the probe supplies those even where modules are listed."""
        if not isinstance(dimension, Subset):
            return dimension
        ranked = [pin for p in self.probes for s in p.ranking if knob == FP32_OPS for pin in (s.name, *s.pins)]
        # A pin cannot bring back an update that is rounded away, unless it is the line that halves the weights.
        names = [name for name in ranked if not self.loses_updates or parse_pin(name).kind != "module"]
        names += (name for fix in self.fixes for name in names_in(fix.get(knob)))
        names += (suspect.name for suspect in self.kernels if knob == CPU_OPS)
        probed = (name for name in names if dimension.auto or parse_pin(name).kind != "module")
        return Subset(tuple(dict.fromkeys([*dimension.subset_of, *probed])), dimension.auto)

    def with_fix(self, recipe: Recipe, fix: Recipe) -> Recipe:
        """The recipe with as much of the probe's fix as the space allows."""
        for knob, value in fix.items():
            if isinstance(dimension := self.dimensions.get(knob), Subset):
                recipe |= {knob: dimension.added_to(self.start.get(knob), names_in(recipe.get(knob)) + names_in(value))}
            elif self._holds(knob, value):
                recipe |= {knob: value}
            elif knob == LOSS_SCALE and (wanted := number(value)) and (scales := self.numbers(knob, above=0)):
                recipe |= {knob: nearest(scales, wanted)}
        return self.mended(recipe)

    def is_probed(self, recipe: Recipe) -> bool:
        """The probe compares the arithmetic with true fp32. It has nothing to say of fp32, unless that is at fault."""
        is_own_level = recipe.get(AMP_LEVEL) == self.start.get(AMP_LEVEL)
        if not self._problem.attached:
            return is_own_level and self.wants_probe
        return recipe.get(AMP_LEVEL) not in FULL_PRECISION or (is_own_level and bool(self.faults))

    def allows(self, recipe: Recipe) -> bool:
        return recipe == self.start or self._problem.forbids(recipe) is None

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

    def numbers(self, knob: str, above: float = -math.inf) -> list[float]:
        """Those of the knob's values that are numbers, in ascending order."""
        numbers = (v for v in self.values(knob) if isinstance(v, int | float) and not isinstance(v, bool))
        return sorted(value for value in numbers if value > above)

    def alternatives(self, base: Recipe, knob: str) -> list[Value]:
        """A knob's other values. Of many numbers it gives the ends and the middle, and the sampler has the rest."""
        numbers = self.numbers(knob)
        picks = [numbers[-1], numbers[0], numbers[len(numbers) // 2]] if len(numbers) > 3 else numbers[::-1]
        return [v for v in (*(v for v in self.values(knob) if number(v) is None), *picks) if v != base.get(knob)]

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
        return [name[:i] for i, letter in enumerate(name) if letter == "." and ":" not in name]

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

    def added_pins(self, recipe: Recipe) -> list[str]:
        return [pin for pin in names_in(recipe.get(FP32_OPS)) if pin not in names_in(self.start.get(FP32_OPS))]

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

    def is_control(self, recipe: Recipe) -> bool:
        """Whether the recipe has the safest precision on offer, and the user's config has not."""
        return self.is_safest(recipe) and not self.is_safest(self.start)

    def restored(self, recipe: Recipe, *knobs: str) -> Recipe:
        """The recipe with the user's own values for these knobs."""
        kept = (knob for knob in recipe if knob in self.start or knob not in knobs)
        return Recipe({knob: (self.start if knob in knobs else recipe)[knob] for knob in kept})

    def hyperparameters(self, recipe: Recipe) -> Recipe:
        """The recipe without its changes to precision and scaling, which exact arithmetic would not notice."""
        if recipe not in self._hyperparameters:
            self._hyperparameters[recipe] = self.restored(recipe, *SPEED, *SCALING)
        return self._hyperparameters[recipe]

    def with_dynamic_scale(self, recipe: Recipe) -> Recipe:
        """The recipe with a dynamic scale, if there is one: it suits whichever ops stay in half precision."""
        dynamic = self.mended(recipe | {LOSS_SCALE: DYNAMIC})
        may_help = DYNAMIC in self.values(LOSS_SCALE) and recipe.get(AMP_LEVEL) not in _WIDE_RANGE
        return dynamic if may_help and self.allows(dynamic) else recipe

    def size(self, recipe: Recipe) -> Size:
        level, changes = recipe.get(AMP_LEVEL), recipe.changes_from(self.start)
        safer = self.levels.index(level) if level in self.levels else 0.5  # A faster level is a change too.
        listed = isinstance(self.dimensions.get(FP32_OPS), Choices) and FP32_OPS in changes
        ops = max(1, len(names_in(recipe.get(FP32_OPS)))) if listed else len(self.covered(recipe))
        entries = sum(len(value) for value in changes.values() if isinstance(value, tuple))
        moved = len(names_in(changes.get(CPU_OPS)))
        return Size(safer, moved, ops, len(changes), len(changes.keys() & self.schedule), entries)
