"""A study as it stands, running or finished: all that a report needs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from autotune.values.moves import Verdict
from autotune.values.problem import Problem
from autotune.values.recipe import Recipe
from autotune.values.spec import NodeFacts, Progress
from autotune.values.trial import History


@dataclass(frozen=True)
class Export:
    """A recipe in the forms that a user's repo takes."""

    recipe: Recipe
    best: str  # the text of best.yaml
    command: str  # the full command line, its variables first, quoted for a shell
    patch: str = ""  # for `git apply`; empty when no config value changes
    config_path: str | None = None  # the user's config, absolute
    workdir: str = ""
    uses_kit: bool = False
    config_before: str = ""  # the text of the user's config, and the same with the recipe in it
    config_after: str = ""
    elsewhere: tuple[str, ...] = ()  # the changes that go by flag, by variable or through the kit
    argv: tuple[str, ...] = ()  # `command` in parts, with `{config}` still to be filled
    env: tuple[tuple[str, str], ...] = ()
    script: str | None = None  # the trainer's Python file, absolute


@dataclass(frozen=True)
class Snapshot:
    name: str
    folder: Path
    problem: Problem
    history: History
    verdict: Verdict | None = None  # None until the search has ended
    export: Export | None = None  # of the verdict's recipe, or of the smallest that has passed so far
    warnings: tuple[str, ...] = ()  # from comparing configs, and about the machines
    nodes: tuple[NodeFacts, ...] = ()
    progress: tuple[Progress, ...] = ()  # of the trials that have not ended
    live: bool = False  # a driver is at work on it
