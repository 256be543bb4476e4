"""Porting problems whose answer is known, made from a recording by fixed rules."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np

from autotune.core.curve import Curve, CurveRecorder
from autotune.core.events import Event, Loss, LossScale, Metric, Overflows
from autotune.core.problem import Budget, Problem
from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.core.space import Choices, Subset
from benchmarks.replay.recording import SCALES, STEPS, WARMUPS, Playback, Recording, recordings

ROOM_TO_SPARE = 0.5  # tolerances
# Each gives the place of the reference's schedule among the best, and its seeds. Variants 3 and 5 shaped no rule.
# Where that schedule is not the best, another LR often needs fewer pins, and the search does not look for one.
VARIANTS = ((0, (0, 1, 2)), (0, (2, 3, 4)), (1, (0, 1, 2)), (0, (5, 6, 7)), (2, (5, 6, 7)), (0, (0, 4, 7)))


def events_of(run: Playback, metric: str) -> Iterator[Event]:
    for line in run.lines():
        yield Loss(line.step, line.loss)
        if line.overflows is not None and line.scale is not None:
            yield Overflows(line.step, line.overflows)
            yield LossScale(line.step, line.scale)
        if line.metric is not None:
            yield Metric(line.step, metric, line.metric)


def curve_of(run: Playback, metric: str) -> Curve:
    recorder = CurveRecorder(metric)
    for event in events_of(run, metric):
        recorder.feed(event)
    return recorder.curve()


@dataclass(frozen=True, eq=False)
class Scenario:
    recording: Recording
    kind: str
    group: str  # broken, nolog, fine or unreachable
    start: Recipe
    values: tuple[float, ...]
    tolerance: float
    logs: tuple[Playback, ...]  # the reference's, if the user has them

    @property
    def name(self) -> str:
        return f"{self.recording.name}-{self.kind}" + "-nolog" * (self.group == "nolog")

    @cached_property
    def reference(self) -> Reference:
        name = self.recording.metric
        curves = tuple(curve_of(run, name) for run in self.logs)
        return Reference(name, self.recording.mode, self.values, self.tolerance, curves=curves)

    @cached_property
    def run_misses(self) -> np.ndarray:
        """Each recorded run's shortfall in tolerances, by cell and seed."""
        gap = np.mean(self.values) - self.recording.finals
        return np.where(np.isfinite(gap), gap * (1 if self.recording.mode == "max" else -1) / self.tolerance, np.inf)

    def miss(self, recipe: Recipe) -> float:
        """The truth about a recipe: its mean shortfall over all recorded seeds."""
        return float(self.run_misses[self.recording.cell(recipe)].mean())

    def fp32_classes(self, recipe: Recipe) -> int:
        return self.recording.cell(recipe)[0].bit_count()

    @cached_property
    def fewest_fp32_classes(self) -> int | None:
        own = self.recording.cell(self.start)[0]
        good = np.argwhere(self.run_misses.mean(-1) <= ROOM_TO_SPARE)
        return min(((int(mask) | own).bit_count() for mask in good[:, 0]), default=None)

    def needless_changes(self, recipe: Recipe) -> int:
        changed = recipe.changes_from(self.start).keys() & {"loss_scale", "lr", "warmup"}
        return sum(self.miss(recipe | {knob: self.start[knob]}) <= ROOM_TO_SPARE for knob in changed)

    def problem(self, seed: int = 0) -> Problem:
        space = {
            "amp_level": Choices(("O0", "O1", "O2", "O3")),
            "fp32_ops": Subset(self.recording.ops),
            "loss_scale": Choices(SCALES),
            "lr": Choices(self.recording.lrs),
            "warmup": Choices(WARMUPS),
        }
        return Problem(self.reference, self.start, space, Budget(trials=60), seed=seed, own_seed=seed, steps=STEPS)


def _fails_reliably(scenario: Scenario) -> bool:
    """Three seeds would often pass a config that fails on only one in six, so that is no fair problem."""
    misses = scenario.run_misses[scenario.recording.cell(scenario.start)]
    return bool(misses.mean() > 1.5 and np.mean(misses <= 1) <= 0.5)


def sound_port(recording: Recording, variant: int) -> Scenario:
    """The reference is three fp32 runs of one schedule; the tolerance is three of its standard deviations."""
    finals, (place, seeds) = recording.arrays["reference_metric"][..., -1].astype(float), VARIANTS[variant]
    best_first = np.argsort(finals.mean(-1).ravel() * (-1 if recording.mode == "max" else 1))
    lr, warmup = divmod(int(best_first[place]), len(WARMUPS))
    logs = tuple(recording.reference_run(lr, warmup, seed) for seed in seeds)
    deviation = np.std([*finals[lr, warmup], *recording.finals[-1, 0, lr, warmup]], ddof=1)
    schedule = {"lr": recording.lrs[lr], "warmup": WARMUPS[warmup]}
    start = Recipe({"amp_level": "O3", "fp32_ops": (), "loss_scale": "dynamic", **schedule})
    values = tuple(float(f"{run.metric[-1]:.6g}") for run in logs)
    return Scenario(recording, "fine", "fine", start, values, float(f"{3 * deviation:.2g}"), logs)


def scenarios_of(recording: Recording, variant: int) -> list[Scenario]:
    sound = sound_port(recording, variant)
    mistakes = {  # of each kind, the first that really fails is used
        "unscaled": [{"loss_scale": 1}],
        "overscaled": [{"amp_level": level, "loss_scale": 16384} for level in ("O2", "O3")],
        "dynamic": [{"amp_level": level} for level in ("O2", "O3")],
        "lr-high": [{"lr": recording.lrs[-1], "warmup": 0}],
        "lr-low": [{"lr": recording.lrs[0], "loss_scale": 1}],
    }
    made = []
    for kind, variants in mistakes.items():
        ports = (replace(sound, kind=kind, group="broken", start=sound.start | mistake) for mistake in variants)
        if broken := next(filter(_fails_reliably, ports), None):
            made += [broken, replace(broken, group="nolog", logs=())]
    pins = (ops for count in range(3) for ops in combinations(recording.ops, count))
    starts = (sound.start | {"fp32_ops": ops} for ops in pins)
    if fine := next((start for start in starts if sound.miss(start) <= ROOM_TO_SPARE), None):
        made.append(replace(sound, start=fine))
    shift = (3 - sound.run_misses.mean(-1).min()) * sound.tolerance * (1 if recording.mode == "max" else -1)
    beyond_the_best = tuple(float(f"{value + shift:.6g}") for value in sound.values)
    return [*made, replace(made[0], kind="unreachable", group="unreachable", values=beyond_the_best, logs=())]


def all_scenarios(only: str = "", variant: int = 0) -> list[Scenario]:
    return [s for recording in recordings() for s in scenarios_of(recording, variant) if only in s.name]
