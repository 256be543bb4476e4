"""What optuna-dashboard shows beside the study and each trial."""

from __future__ import annotations

import optuna
from optuna_dashboard import save_note

from autotune.report import markdown, wording
from autotune.values.layout import RunFolder
from autotune.values.problem import Problem
from autotune.values.recipe import show_changes
from autotune.values.snapshot import Snapshot
from autotune.values.trial import Trial

_MOST_CONFIG_CHARS = 20_000


def save(subject: optuna.Study | optuna.Trial, note: str) -> None:
    save_note(subject, note)


def of_study(snapshot: Snapshot) -> str:
    return (
        markdown.summary(snapshot) + "\nOptuna's best trial is the one with the least shortfall from the reference. "
        "It is not the answer, which is the smallest change that recovers it.\n"
    )


def of_trial(trial: Trial, problem: Problem, folder: RunFolder, config: str | None) -> str:
    facts = {
        "Changes": show_changes(trial.plan.recipe, problem.start),
        "Purpose": f"{trial.plan.purpose.value}: {trial.plan.why}",
        "Ending": wording.ending(trial, problem.reference),
        "Files": str(folder.trial(trial.number).path),
    }
    note = "".join(f"- **{label}:** {markdown.escape(text)}\n" for label, text in facts.items())
    return note if config is None else f"{note}\n{markdown.fenced(config[:_MOST_CONFIG_CHARS], 'yaml')}\n"
