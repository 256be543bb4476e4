"""How many good runs the stopping rule ends, and how much it saves on bad ones: python -m benchmarks.stops

A winner ends within the tolerance; a loser ends beyond twice the tolerance. Up to 300 of each are drawn from a table.
The tables are the recorded ones, and those that `python -m benchmarks.small_models` has trained.
"""

from __future__ import annotations

import argparse
import itertools
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from autotune.core.curve import Curve, Points
from autotune.core.events import Event, Loss, Metric
from autotune.core.reference import Reference
from autotune.diagnosis.comparison import compare
from autotune.diagnosis.context import Context, RawLoss
from autotune.divergence import Detector, behind
from benchmarks.replay.recording import STEPS, WARMUPS, recordings
from benchmarks.replay.scenarios import Scenario, curve_of, events_of, sound_port

SAMPLE = 300
SMALL_MODELS = Path("runs/small-models")
MOST_WINNERS_STOPPED = 0.015  # what a choice of margins may cost on the models that it is chosen on
OTHER_MARGINS = {  # each is tried in place of the product's
    "lag": (0.04, 0.08),
    "catch_up": (0.2, 0.4),
    "lead": (1.0, 3.0),
    "first": (0.2, 0.6),
    "time_left": (2.0, 4.0),
    "setbacks": (3.0, 5.0),
    "speed_up": (2.0, 4.0),
}


@dataclass(frozen=True)
class Sample:
    scenario: Scenario
    winners: list[list[Event]]
    losers: list[list[Event]]

    @property
    def model(self) -> str:
        return self.scenario.recording.name.removesuffix("-saturating")


@dataclass(frozen=True)
class Setting:
    """What the rule is given."""

    reference: Callable[[Scenario], Reference | None] = lambda scenario: scenario.reference
    is_printed: Callable[[Event], bool] = lambda _: True
    steps: int | None = STEPS


def draw(scenario: Scenario, size: int = SAMPLE) -> Sample:
    recording, random = scenario.recording, np.random.default_rng(0)

    def runs(where: np.ndarray) -> list[list[Event]]:
        chosen = random.permutation(np.argwhere(where))[:size]
        return [list(events_of(recording.run(tuple(at[:-1]), at[-1]), recording.metric)) for at in chosen]

    return Sample(scenario, runs(scenario.run_misses <= 1), runs(scenario.run_misses > 2))


def with_other_seeds(scenario: Scenario, seeds: Iterable[int]) -> Reference:
    """The same goal, with logs of reference runs that the scenario does not use."""
    recording = scenario.recording
    schedules = itertools.product(range(len(recording.lrs)), range(len(WARMUPS)))
    first = scenario.logs[0].loss
    schedule = next(at for at in schedules if np.array_equal(recording.reference_run(*at, 0).loss, first))
    curves = (curve_of(recording.reference_run(*schedule, seed), recording.metric) for seed in seeds)
    return replace(scenario.reference, curves=tuple(curves))


SETTINGS = {
    "three reference logs": Setting(),
    "no overflows or scale printed": Setting(is_printed=lambda event: isinstance(event, Loss | Metric)),
    "three other reference logs": Setting(lambda scenario: with_other_seeds(scenario, (3, 4, 5))),
    "one reference log": Setting(lambda scenario: with_other_seeds(scenario, (6,))),
    "evaluated only at the end": Setting(is_printed=lambda event: not isinstance(event, Metric) or event.step == STEPS),
    "value and tolerance only": Setting(lambda scenario: replace(scenario.reference, curves=())),
    "no reference, no length": Setting(lambda _: None, steps=None),
}


def measure(sample: Sample, setting: Setting) -> tuple[float, float]:
    """The share of winners stopped, and of losers' steps saved."""
    reference = setting.reference(sample.scenario)

    def saved(events: list[Event]) -> float:
        detector = Detector(reference, steps=setting.steps)
        stop = next(filter(None, map(detector.feed, filter(setting.is_printed, events))), None)
        return 1 - stop.step / STEPS if stop else 0.0

    return float(np.mean([saved(run) > 0 for run in sample.winners])), float(np.mean(list(map(saved, sample.losers))))


