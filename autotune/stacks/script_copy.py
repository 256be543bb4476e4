"""A trial's copy of a launch script: on the trial's port and cards, and with its output where the trial reads it."""

from __future__ import annotations

import re
import shlex
from dataclasses import replace
from itertools import pairwise
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from autotune.configs import Config, shell
from autotune.configs.flags import QUOTED
from autotune.core.spec import MASKS
from autotune.stacks.launchers import RENDEZVOUS, TrainingCommand

if TYPE_CHECKING:
    from autotune.stacks.job import Job

# torchrun takes the default of each flag from a variable that begins with PET_.
VARIABLES = {name: placeholder for name, (placeholder, _) in RENDEZVOUS.items()} | {"PET_MASTER_PORT": "{port}"}

_PLAIN = r"[\w.,${}:-]+"
_Edit = tuple[slice, str]


def isolated(script: Config, job: Job, out: Path | None) -> Config:
    """The copy expects `VARIABLES`. With no `out`, the script's output stays where the user sends it."""
    text, training = script.text, job.training
    edits = _rendezvous(text) + _masks(text, training) + (_output(job, text, training, out) if out else [])
    for span, new in sorted(edits, key=lambda edit: -edit[0].start):
        text = text[: span.start] + new + text[span.stop :]
    return replace(script, text=text)


def _values(text: str, before: str) -> list[re.Match[str]]:
    """The plain values that follow `before`, except in comments and inside longer text in single quotes."""
    code = shell.uncommented(text)
    literal = [quote.span() for quote in QUOTED.finditer(code) if quote[0][0] == "'"]
    pattern = rf"""(?<![\w${{-])(?:{before})(?P<value>{_PLAIN}|"{_PLAIN}"|'{_PLAIN}')(?![^\s;"])"""
    return [use for use in re.finditer(pattern, code) if not any(a < use.start() < b for a, b in literal)]


def _rendezvous(text: str) -> list[_Edit]:
    return [
        (slice(*use.span("value")), f"${name}")
        for name, (_, flags) in RENDEZVOUS.items()
        for use in _values(text, rf"{name}=|(?:{'|'.join(flags)})(?:=|[ \t]+)(?!-)")
    ]


def _masks(text: str, training: TrainingCommand) -> list[_Edit]:
    """A script that hands each of its processes another card is left alone."""
    edits = []
    for mask in MASKS.values():
        uses = _values(text, f"{mask}=")
        if len({use["value"] for use in uses}) == 1 and shell.is_known(training.variables.get(mask, "")):
            edits += [(slice(*use.span("value")), f"${{{mask}:-{use['value']}}}") for use in uses]
    return edits


def _output(job: Job, text: str, training: TrainingCommand, out: Path) -> list[_Edit]:
    def moved(span: slice) -> str:
        """A file that the script names again, as for a closing `grep`, stays in place."""
        name = PurePath(text[span].replace('"', "").replace("'", "")).name
        return text[span] if shell.uncommented(text).count(name) > 1 else shlex.quote(str(out / "console.log"))

    command = training.in_shell
    if command and command.output:
        runs_in_bash = PurePath(job.argv[0]).name == "bash"
        return [(command.output, f" >(tee -a {moved(command.output)})")] if runs_in_bash else []
    return [
        (after.last_word, moved(after.last_word))
        for before, after in pairwise(shell.commands(text))
        if command and before.last_word == command.last_word and after.words[0] == "tee" and after.words[1:]
    ]
