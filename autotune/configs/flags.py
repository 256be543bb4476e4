"""Read and edit the flags of a training command, also when it is one quoted argument of a launcher.

A name with no dashes, such as `optim.lr`, is an override in Hydra's style: the one word `optim.lr=0.1`.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import PurePath

from autotune.core.recipe import Value

Argv = tuple[str, ...]

SHELLS = ("bash", "sh", "zsh", "dash")
MSRUN_SCRIPT = "msrun_launcher.sh"  # mindformers' wrapper, whose first argument is the command

FLAG = re.compile(r"--?[A-Za-z]")  # -1 and -.5 are values
OVERRIDE = re.compile(r"\+{0,2}[A-Za-z_][\w./-]*")
QUOTED = re.compile(r"""(\\.|'[^']*'|"(?:\\.|[^"\\])*")""", re.DOTALL)  # as a shell sees it
_WORD = r"""(?!\d+[<>])(?:[^\s'"\\;&|<>]|\\.|'[^']*'|"(?:[^"\\]|\\[\s\S])*")+"""
_SIMPLE_COMMAND = re.compile(rf"{_WORD}(?:(?:[ \t]|\\\n)+{_WORD})*")


def words_of(argv: Sequence[str]) -> list[str]:
    """The words of the command that holds the trainer's flags."""
    return editable(argv)[0]


def has_flag(argv: Sequence[str], flag: str) -> bool:
    return bool(_places(words_of(argv), flag))


def get_flag(argv: Sequence[str], flag: str) -> str | None:
    """The value at the flag's last use, as argparse takes it."""
    return next(iter(flag_values(argv, flag)), None)


def flag_values(argv: Sequence[str], flag: str) -> Argv:
    """Every word between the flag's last use and the next flag."""
    words = words_of(argv)
    for place in _places(words, flag)[-1:]:
        if words[place] != flag:
            value = words[place].partition("=")[2]
            is_list = not flag.startswith("-") and value.startswith("[") and value.endswith("]")
            return tuple(re.findall(r"[^\s,]+", value[1:-1])) if is_list else (value,)
        return tuple(words[place + 1 : _end(words, place, None)])
    return ()


def named_values(words: Sequence[str]) -> dict[str, str | None]:
    """Each flag and override, with its first value. A switch has `None`."""
    found: dict[str, str | None] = {}
    for word, following in zip(words, [*words[1:], None], strict=False):
        name, equals, value = word.partition("=")
        if equals and (FLAG.match(name) or OVERRIDE.fullmatch(name)):
            found[name] = value
        elif FLAG.match(word):
            found[word] = None if following is None or FLAG.match(following) else following
    return found


def key(flag: str) -> str:
    """`--learning-rate` and `+learning_rate` are both `learning_rate`."""
    return flag.lstrip("-+").replace("-", "_")


def set_flag(argv: Sequence[str], flag: str, value: Value) -> Argv:
    """In place, or at the end. A tuple becomes separate arguments; `None` and `()` remove the flag."""
    if isinstance(value, tuple) and not flag.startswith("-"):
        value = f"[{','.join(map(str, value))}]"
    is_list = isinstance(value, tuple)
    if value is None or value == ():
        return drop_flag(argv, flag, values=None if is_list else 1)
    texts = [str(item) for item in value] if isinstance(value, tuple) else [str(value)]
    words, close = editable(argv)
    places = _places(words, flag)
    for place in reversed(places):
        joined = words[place] != flag and not is_list
        words[place : _end(words, place, None if is_list else 1)] = [f"{flag}={value}"] if joined else [flag, *texts]
    added = [flag, *texts] if flag.startswith("-") else [f"{flag}={texts[0]}"]
    return close(words if places else [*words, *added])


def add_args(argv: Sequence[str], added: Sequence[str]) -> Argv:
    words, close = editable(argv)
    return close([*words, *added])


def drop_flag(argv: Sequence[str], flag: str, *, values: int | None = None) -> Argv:
    """Remove every use, each with at most `values` following words (by default, all up to the next flag)."""
    words, close = editable(argv)
    for place in reversed(_places(words, flag)):
        del words[place : _end(words, place, values)]
    return close(words)


def _places(words: Sequence[str], flag: str) -> list[int]:
    # Before the script, `-c` or `-o` is the interpreter's or the launcher's.
    first = 0 if flag.startswith("--") else next((i for i, word in enumerate(words) if word.endswith(".py")), 0)
    whole = (flag,) if flag.startswith("-") else ()
    return [i for i in range(first, len(words)) if words[i] in whole or words[i].startswith(f"{flag}=")]


def _end(words: Sequence[str], place: int, values: int | None) -> int:
    end = place + 1
    if "=" in words[place]:
        return end
    last = len(words) if values is None else min(len(words), end + values)
    while end < last and not FLAG.match(words[end]):
        end += 1
    return end


def quoted_command(argv: Sequence[str]) -> int | None:
    """Which argument is itself a command for a shell, if any."""
    for place in range(1, len(argv)):
        after_shell = re.fullmatch(r"-[a-z]*c", argv[place - 1]) and any(
            PurePath(word).name in SHELLS for word in argv[: place - 1]
        )
        if after_shell or argv[place - 1].endswith(MSRUN_SCRIPT):
            passes_arguments_on = "$@" in argv[place]
            return place if _SIMPLE_COMMAND.search(argv[place]) and not passes_arguments_on else None
    return None


def _quoted(word: str) -> str:
    """`{config}` is quoted when it is filled."""
    return word if re.fullmatch(r"[\w=-]*\{config\}", word) else shlex.quote(word)


def editable(argv: Sequence[str]) -> tuple[list[str], Callable[[list[str]], Argv]]:
    """The trainer's words, and the way to put edited words back."""
    place = quoted_command(argv)
    if place is None:
        return list(argv), tuple
    script = argv[place]
    command = max(
        _SIMPLE_COMMAND.finditer(script), key=lambda found: ("{config}" in found[0], ".py" in found[0], len(found[0]))
    )
    spellings = re.findall(_WORD, command[0])
    original = [shlex.split(spelling)[0] for spelling in spellings]
    spelling_of = dict(zip(original, spellings, strict=True))  # the user's "$DATA" must still expand

    def close(edited: list[str]) -> Argv:
        if edited == original:
            return tuple(argv)
        text = " ".join(spelling_of.get(word) or _quoted(word) for word in edited)
        return (*argv[:place], script[: command.start()] + text + script[command.end() :], *argv[place + 1 :])

    return list(original), close
