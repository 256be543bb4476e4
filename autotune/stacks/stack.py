"""A training repo, described as data."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING

from autotune.stacks.job import Edits, Job
from autotune.stacks.knobs import Knob
from autotune.stacks.meaning import Meaning
from autotune.stacks.scaling import Dynamic, Fixed, policy_of
from autotune.stacks.settings import Settings, Syntax, as_number
from autotune.values.findings import Mismatch
from autotune.values.recipe import (
    AMP_LEVEL,
    LOSS_SCALE,
    LOSS_SCALE_START,
    LOSS_SCALE_WINDOW,
    SEED,
    Recipe,
    Value,
    show_value,
)

if TYPE_CHECKING:
    from autotune.configs import Config

# Given the user's settings, the whole recipe and the knobs that it changes, yields each reason against it.
Rules = Callable[[Settings, Recipe, Collection[str]], Iterable[str]]


@dataclass(frozen=True)
class Stack:
    name: str
    command: str  # a typical one, for `init`
    bindings: Mapping[str, Knob] = field(default_factory=dict)
    cannot_set: Mapping[str, str] = field(default_factory=dict)  # knob to why
    syntax: Syntax = field(default_factory=Syntax)
    base_key: str | None = None  # the config key that names files to inherit from
    in_trainer: bool = False  # the kit: it takes any knob from one variable, and has no log of its own
    refusals: tuple[str, ...] = ()  # regular expressions for the repo's way of refusing a recipe
    signature: tuple[str, ...] = ()  # config keys that point to this repo
    hints: tuple[str, ...] = ()  # keys that it has, like many others
    metric_switch: str | None = None  # the setting without which it prints no metric
    amp_levels: tuple[str, ...] = ()
    outputs: Callable[[Settings], None] = lambda settings: None  # sends them to `{out}` and stops any resume
    rules: Rules = lambda settings, recipe, changed: ()
    meaning: Callable[[Settings], Meaning] = lambda settings: Meaning()
    traps: Callable[[Settings], Iterable[Mismatch]] = lambda settings: ()

    @property
    def log_format(self) -> str | None:
        return None if self.in_trainer else self.name

    @property
    def search_space(self) -> str:
        return self.name

    @property
    def knobs(self) -> tuple[str, ...]:
        """Those that some job on this stack can set."""
        return tuple(self.bindings)

    def knobs_for(self, job: Job) -> tuple[str, ...]:
        return tuple(knob for knob in self.bindings if self.why_not(job, knob) is None)

    def why_not(self, job: Job, knob: str) -> str | None:
        """Why this job cannot set the knob, or `None` if it can."""
        if knob in self.bindings:
            return self.bindings[knob].obstacle(self.settings(job))
        return None if self.in_trainer else self.cannot_set.get(knob, f"{self.name} has no such setting")

    def settings(self, job: Job) -> Settings:
        return Settings(job, self.syntax)

    def likeness(self, config: Config) -> int:
        return 3 * sum(key in config for key in self.signature) + sum(key in config for key in self.hints)

    def read(self, job: Job) -> dict[str, Value]:
        settings = self.settings(job)
        return {knob: self.bindings[knob].read(settings) for knob in self.knobs_for(job) if knob != SEED}

    def write(self, job: Job, recipe: Mapping[str, Value], changed: Collection[str]) -> Edits:
        settings, whole = self.settings(job), Recipe(self.read(job)) | recipe
        for knob in self.knobs_for(job):
            if knob in changed:
                self.bindings[knob].write(settings, whole[knob], whole)
        return settings.edits()

    def isolate(self, job: Job) -> Edits:
        settings = self.settings(job)
        self.outputs(settings)
        return settings.edits()

    def forbids(self, job: Job, recipe: Mapping[str, Value]) -> str | None:
        """Why the repo would refuse the recipe or ignore one of its changes. The user's own job is never forbidden."""
        start = Recipe(self.read(job))
        whole = start | {knob: value for knob, value in recipe.items() if knob in start}
        changed = whole.changes_from(start)
        if not changed:
            return None
        own_rules = self.rules(self.settings(job), whole, changed)
        return next(chain(self._shared_rules(whole, changed), own_rules, self._idle(job, whole, changed)), None)

    def _idle(self, job: Job, recipe: Recipe, changed: Mapping[str, Value]) -> Iterable[str]:
        """A newly dynamic scale already has a start and a window, and naming them again would repeat a run."""
        for knob in (LOSS_SCALE_START, LOSS_SCALE_WINDOW):
            is_named = LOSS_SCALE in changed and changed.get(knob) is not None
            if is_named and self.write(job, recipe, changed) == self.write(job, recipe | {knob: None}, changed):
                yield f"{knob} is {show_value(recipe[knob])} anyway"

    def _shared_rules(self, recipe: Recipe, changed: Mapping[str, Value]) -> Iterable[str]:
        if AMP_LEVEL in changed and recipe[AMP_LEVEL] not in self.amp_levels:
            yield f"{self.name}'s amp levels are {', '.join(self.amp_levels)}, not {show_value(recipe[AMP_LEVEL])}"
        policy = policy_of(recipe)
        if LOSS_SCALE in changed and policy is None:
            yield f"a loss scale is a number, `dynamic` or `none`, not {show_value(recipe[LOSS_SCALE])}"
        if LOSS_SCALE in changed and isinstance(policy, Fixed) and policy.scale < 1:
            yield "a loss scale cannot be below 1"
        for knob in (LOSS_SCALE_START, LOSS_SCALE_WINDOW):
            if changed.get(knob) is not None and not isinstance(policy, Dynamic):
                yield f"{knob} does nothing unless the loss scale is dynamic"
            if changed.get(knob) is not None and (as_number(changed[knob]) or 0) < 1:
                yield f"{knob} must be a number, 1 or more"
