"""A study as it stands, running or finished: all that a report needs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autotune.core.attach import Observed
from autotune.core.comparison import PortComparison
from autotune.core.decisions import Verdict
from autotune.core.problem import Problem
from autotune.core.recipe import Recipe
from autotune.core.spec import NodeFacts, Progress
from autotune.core.trial import History


@dataclass(frozen=True)
class Export:
    """A recipe in the forms that a user's repo takes."""

    recipe: Recipe
    patch: str = ""  # the config's edits, as a diff with `<secret N>` for each secret; empty when no value changes
    config_path: str | None = None  # the user's config, absolute
    workdir: str = ""
    uses_kit: bool = False
    config_before: str = ""  # only in format 1: the config's text, without its secrets
    elsewhere: tuple[str, ...] = ()  # the changes that go by flag, by variable or through the kit
    argv: tuple[str, ...] = ()  # `command` in parts, with `{config}` still to be filled
    env: tuple[tuple[str, str], ...] = ()
    script: str | None = None  # the trainer's Python file, absolute
    changes: Recipe | None = None  # the part of `recipe` that differs from the start; None in older studies
    attached: Recipe = field(default_factory=lambda: Recipe({}))  # the changes to apply inside the trainer's process
    observed: Observed | None = None  # the script that they apply to
    folder: str | None = None  # where the run folder was, absolute
    secret_names: tuple[str, ...] = ()  # the variables that stand for secrets in `argv` and `env`, as `${NAME}`
    window: tuple[int, int] | None = None  # the only steps on which it was tried
    emulated: str | None = None  # the chip whose arithmetic its trials imitated
    config_digest: str | None = None  # of the config that `patch` applies to; None in format 1, which has its text

    @property
    def coverage(self) -> str | None:
        steps = self.window and "on steps {} to {} only, and not on the whole run".format(*self.window)
        chip = self.emulated and f"in emulated {self.emulated} arithmetic, and not on that chip"
        return " ".join(f"This recipe was tried {how}." for how in (steps, chip) if how) or None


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
    elapsed: Mapping[int, float] = field(default_factory=dict)  # seconds since each trial in `progress` began
    comparison: PortComparison | None = None  # with reference.record
    emulated: str | None = None
    broken_premise: str | None = None  # why the study was stopped, so that no trial can be said to have passed
