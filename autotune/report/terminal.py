"""The last screen of a run, and `autotune status`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from autotune.core.layout import FORMAT, RunFolder
from autotune.core.recipe import show_changes
from autotune.core.serialize import to_json
from autotune.core.snapshot import Snapshot
from autotune.core.trial import Outcome
from autotune.report import commands, wording
from autotune.report.result import cautions_of, cost_of, finite
from autotune.report.running import running_trials

_STYLES = {"Recovered": "bold green", "Inconclusive": "bold yellow", "Not recovered": "bold red"}
_LABEL_WIDTH = 11


def plain_console(*, stderr: bool = False) -> Console:
    """Users' text stays text: no markup, emoji codes or highlighting."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _short_path(path: Path) -> str:
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative


def _print_rows(console: Console, rows: dict[str, Iterable[str]]) -> None:
    grid = Table.grid()
    grid.add_column(style="bold", width=_LABEL_WIDTH)
    grid.add_column(overflow="fold")
    for label, lines in rows.items():
        for i, line in enumerate(filter(None, lines)):
            if console.is_terminal:
                grid.add_row(label if i == 0 else "", Text(line))
            else:  # whole lines, for grep
                console.print(f"{label if i == 0 else '':{_LABEL_WIDTH}}{line}", soft_wrap=True)
    console.print(grid)


def print_verdict(snapshot: Snapshot, *, with_budget: bool = False) -> None:
    console, folder, verdict = plain_console(), RunFolder(snapshot.folder), snapshot.verdict
    word = wording.headline(snapshot)
    headline = Text.assemble((f"{word}.", _STYLES.get(word, "bold")), " ", wording.summary(snapshot))
    console.print(headline, soft_wrap=True)
    answer = commands.answer_of(snapshot) if verdict and verdict.kind == "recovered" else None
    running = (
        f"trial {run.trial.number} ({run.trial.plan.purpose.value}), "
        f"{show_changes(run.trial.plan.recipe, snapshot.problem.start)}: {run.position}"
        for run in running_trials(snapshot)
    )
    rows: dict[str, Iterable[str]] = {
        "Change" if snapshot.export else "Closest": map(wording.change, verdict.changes if verdict else ()),
        "Running" if snapshot.live else "Cut off": running,
        "Known": () if verdict else wording.known(snapshot),
        **wording.findings(snapshot),
        "Budget": [f"{wording.budget_left(snapshot)} left"] if with_budget else (),
        "Apply": [step.line for step in commands.to_apply(answer, folder.path, _short_path)] if answer else (),
        "Files": [", ".join(_short_path(path) for path in (folder.best, folder.report) if verdict and path.exists())],
    }
    _print_rows(console, rows)


def _in_force(outcome: Outcome | None) -> object:
    proof = outcome.attach.in_force if outcome and outcome.attach else None
    return json.loads(to_json(proof)) if proof else None


def status_json(snapshot: Snapshot) -> str:
    problem, steps = snapshot.problem, {progress.number: progress.step for progress in snapshot.progress}
    trials = [
        {
            "trial": trial.number,
            "purpose": trial.plan.purpose.value,
            "why": trial.plan.why,
            "recipe": trial.plan.recipe.to_json(),
            "seed": trial.plan.seed,
            "step": trial.outcome.curve.last_step if trial.outcome else steps.get(trial.number, 0),
            "ending": trial.outcome.ending.value if trial.outcome else None,
            "metric": finite(trial.outcome.metric) if trial.outcome else None,
            "reason": trial.outcome.reason if trial.outcome else "",
            "in_force": _in_force(trial.outcome),
        }
        for trial in snapshot.history
    ]
    status = {
        "format": FORMAT,
        "name": snapshot.name,
        "running": snapshot.live,
        "verdict": snapshot.verdict.kind if snapshot.verdict else None,
        "known": wording.known(snapshot),
        "cautions": cautions_of(snapshot),
        "cost": asdict(cost_of(snapshot)),
        "budget": asdict(problem.budget),
        "trials": trials,
    }
    return json.dumps(status, indent=2, ensure_ascii=False)
