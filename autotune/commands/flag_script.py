"""A shell script that spells out a trainer's flags, read and rewritten as a config, and copied for each trial."""

from __future__ import annotations

import re
import shlex
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path, PurePath

import regex

from autotune.commands import flags, shell
from autotune.commands.training import RENDEZVOUS, TrainingCommand
from autotune.configs import Config
from autotune.configs.splice import line_end
from autotune.configs.tree import scalar
from autotune.core.errors import BadInputError
from autotune.core.spec import MASKS

# The flags may stand inside one long quoted text, whose closing quote is no part of the last value.
_FLAG = shell.pattern(
    r"""(?<![\w-]|==\s*["']?|=~\s*["']?) --(?<name>[a-z][\w-]*+) (?![*)|.]|=\*)  # not in a `case` or a test
    (?:(?<separator>=|[\ \t]+) (?!--|\d*[<>])
       (?<value>(?=[^\s\\()<>|;&])(?:"[^"\n]*"|'[^'\n]*')?(?:[^\s"'\\()<>|;&`$]|(?&expansion)|"\$[^"\s]+")*+)
       (?<![=\ \t]))?"""
)
_OWN_PATH = re.compile(
    r"""((?:dirname|basename|realpath|readlink)(?: +-[\w-]*)* +"?)\$(?:0|\{0\})"""
    r"|\$BASH_SOURCE\b|\$\{(?:BASH_SOURCE(?:\[0\])?|0(?=[%#]))([^}]*)\}"
)
# Such a value needs no quoting, wherever in the script it lands. The worker fills in the checkpoint.
_SAFE = re.compile(r"(?:[\w./+:@%,=-]|\{checkpoint\})+")
_NUMBER = re.compile(r"-?(0|[1-9]\d*|\d*\.\d*)([eE][-+]?\d+)?")
_BOOLEANS = ("true", "false", "0", "1")
# A new flag goes beside one of these.
_TRAINER_FLAGS = ("lr", "learning_rate", "learning-rate", "micro-batch-size", "output_dir")
_PLAIN = r"[\w.,${}:-]+"
# A trial's copy expects these. torchrun takes the default of each flag from a variable that begins with PET_.
VARIABLES = {name: placeholder for name, (placeholder, _) in RENDEZVOUS.items()} | {"PET_MASTER_PORT": "{port}"}


class FlagScript(Config):
    """A launch script, whose keys are its flags' names with underscores. `False` and `None` remove a flag."""

    @property
    def has_keys(self) -> bool:
        return True

    def rewrite(self, values: Mapping[str, object], *, relocated: bool = False) -> str:
        text = self.text
        for name, value in values.items():
            found = list(_FLAG.finditer(shell.uncommented(text)))
            uses = [flag for flag in found if flags.key(flag["name"]) == name]
            for flag in reversed(uses):
                text = text[: flag.start()] + self._replacement(flag, value) + text[flag.end() :]
            if not uses and value is not None and value is not False:
                text = self._with_new_flag(text, found, name, value)
        return self._with_own_path(text) if relocated else text

    def _replacement(self, flag: regex.Match[str], value: object) -> str:
        name, old = f"--{flag['name']}", self.data.get(flags.key(flag["name"]))
        if not isinstance(value, bool):
            return "" if value is None else f"{name}{flag['separator'] or ' '}{self._safe(name, value)}"
        if flag["value"] and str(old).lower() in _BOOLEANS and old is not True:
            return f"{name}{flag['separator']}{value}"
        return (name if value else "") + flag[0].removeprefix(name)  # A switch has no value to replace.

    def _with_new_flag(self, text: str, found: Sequence[regex.Match[str]], name: str, value: object) -> str:
        neighbour = next((known for known in _TRAINER_FLAGS for flag in found if flag["name"] == known), None)
        if neighbour is None:
            raise BadInputError(f"{self.path}: cannot add --{name}: the script has no --lr to put it beside.")
        new = "--" + (name if "_" in neighbour else name.replace("_", "-"))
        words = new if value is True else f"{new} {self._safe(new, value)}"
        for end in reversed([flag.end() for flag in found if flag["name"] == neighbour]):
            text = f"{text[:end]} {words}{text[end:]}"
        return text

    def _safe(self, flag: str, value: object) -> str:
        if not _SAFE.fullmatch(str(value)):
            fix = "Use a value, or a run folder, with no spaces or shell characters."
            raise BadInputError(f"{self.path}: {flag} {value} cannot be written into a shell script safely. {fix}")
        return str(value)

    def _with_own_path(self, text: str) -> str:
        """Makes `$0` mean the original, so that a copy still finds the files that lie beside it."""
        text, count = _OWN_PATH.subn(lambda use: f"{use[1] or ''}${{ORIGINAL_SCRIPT{use[2] or ''}}}", text)
        at = text.find("\n") + 1 if text.startswith("#!") else 0
        return f"{text[:at]}ORIGINAL_SCRIPT={shlex.quote(str(self.path))}{line_end(text)}{text[at:]}" if count else text


