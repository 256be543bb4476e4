"""How many good runs the stopping rule ends, and how much it saves on bad ones: python -m benchmarks.stops

A winner ends within the tolerance; a loser ends beyond twice the tolerance. Up to 300 of each are drawn from a table.
"""

from __future__ import annotations

import argparse
import itertools
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np

from autotune.divergence import Watch, behind
from autotune.values.events import Event, Loss, Metric
from autotune.values.reference import Reference
from benchmarks.replay.recording import STEPS, WARMUPS, recordings
from benchmarks.replay.scenarios import Scenario, curve_of, events_of, scenarios_of

SAMPLE = 300
MOST_WINNERS_STOPPED = 0.01  # what a choice of margins may cost on the models that it is chosen on


@dataclass(frozen=True)
class Sample:
    scenario: Scenario
    winners: list[list[Event]]
    losers: list[list[Event]]

    @property
    def name(self) -> str:
        return self.scenario.recording.name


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
        watch = Watch(reference, steps=setting.steps)
        stop = next(filter(None, map(watch.feed, filter(setting.is_printed, events))), None)
        return 1 - stop.step / STEPS if stop else 0.0

    return float(np.mean([saved(run) > 0 for run in sample.winners])), float(np.mean(list(map(saved, sample.losers))))


def show(label: str, figures: np.ndarray) -> None:
    stopped, saved = figures
    print(f"{label:34} winners stopped {stopped:5.1%}   losers' steps saved {saved:5.1%}", flush=True)


def leave_one_model_out(samples: list[Sample]) -> None:
    """Choose the margins on three models, and score them on the fourth."""
    grid = [behind.Margins(4.0, *rest) for rest in itertools.product((0.15, 0.25), (0.35, 0.5, 0.65), (2.5, 3.5))]
    # The other rules have no margins to choose, and judging the loss takes most of the time.
    setting, figures = Setting(is_printed=lambda event: isinstance(event, Metric)), []
    for margins in grid:
        with patch.object(behind, "MARGINS", margins):
            figures.append([measure(sample, setting) for sample in samples])
    models = np.array([sample.name.removesuffix("-saturating") for sample in samples])
    held_out = []
    for model in dict.fromkeys(models):
        stopped, saved = np.array(figures)[:, models != model].mean(1).T
        margins = grid[int(np.argmax(np.where(stopped <= MOST_WINNERS_STOPPED, saved, -stopped)))]
        with patch.object(behind, "MARGINS", margins):
            held_out.append(np.mean([measure(s, Setting()) for s in samples if s.name.startswith(model)], 0))
        show(f"{model}, unseen", held_out[-1])
        print(f"    with {margins}")
    show("mean", np.mean(held_out, 0))


def cost_per_point() -> None:
    for count in (10_000, 100_000, 1_000_000):
        noise = np.random.default_rng(0).lognormal(0, 0.1, count).tolist()
        events = [Loss(step, 5 / math.log(step + 2) * factor) for step, factor in enumerate(noise, 1)]
        watch, start = Watch(steps=count), time.process_time()
        stops = sum(watch.feed(event) is not None for event in events)
        print(f"{count:9,} points: {(time.process_time() - start) / count * 1e6:.1f} µs of CPU each, {stops} stops")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["tables", "settings", "unseen", "speed"], default="tables")
    what = parser.parse_args().what
    if what == "speed":
        cost_per_point()
        return
    samples = [draw(scenarios_of(recording)[0]) for recording in recordings()]
    if what == "unseen":
        leave_one_model_out(samples)
    elif what == "settings":
        for label, setting in SETTINGS.items():
            show(label, np.mean([measure(sample, setting) for sample in samples], 0))
    else:
        figures = np.array([measure(sample, Setting()) for sample in samples])
        for sample, row in zip(samples, figures, strict=True):
            show(sample.name, row)
        show("mean", figures.mean(0))


if __name__ == "__main__":
    main()
