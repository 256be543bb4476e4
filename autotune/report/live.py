"""A study while it runs: a line for each start and ending, and on a terminal a live table below them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from autotune.core.recipe import show_changes
from autotune.core.snapshot import Snapshot
from autotune.core.spec import Progress
from autotune.core.trial import Trial
from autotune.report import wording
from autotune.report.terminal import plain_console

_BARS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 14
_MOST_ROWS = 12
_STYLES = {"passed": "green", "running": "cyan", "stopped": "yellow", "invalid": "red"}


class View:
    """A line for each start and each ending."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._ended: dict[int, bool] | None = None
        self._notes: dict[int, str] = {}

    def update(self, snapshot: Snapshot) -> None:
        if self._ended is not None:  # trials from before a resume are not announced
            for trial in snapshot.history:
                if self._ended.get(trial.number) != (trial.outcome is not None):
                    self._announce(trial, snapshot)
        self._ended = {trial.number: trial.outcome is not None for trial in snapshot.history}

    def _announce(self, trial: Trial, snapshot: Snapshot) -> None:
        plan, problem = trial.plan, snapshot.problem
        if trial.outcome:
            self.say(f"trial {trial.number} {wording.ending(trial, problem.reference)}")
        else:
            self.say(f"trial {trial.number} starts ({show_changes(plan.recipe, problem.start)}): {plan.why}")

    def progress(self, progress: Progress) -> None:
        if progress.note and self._notes.get(progress.number) != progress.note:
            self._notes[progress.number] = progress.note
            self.say(f"trial {progress.number} {progress.note}")

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)


class Silent(View):
    def __init__(self) -> None:
        super().__init__(Console(quiet=True, markup=False))


def sparkline(values: Sequence[float]) -> str:
    width = min(len(values), _SPARK_WIDTH)
    cells = [values[i * len(values) // width : (i + 1) * len(values) // width] for i in range(width)]
    means = [sum(cell) / len(cell) for cell in cells]
    finite = [mean for mean in means if math.isfinite(mean)]
    low, span = min(finite, default=0), max(finite, default=0) - min(finite, default=0)
    return "".join(
        _BARS[round((mean - low) / (span or 1) * (len(_BARS) - 1))] if math.isfinite(mean) else "!" for mean in means
    )


class TableView(View):
    """Rich redraws it from another thread, so each field is replaced whole, never edited."""

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._snapshot: Snapshot | None = None
        self._budget = ""
        self._latest: dict[int, Progress] = {}
        self._losses: dict[int, list[float]] = {}

    def update(self, snapshot: Snapshot) -> None:
        super().update(snapshot)
        self._snapshot, self._budget = snapshot, wording.budget_left(snapshot)
        running = {trial.number for trial in snapshot.history if trial.outcome is None}
        self._losses = {number: losses for number, losses in self._losses.items() if number in running}

    def progress(self, progress: Progress) -> None:
        losses = self._losses.get(progress.number, []) + [loss for _, loss in progress.loss]
        self._losses[progress.number] = losses[::2] if len(losses) > 4000 else losses
        self._latest[progress.number] = progress

    def __rich__(self) -> RenderableType:
        snapshot = self._snapshot
        if snapshot is None:
            return Text("Starting...", style="dim")
        table = Table(box=None, pad_edge=False, expand=True, header_style="bold")
        for title in ("Trial", "Purpose", "Changes", "Progress", "Loss", "Metric", "State"):
            table.add_column(title, no_wrap=True, ratio=1 if title == "Changes" else None)
        running_last = sorted(snapshot.history, key=lambda trial: trial.outcome is None)
        for trial in sorted(running_last[-_MOST_ROWS:], key=lambda trial: trial.number):
            table.add_row(*self._row(trial, snapshot))
        return Group(Text(), table, Text(f"Budget left: {self._budget}", style="dim"))

    def _row(self, trial: Trial, snapshot: Snapshot) -> tuple[RenderableType, ...]:
        outcome, problem = trial.outcome, snapshot.problem
        latest = self._latest.get(trial.number, Progress(trial.number))
        losses = [loss for _, loss in outcome.curve.loss] if outcome else self._losses.get(trial.number, [])
        step, steps = outcome.curve.last_step if outcome else latest.step, problem.steps or latest.steps
        metric = outcome.metric if outcome else latest.metric
        state = wording.state(trial, problem.reference)
        return (
            Text(str(trial.number)),
            Text(trial.plan.purpose.value),
            Text(show_changes(trial.plan.recipe, problem.start)),
            ProgressBar(total=steps, completed=step, width=10, complete_style="cyan") if steps else Text(f"{step:,}"),
            Text(sparkline(losses)),
            Text("" if metric is None else wording.number(metric)),
            Text(latest.note[:20] if latest.note and not outcome else state, style=_STYLES.get(state, "")),
        )


@contextmanager
def live_view(*, stderr: bool) -> Iterator[View]:
    console = plain_console(stderr=stderr)
    if not console.is_terminal or console.is_dumb_terminal:
        yield View(console)
        return
    table = TableView(console)
    with Live(table, console=console, refresh_per_second=4, redirect_stdout=False, redirect_stderr=False):
        yield table