def read(config: Config, args: Sequence[str] | None = None, env: Mapping[str, str] | None = None) -> FlagScript:
    """Reads the script's flags. `args` and `env` are what it is started with, if that is known."""
    last = deque(shell.commands(f"{config.text}\n\n:", args, env), maxlen=1)
    variables = last[0].variables if last else {}

    def value_of(written: str | None) -> object:
        words = shell.expand(written or "", variables)
        if not words or words[0].startswith("--"):
            return True
        return scalar(words[0]) if _NUMBER.fullmatch(words[0]) else words[0]

    found = _FLAG.finditer(shell.uncommented(config.text))
    return FlagScript(config.path, config.text, {flags.key(use["name"]): value_of(use["value"]) for use in found})


def isolated(script: Config, training: TrainingCommand, out: Path | None, *, in_bash: bool) -> Config:
    """A copy that uses the trial's port and cards, and shows its output. With no `out`, no file is moved."""
    text = script.text
    edits = [
        (slice(*use.span("value")), f"${name}")
        for name, (_, spellings) in RENDEZVOUS.items()
        for use in _values(text, rf"{name}=|(?:{'|'.join(spellings)})(?:=|[ \t]+)(?!-)")
    ]
    for mask in MASKS.values():
        uses = _values(text, f"{mask}=")
        # A script that hands each of its processes another card is left alone.
        if len({use["value"] for use in uses}) == 1 and shell.is_known(training.variables.get(mask, "")):
            edits += [(slice(*use.span("value")), f"${{{mask}:-{use['value']}}}") for use in uses]
    edits += _output(text, training, out, in_bash) if out else []
    for span, new in sorted(edits, key=lambda edit: -edit[0].start):
        text = text[: span.start] + new + text[span.stop :]
    return replace(script, text=text)


def _values(text: str, before: str) -> list[re.Match[str]]:
    """The plain values that follow `before`, except in comments and inside longer text in single quotes."""
    code = shell.uncommented(text)
    literal = [quote.span() for quote in shell.QUOTED.finditer(code) if quote[0][0] == "'"]
    pattern = rf"""(?<![\w${{-])(?:{before})(?P<value>{_PLAIN}|"{_PLAIN}"|'{_PLAIN}')(?![^\s;"])"""
    return [use for use in re.finditer(pattern, code) if not any(a < use.start() < b for a, b in literal)]


def _output(text: str, training: TrainingCommand, out: Path, in_bash: bool) -> list[tuple[slice, str]]:
    """The edits that show the trainer's output on the console, and move its file into `out`."""

    def moved(span: slice) -> str:
        """A file that the script names again, as for a closing `grep`, stays in place."""
        name = PurePath(text[span].replace('"', "").replace("'", "")).name
        return text[span] if shell.uncommented(text).count(name) > 1 else shlex.quote(str(out / "console.log"))

    command = training.in_shell
    if command and command.output:
        return [(command.output, f" >(tee -a {moved(command.output)})")] if in_bash else []
    return [
        (after.last_word, moved(after.last_word))
        for before, after in pairwise(shell.commands(text))
        if command and before.last_word == command.last_word and after.words[0] == "tee" and after.words[1:]
    ]
