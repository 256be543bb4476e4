"""Commands, globs and placeholders, as the target file writes them. No shell ever sees any of it."""

import os
import re
import shlex
from collections.abc import Collection, Iterable

from autotune.commands.flags import Argv
from autotune.commands.shell import QUOTED
from autotune.configs.tree import Steps
from autotune.core.placeholders import PLACEHOLDER, PLACEHOLDERS
from autotune.target.located_yaml import LocatedYaml, nearest, suggest

IN_COMMANDS = tuple(name for name in PLACEHOLDERS if name != "checkpoint")
IN_VALUES = ("dir", "out")

_OPERATOR = re.compile(r"[|&;<>]+|`|\$\(")
_SHELL_VARIABLE = re.compile(r"\$\{?[A-Za-z_]\w*\}?")
_FROM_ENVIRONMENT = re.compile(r"(?<!\$)\{env:([A-Za-z_]\w*)\}")
_SNIPPET = re.compile(r"""[\s()'";]""")
_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)

Words = str | list[str]
Names = Collection[str]


def split_words(source: LocatedYaml, at: Steps, written: Words, known: Names = IN_COMMANDS) -> Argv:
    """Takes a list word for word, and splits text as a shell would."""
    if isinstance(written, list):
        words, quoted = written, ""
    else:
        text = written.replace("\\\n", "")
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise source.error(at, f"cannot be split into arguments: {str(error).lower()}.") from None
        _refuse_shell_syntax(source, at, QUOTED.sub("_", text))
        # Folded YAML turns a backslash at the end of a line into an escaped space.
        words = [word[1:] if word.startswith(" ") and f" \\{word}" in text else word for word in words]
        words = [os.path.expanduser(word) if word.startswith("~/") else word for word in words]  # noqa: PTH111
        quoted = " ".join(QUOTED.findall(text))
    for word in words:
        check_placeholders(source, at, word, known, quoted=bool(_SNIPPET.search(word)) or word in quoted)
    if unset := [name for name in _FROM_ENVIRONMENT.findall(" ".join(words)) if not os.environ.get(name)]:
        raise source.error(at, f"{{env:{unset[0]}}} has no value. Export {unset[0]} before you start autotune.")
    return tuple(_FROM_ENVIRONMENT.sub(lambda use: os.environ[use[1]], word) for word in words)


def split_command(source: LocatedYaml, at: Steps, written: Words, known: Names) -> tuple[Argv, dict[str, str]]:
    """The arguments, and the variables that are set in front of them."""
    words, env = split_words(source, at, written, known), {}
    while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
        words, env[assignment[1]] = words[1:], assignment[2]
    if not words or not words[0]:
        raise source.error(at, "is empty. Write the command as you would type it.")
    return words, env


def _refuse_shell_syntax(source: LocatedYaml, at: Steps, unquoted: str) -> None:
    if operator := _OPERATOR.search(unquoted):
        cause = f"'{operator[0]}' needs a shell, and none runs this command. Output is logged already"
        fix = "use trial.workdir for cd and trial.env for export, or put the steps in a script and run that."
        raise source.error(at, f"{cause}; {fix}")
    if re.search("[\xa0\u3000]", unquoted):
        raise source.error(at, "has a no-break or full-width space. Type a plain one, or quote the word that holds it.")
    if name := _SHELL_VARIABLE.search(unquoted):
        source.note(at, f"{name[0]} reaches the command as it is written, since no shell expands it. See {{env:NAME}}.")


def check_placeholders(source: LocatedYaml, at: Steps, text: str, known: Names, *, quoted: bool = False) -> None:
    """In quoted text, braces may be a shell's or Python's own, so only a likely slip is pointed out."""
    braced = [f"{{{name}}}" for name in known]
    for name in (name for name in PLACEHOLDER.findall(text) if name not in known):
        if name in PLACEHOLDERS:
            raise source.error(at, f"{{{name}}} has no value here. Use one of {', '.join(braced)}.")
        close = nearest(name, known, 0.8)
        if not quoted or (close and not _SNIPPET.search(text)):
            fix = f"Did you mean {{{close}}}?" if close else suggest(f"{{{name}}}", braced)
            raise source.error(at, f"unknown placeholder {{{name}}}. {fix} A knob goes by trial.knobs instead.")
        if close:
            source.note(at, f"{{{name}}} is passed on as text. Did you mean {{{close}}}?")


def mentions(name: str, texts: Iterable[object]) -> bool:
    return any(name in PLACEHOLDER.findall(str(text)) for text in texts)


def cleanup_glob(source: LocatedYaml, at: Steps, glob: str) -> str:
    """Rewrites a glob to begin with `{out}/`, and refuses one that leaves it. The worker guards against links."""
    inside = re.sub(r"^(\{out\}|\{dir\}/out)(/|$)", "", glob) or "*"
    if inside.startswith(("/", "~")) or ".." in inside.split("/") or PLACEHOLDER.search(inside):
        raise source.error(at, f"'{glob}' could reach outside {{out}}. Write it like '{{out}}/*.ckpt', with no '..'.")
    return f"{{out}}/{inside}"
