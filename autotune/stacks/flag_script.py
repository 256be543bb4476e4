"""A shell script that spells out a trainer's flags, read and rewritten as a config. It is never run here."""

from __future__ import annotations

import re
from collections.abc import Mapping

from autotune.configs import Config
from autotune.values.errors import BadInputError

_COMMENT = re.compile(r"(?<!\S)#.*")
_FLAG = re.compile(r"""(?<![\w-])--([a-z][\w-]*)(?:(?:=|[ \t]+)(?!--|\d*[<>])((["']?)[^\s"'\\()<>|;&]+\3))?""")
_ASSIGNMENT = re.compile(r"""^[ \t]*(?:export[ \t]+)?(\w+)=["']?([^\s"'$`(]+)["']?[ \t\r]*$""", re.MULTILINE)
_SAFE = re.compile(r"[\w./+:@%,=-]+")  # needs no quoting, wherever in the script it lands


class FlagScript(Config):
    """Keys are flag names with underscores. `True` is a switch; `False` and `None` remove the flag."""

    def rewrite(self, values: Mapping[str, object], *, relocated: bool = False) -> str:
        text = self.text
        for name, value in values.items():
            words = self._words(name, value)
            found = list(_FLAG.finditer(_uncommented(text)))
            uses = [flag for flag in found if flag[1].replace("-", "_") == name]
            for flag in reversed(uses):
                text = text[: flag.start()] + words + text[flag.end() :]
            if words and not uses:
                beside = next((flag for flag in found if flag[1] in ("lr", "micro-batch-size")), None)
                if beside is None:
                    raise BadInputError(f"{self.path}: cannot add {words}: the script has no --lr to put it beside.")
                text = f"{text[: beside.end()]} {words}{text[beside.end() :]}"
        return text

    def _words(self, name: str, value: object) -> str:
        flag = f"--{name.replace('_', '-')}"
        if value is None or isinstance(value, bool):
            return flag if value else ""
        if not _SAFE.fullmatch(str(value)):
            raise BadInputError(
                f"{self.path}: {flag} {value} cannot be written into a shell script safely. "
                "Use a value, or a run folder, with no spaces or shell characters."
            )
        return f"{flag} {value}"


def read(config: Config) -> FlagScript:
    code = _uncommented(config.text)
    variables = dict(_ASSIGNMENT.findall(code))

    def value_of(word: str | None) -> object:
        if word is None:
            return True
        return re.sub(r"\$\{?(\w+)\}?", lambda name: variables.get(name[1], name[0]), word.strip("\"'"))

    data = {flag[1].replace("-", "_"): value_of(flag[2]) for flag in _FLAG.finditer(code)}
    return FlagScript(config.path, config.text, data)


def _uncommented(text: str) -> str:
    """Of the same length, so that positions hold."""
    return _COMMENT.sub(lambda comment: " " * len(comment[0]), text)