def by_model(samples: list[Sample], setting: Setting) -> dict[str, np.ndarray]:
    groups = itertools.groupby(samples, key=lambda sample: sample.model)
    return {model: np.mean([measure(sample, setting) for sample in group], 0) for model, group in groups}


def show(label: str, *rows: np.ndarray) -> None:
    stopped, saved = np.mean(rows, 0)
    print(f"{label:34} winners stopped {stopped:5.1%}   losers' steps saved {saved:5.1%}", flush=True)


def show_each(figures: dict[str, np.ndarray]) -> None:
    for model, row in figures.items():
        show(model, row)
    show("mean", *figures.values())


def leave_one_model_out(samples: list[Sample]) -> dict[str, np.ndarray]:
    """Each model's figures, under the margins that do best on all the others."""
    changes = [{name: value} for name, values in OTHER_MARGINS.items() for value in values]
    grid = [behind.MARGINS, *(replace(behind.MARGINS, **change) for change in changes)]
    # The rules for the loss have no fitted margins, and take most of the time.
    metric_only = Setting(is_printed=lambda event: isinstance(event, Metric))
    tuning = {}
    for margins in grid:
        with patch.object(behind, "MARGINS", margins):
            tuning[margins] = by_model(samples, metric_only)

    def merit(margins: behind.Margins, left_out: str) -> float:
        stopped, saved = np.mean([row for model, row in tuning[margins].items() if model != left_out], 0)
        return float(saved if stopped <= MOST_WINNERS_STOPPED else -stopped)

    figures = {}
    for model in tuning[grid[0]]:
        margins = max(grid, key=partial(merit, left_out=model))
        print(f"without {model}: {margins}")
        with patch.object(behind, "MARGINS", margins):
            figures |= by_model([sample for sample in samples if sample.model == model], Setting())
    return figures


def mismatches(samples: list[Sample]) -> None:
    """How often `diagnose` says that a loss does not match: of the reference's other seeds, and of losers."""

    def share(curves: Iterable[Curve], reference: Reference) -> float:
        context = Context(replace(reference, curves=reference.curves[:1]))
        return float(np.mean([compare(curve, RawLoss(), context).loss_gap is not None for curve in curves]))

    def points(run: list[Event], kind: type) -> Points:
        return tuple((event.step, event.value) for event in run if isinstance(event, kind))

    rows = []
    for sample in samples:
        losers = (Curve(points(run, Loss), points(run, Metric)) for run in sample.losers)
        seeds = with_other_seeds(sample.scenario, range(8))
        rows.append((share(seeds.curves[1:], seeds), share(losers, seeds)))
    print("called a mismatch: {:.0%} of other seeds, {:.0%} of losers".format(*np.mean(rows, 0)))


def cost_per_point() -> None:
    for count in (10_000, 100_000, 1_000_000):
        noise = np.random.default_rng(0).lognormal(0, 0.1, count).tolist()
        events = [Loss(step, 5 / math.log(step + 2) * factor) for step, factor in enumerate(noise, 1)]
        detector, start = Detector(steps=count), time.process_time()
        stops = sum(detector.feed(event) is not None for event in events)
        print(f"{count:9,} points: {(time.process_time() - start) / count * 1e6:.1f} µs of CPU each, {stops} stops")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ["tables", "settings", "unseen", "test", "pairs", "speed"]
    parser.add_argument("what", nargs="?", choices=choices, default="tables")
    parser.add_argument("--sample", type=int, default=SAMPLE, help="winners, and losers, drawn from each table")
    args = parser.parse_args()
    if args.what == "speed":
        cost_per_point()
        return
    is_test = args.what in ("test", "pairs")
    trained = recordings(SMALL_MODELS / ("test" if is_test else "tuning"))
    if not trained:
        parser.error(f"{SMALL_MODELS} has no tables. Run `python -m benchmarks.small_models` first.")
    tables = trained if is_test else (*recordings(), *trained)
    samples = [draw(sound_port(recording, 0), args.sample) for recording in tables]
    if args.what == "unseen":
        show_each(leave_one_model_out(samples))
    elif args.what == "pairs":
        mismatches(samples)
    elif args.what == "settings":
        for label, setting in SETTINGS.items():
            show(label, *by_model(samples, setting).values())
    else:
        show_each(by_model(samples, Setting()))


if __name__ == "__main__":
    main()
