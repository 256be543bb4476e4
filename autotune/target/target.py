"""A target file, validated and resolved."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.configs import Config
from autotune.stacks import Job, Stack
from autotune.target.commands import mentions
from autotune.target.knobs import Draft, Wiring
from autotune.target.references import Reading
from autotune.target.schema import TargetSection
from autotune.values.events import LogPatterns
from autotune.values.problem import Budget, Problem
from autotune.values.recipe import SEED, Recipe, Value
from autotune.values.reference import Reference
from autotune.values.secrets import secrets_in
from autotune.values.space import Space, Subset
from autotune.values.spec import Evaluation, Request
from autotune.values.trial import History

_SECRET = re.compile(r"(token|secret|passw(or)?d|credentials?|(api|access|private)[_-]?key|_[as]k)$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+@")


@dataclass(frozen=True)
class ReferenceSetup:
    config: Config | None = None
    stack: Stack | None = None
    devices: int | None = None


@dataclass(frozen=True)
class Target:
    path: Path
    name: str
    file: TargetSection  # as written
    reading: Reading
    reference_setup: ReferenceSetup
    wiring: Wiring
    own: Mapping[str, Value]  # what the user's job holds, before `trial.start`
    start: Recipe
    space: Space
    request: Request
    tried: History = ()
    evaluation: Evaluation | None = None
    checkpoint_args: tuple[str, ...] = ()
    cleanup: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def reference(self) -> Reference:
        return self.reading.reference

    @property
    def patterns(self) -> LogPatterns:
        return self.reading.patterns

    @property
    def log_format(self) -> str | None:
        return self.reading.log_format

    @property
    def steps(self) -> int | None:
        return self.reading.steps

    @property
    def job(self) -> Job:
        return self.wiring.job

    @property
    def stack(self) -> Stack | None:
        return self.wiring.stack

    @property
    def config(self) -> Config | None:
        return self.job.config

    @property
    def argv(self) -> tuple[str, ...]:
        return self.job.argv

    @property
    def workdir(self) -> Path:
        return self.job.workdir

    @property
    def budget(self) -> Budget:
        return Budget(self.file.budget.trials, self.file.budget.device_hours)

    @property
    def pruner(self) -> str | None:
        return self.file.pruner

    @property
    def has_seed_knob(self) -> bool:
        return self.wiring.reaches(SEED) or mentions(SEED, [*self.argv, *self.job.env.values()])

    @property
    def own_seed(self) -> Value:
        """What `{seed}` stands for when a run keeps the user's seed."""
        seed = self.file.trial.start.get(SEED, self.own.get(SEED))
        return seed if isinstance(seed, int) else 0

    @property
    def uses_kit(self) -> bool:
        return self.wiring.by_kit or any(isinstance(kind, Subset) and kind.auto for kind in self.space.values())

    def problem(self, seed: int = 0, parallel: int = 1) -> Problem:
        checkpoint = self.file.trial.from_checkpoint
        return Problem(
            reference=self.reference,
            start=self.start,
            space=self.space,
            budget=self.budget,
            confirm_runs=self.file.confirm.runs,
            sampler=self.file.sampler,
            seed=seed,
            has_seed_knob=self.has_seed_knob,
            steps=self.steps,
            devices=self.request.devices,
            checkpoint_until=checkpoint.until if checkpoint else None,
            parallel=parallel,
            forbids=self.forbids,
        )

    def forbids(self, recipe: Recipe) -> str | None:
        return self.wiring.forbids(self.departures(recipe)) if recipe.changes_from(self.start) else None

    def departures(self, recipe: Recipe) -> dict[str, Value]:
        """What has to be written for the user's job to mean this recipe: its changes, and `trial.start`'s."""
        values = {**self.file.trial.start, **recipe}
        return {knob: value for knob, value in values.items() if value != self.own.get(knob)}

    def trial_job(self, recipe: Recipe, seed: int | None) -> Draft:
        seeded = {} if seed is None else {SEED: seed}
        return self.wiring.write(self.departures(recipe) | seeded, isolated=True)

    @property
    def identity(self) -> dict[str, str]:
        """All that makes earlier trials meaningless when it is edited. Comments and layout do not count."""
        trial = self.file.trial
        words = [
            "***" if _SECRET.search(before) and before.startswith("-") else _without_secret(*word.partition("="))
            for before, word in zip(("", *self.argv), self.argv, strict=False)
        ]
        entries: dict[str, object] = {
            "reference.metric": self.reference.metric,
            "reference.take": self.reference.take,
            "trial.command": " ".join(words),
            "trial.config": _meaning(self.config),
            "trial.stack": trial.stack or "",
            "trial.resources": f"{self.request.devices:g} {self.request.device}",
            "trial.env": "\n".join(_variable(name, text) for name, text in sorted(self.job.env.items())),
        }
        entries |= {f"trial.knobs.{knob}": at.model_dump(exclude_defaults=True) for knob, at in trial.knobs.items()}
        entries |= {f"trial.start.{knob}": value for knob, value in trial.start.items()}
        return {label: _URL_PASSWORD.sub("***@", str(text)) for label, text in entries.items()}


def _without_secret(name: str, separator: str, value: object) -> str:
    return f"{name}{separator}{'***' if separator and _SECRET.search(name) else value}"


def _variable(name: str, text: str) -> str:
    """A URL keeps its host, whose edit still counts."""
    return f"{name}=***" if name in secrets_in({name: text}).values() else _without_secret(name, "=", text)


def _meaning(config: Config | None) -> str:
    if config is None or config.is_opaque:
        return config.text if config else ""
    return "\n".join(sorted(_without_secret(key, ": ", value) for key, value in config.leaves().items()))
