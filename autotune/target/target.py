"""A target file, validated and resolved."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from autotune import scoring
from autotune.configs import Config
from autotune.core.attach import Observed
from autotune.core.problem import Budget, Cure, Problem
from autotune.core.recipe import SEED, Recipe, Value
from autotune.core.reference import SAME_SEED
from autotune.core.secrets import secrets_in, secrets_in_text
from autotune.core.space import Space, Subset
from autotune.core.spec import Evaluation, Request
from autotune.core.trial import History
from autotune.stacks import Job, Stack, switches
from autotune.stacks.stack import Resume
from autotune.target.bindings import Wiring
from autotune.target.references import LogSpec
from autotune.target.schema import TargetSection


@dataclass(frozen=True)
class Target(LogSpec):
    path: Path
    name: str
    file: TargetSection  # as written
    wiring: Wiring
    own: Mapping[str, Value]  # what the user's job holds, before `trial.start`
    start: Recipe
    space: Space
    request: Request
    tried: History = ()
    evaluation: Evaluation | None = None
    checkpoint_args: tuple[str, ...] = ()
    resume: Resume | None = None  # `trial.resume`
    reference_config: Config | None = None
    record: Path | None = None  # `reference.record`
    cleanup: tuple[str, ...] = ()
    cures: tuple[Cure, ...] = ()  # for the pitfalls that `check` found
    notes: tuple[str, ...] = ()
    observed: Observed | None = None
    awaits_start: bool = False  # No run has yet shown attach the script's own values.
    unsupported: Mapping[str, str] = field(default_factory=dict)  # the knobs that attach cannot apply to it, and why

    @property
    def reference_logs(self) -> list[Path]:
        return [self.path.parent / Path(log).expanduser() for log in self.file.reference.log]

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
    def workdir(self) -> Path:
        return self.job.workdir

    @property
    def states_resources(self) -> bool:
        return bool(self.file.trial.resources)

    @property
    def pruner(self) -> str | None:
        return self.file.pruner

    @property
    def has_seed_knob(self) -> bool:
        return (self.wiring.reaches(SEED) and SEED not in self.unsupported) or self.wiring.has_seed_placeholder

    @property
    def own_seed(self) -> int:
        """What `{seed}` stands for when a run keeps the user's seed."""
        seed = self.file.trial.start.get(SEED, self.own.get(SEED))
        # The default is 1, as some trainers refuse 0. It is 0 for a curve, and where attach shifts the script's seeds.
        default = 0 if SEED in self.wiring.attached or self.reference.take == "curve" else 1
        return seed if isinstance(seed, int) else default

    @property
    def uses_kit(self) -> bool:
        is_probed = any(isinstance(kind, Subset) and kind.auto for kind in self.space.values())
        return self.wiring.by_kit or (is_probed and not self.wiring.attach)

    def problem(self, seed: int = 0, parallel: int = 1) -> Problem:
        checkpoint = self.file.trial.from_checkpoint
        return Problem(
            reference=self.reference,
            start=self.start,
            space=self.space,
            budget=Budget(self.file.budget.trials, self.file.budget.device_hours),
            confirm_runs=self.file.confirm.runs,
            sampler=self.file.sampler,
            seed=seed,
            has_seed_knob=self.has_seed_knob,
            accepts_same_seed=SAME_SEED in self.file.accept,
            own_seed=self.own_seed,
            steps=self.steps,
            devices=self.request.devices,
            checkpoint_until=checkpoint.until if checkpoint and not self.reference.window else None,
            parallel=parallel,
            attached=self.wiring.attached,
            awaits_start=self.awaits_start,
            cures=self.cures,
            diagnostics=switches.diagnostics(self.job, self.stack) if self.wiring.switches else (),
            dtype=self.wiring.dtype,
            forbids=self.forbids,
        )

    def forbids(self, recipe: Recipe) -> str | None:
        return self.wiring.forbids(self.overrides(recipe)) if recipe.changes_from(self.start) else None

    def overrides(self, recipe: Recipe) -> dict[str, Value]:
        """What has to be written for the user's job to mean this recipe: its changes, and `trial.start`'s."""
        values = {**self.file.trial.start, **recipe}
        return {knob: value for knob, value in values.items() if value != self.own.get(knob)}

    @cached_property
    def secrets(self) -> dict[str, str]:
        """The secrets in the target file and the config, each with the name of a variable that could hold it."""
        commands = (self.job.argv, self.evaluation.argv if self.evaluation else (), self.checkpoint_args)
        config = [self.config.text, *(f'{k}: "{v}"' for k, v in self.config.leaves().items())] if self.config else []
        return secrets_in_text("\n".join([*map(" ".join, commands), *config])) | secrets_in(self.job.env)

    @property
    def value_is_logged(self) -> bool:
        """Whether the goal is what the reference's logs end with. `init` copies it from there."""
        reference = replace(self.reference, needs_final_evaluation=False)
        scores = [scoring.score(curve, reference) for curve in reference.curves if reference.take != "curve"]
        found = (any(s and math.isclose(value, s, rel_tol=1e-4) for s in scores) for value in reference.values)
        return bool(scores) and all(found)

    @property
    def shared_outputs(self) -> list[str]:
        """The keys that read what a trial wrote from a place that is not the trial's own."""
        checkpoint = self.evaluation.checkpoint if self.evaluation else None
        globs = {"trial.log.files": self.file.trial.log.files, "trial.evaluate.checkpoint": [checkpoint or "{out}"]}
        return [key for key, texts in globs.items() if not all(re.search(r"\{(out|dir)\}", text) for text in texts)]
