"""What optuna-dashboard shows beside the study and each trial. Whatever people have written there is kept."""

from __future__ import annotations

import re
import zlib

import optuna
from optuna_dashboard import get_note, save_note

from autotune.core.layout import RunFolder
from autotune.core.problem import Problem
from autotune.core.recipe import show_changes
from autotune.core.snapshot import Snapshot
from autotune.core.trial import Trial
from autotune.report import markdown, wording

_MOST_CONFIG_CHARS = 20_000
# Our text lies between two lines that Markdown does not show. The first has its checksum, which reveals an edit.
_MARKED = re.compile(
    r"\[//\]: # \(autotune (?P<checksum>\w+)\)\s*(?P<text>.*?)\s*\[//\]: # \(end of autotune\)", re.DOTALL
)
_UNMARKED = re.compile(  # as the first release wrote a study's note
    r"^## (?:Recovered|Inconclusive|Not recovered|Running|Unfinished): .*?smallest change that recovers it\.",
    re.DOTALL | re.MULTILINE,
)


def save(subject: optuna.Study | optuna.Trial, note: str) -> None:
    before = get_note(subject)
    if (after := merged(before, note)) != before:  # Each save makes the dashboard refuse an edit that is under way.
        save_note(subject, after)


def merged(before: str, note: str) -> str:
    """Our new note, above whatever people have written in the old one."""
    ours = f"[//]: # (autotune {_checksum(note)})\n\n{note.strip()}\n\n[//]: # (end of autotune)"
    return f"{ours}\n\n{_written_by_people(before)}"


def with_present_ending(before: str, trial: Trial, snapshot: Snapshot) -> str:
    """Whether a trial passed depends on today's tolerance, and whether it runs depends on the driver being alive."""
    ours = _MARKED.search(before)
    if ours is None or _checksum(ours["text"]) != ours["checksum"]:
        return before
    ending = markdown.escape(wording.present_ending(trial, snapshot))
    return merged(before, re.sub(r"(?<=\n- \*\*Ending:\*\* ).*", lambda _: ending, ours["text"], count=1))


def _checksum(text: str) -> str:
    return f"{zlib.crc32(''.join(text.split()).encode(errors='replace')):08x}"


def _written_by_people(note: str) -> str:
    """Text of ours that someone has edited is theirs from then on."""
    if not _MARKED.search(note):
        return _UNMARKED.sub("", note).strip()
    return _MARKED.sub(lambda part: "" if _checksum(part["text"]) == part["checksum"] else part["text"], note).strip()


def of_study(snapshot: Snapshot) -> str:
    return (
        markdown.summary(snapshot) + "\nOptuna's best trial is the one with the least shortfall from the reference. "
        "It is not the answer, which is the smallest change that recovers it. Nor do Optuna's importances count "
        "the trials that were stopped: the evidence for each change is in `report.html`."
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
