"""The config files that a trainer's arguments name."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.configs import flags

CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".prototxt", ".pbtxt", ".toml")

_CONFIG_FLAG = re.compile(r"(.*_)?(config|cfg|conf|recipe|solver|opt|hyp|c|f)(_(file|path))?")
_DEEPSPEED_FLAG = re.compile(r"deepspeed.*|ds_config")


@dataclass(frozen=True)
class NamedFile:
    path: str  # as it is written
    is_deepspeed: bool

    @property
    def is_own_yaml(self) -> bool:
        return self.path.endswith((".yaml", ".yml")) and not self.is_deepspeed


def configs_named(words: Sequence[str]) -> Iterator[NamedFile]:
    """After a flag that says so, or after none. A file after another flag is data or output."""
    for before, word in zip(("", *words), words, strict=False):
        flag, equals, path = word.partition("=")
        if not equals:
            flag, path = before if flags.FLAG.match(before) and "=" not in before else "", word
        is_deepspeed = bool(_DEEPSPEED_FLAG.fullmatch(flags.key(flag)))
        says_config = is_deepspeed or not flag or _CONFIG_FLAG.fullmatch(flags.key(flag))
        if says_config and path.lower().endswith((*CONFIG_SUFFIXES, ".py")):
            yield NamedFile(path, is_deepspeed)
