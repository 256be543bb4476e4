"""A training repo, described as data."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

from autotune.configs import Config
from autotune.core.findings import Mismatch
from autotune.core.recipe import (
    AMP_LEVEL,
    LOSS_SCALE,
    LOSS_SCALE_START,
    LOSS_SCALE_WINDOW,
    LR,
    SEED,
    WARMUP,
    Recipe,
    Value,
    show_value,
)
from autotune.stacks.common import replicas
from autotune.stacks.job import Edits, Job
from autotune.stacks.knob_types import Knob
from autotune.stacks.resolved_args import ResolvedArgs, Syntax, as_number
from autotune.stacks.scaling import Dynamic, Fixed, policy_of
from autotune.stacks.training_setup import TrainingSetup

CARD_COUNT = "card-count"

# Given the user's settings, the whole recipe and the knobs that it changes, yields each reason against it.
Rules = Callable[[ResolvedArgs, Recipe, Collection[str]], Iterable[str]]
Switch = str | Callable[[ResolvedArgs], str | None] | None  # a setting, or the way to tell which one a job has


@dataclass(frozen=True)
class Resume:
    """How an interrupted trial goes on from what it saved. It must keep its `{out}`."""

    checkpoint: str  # a glob inside `{out}`; `{checkpoint}` is its newest match
    settings: Mapping[str, object]  # each goes where it takes effect; a function is given the job's `ResolvedArgs`
    unless: tuple[str, ...] = ()  # settings with which a checkpoint is not enough to go on from
    shared_state: str | None = None  # as in `core.spec.Resumption`
    last_line: str | None = None


@dataclass(frozen=True)
class Stack:
    name: str
    command: str  # a typical one, for `init`
    launcher: str = "msrun"  # the usual one for several cards
    init_args: Callable[[ResolvedArgs], list[str]] = lambda args: []  # what the typical command needs for this config
    bindings: Mapping[str, Knob] = field(default_factory=dict)
    cannot_set: Mapping[str, str] = field(default_factory=dict)  # knob to why
    syntax: Syntax = field(default_factory=Syntax)
    base_key: str | None = None  # the config key that names files to inherit from
    in_trainer: bool = False  # the kit: it takes any knob from one variable, and has no log of its own
    can_attach: bool = True  # its trainer is a Python process in which attach can apply knobs
    refusals: tuple[str, ...] = ()  # regular expressions for the repo's way of refusing a recipe
    signature: tuple[str, ...] = ()  # config keys that point to this repo
    required: tuple[str, ...] = ()  # keys without which it does not start
    hints: tuple[str, ...] = ()  # keys that it has, like many others
    suffixes: tuple[str, ...] = (".yaml", ".yml")  # of its configs; `.sh` if it can be told by its flags
    code_marker: str | None = None  # where others copy its flags: a regular expression that its trainer's code has
    metric_switch: Switch = None  # the setting without which it prints no metric
    distribution_switch: Switch = None  # the setting without which each card trains alone
    cards_needed: Callable[[ResolvedArgs], int | None] = lambda args: None  # if the config shards the model
    resume: Resume | None = None
    amp_levels: tuple[str, ...] = ()
    longest_warmup: Callable[[ResolvedArgs], float | None] = lambda args: None  # the run's length, in its unit
    final_lr: str = "min_lr"  # the setting that the schedule decays to
    outputs: Callable[[ResolvedArgs], None] = lambda args: None  # sends them to `{out}`
    fresh_start: Callable[[ResolvedArgs], None] = lambda args: None  # turns the user's own resume off
    rules: Rules = lambda args, recipe, changed: ()
    setup: Callable[[ResolvedArgs], TrainingSetup] = lambda args: TrainingSetup()
    pitfalls: Callable[[ResolvedArgs], Iterable[Mismatch]] = lambda args: ()
    cautions: Callable[[ResolvedArgs], Iterable[str]] = lambda args: ()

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
            return self.bindings[knob].why_not(self.resolve(job))
        return None if self.in_trainer else self.cannot_set.get(knob, f"{self.name} has no such setting")

    def resolve(self, job: Job) -> ResolvedArgs:
        return ResolvedArgs(job, self.syntax)

    def match_score(self, config: Config) -> int:
        if config.path.suffix.lower() not in self.suffixes or not all(key in config for key in self.required):
            return 0
        return 3 * sum(key in config for key in self.signature) + sum(key in config for key in self.hints)

    def switch_name(self, switch: Switch, job: Job) -> str | None:
        return switch(self.resolve(job)) if callable(switch) else switch

    def is_distributed(self, job: Job) -> bool:
        switch = self.switch_name(self.distribution_switch, job)
        return switch is not None and self.resolve(job).is_on(switch)

    def read(self, job: Job) -> dict[str, Value]:
        args = self.resolve(job)
        return {knob: self.bindings[knob].read(args) for knob in self.knobs_for(job) if knob != SEED}

    def write(self, job: Job, recipe: Mapping[str, Value], changed: Collection[str]) -> Edits:
        args, whole = self.resolve(job), Recipe(self.read(job)) | recipe
        for knob in self.knobs_for(job):
            if knob in changed:
                self.bindings[knob].write(args, whole[knob], whole)
        return args.edits()

    def isolate(self, job: Job) -> Edits:
        args = self.resolve(job)
        if not job.keeps_resume:
            self.fresh_start(args)
        self.outputs(args)
        return args.edits()

    def resumed(self, job: Job, keys: Mapping[str, object] | None = None) -> Edits | None:
        """The edits for a trial that resumes, after those to its config's `keys`. `None` if this job cannot."""
        args = self.resolve(job)
        args.keys.update(keys or {})
        if self.resume is None or any(map(args.is_on, self.resume.unless)):
            return None
        for name, value in self.resume.settings.items():
            args.set(name, value(args) if callable(value) else value)
        return args.edits()

    def forbids(self, job: Job, recipe: Mapping[str, Value]) -> str | None:
        """Why the repo would refuse the recipe or ignore one of its changes. The user's own job is never forbidden."""
        start = Recipe(self.read(job))
        whole = start | {knob: value for knob, value in recipe.items() if knob in start}
        changed = whole.changes_from(start)
        if not changed:
            return None
        args = self.resolve(job)
        reasons = chain(
            self._precision_rules(whole, changed),
            self.rules(args, whole, changed),
            self._schedule_rules(args, changed),
            self._idle(job, whole, changed),
        )
        return next(reasons, None)

    def findings(self, job: Job) -> Iterator[Mismatch]:
        """What is wrong with the job, whatever the reference."""
        args, switch = self.resolve(job), self.switch_name(self.distribution_switch, job)
        if switch and replicas(args, switch) < int(job.devices):
            yield Mismatch(
                "not-distributed",
                f"The trial takes {job.devices:g} devices but {switch} is off, so they share no gradients "
                f"and the global batch is one device's. Turn {switch} on.",
            )
        if (needed := self.cards_needed(args)) and needed != job.devices:
            yield Mismatch(
                CARD_COUNT,
                f"The config's parallel sizes multiply to {needed} cards, but a trial has {job.devices:g}. "
                "Change trial.resources and trial.nodes, or those sizes.",
            )
        yield from self.pitfalls(args)

    def _schedule_rules(self, args: ResolvedArgs, changed: Mapping[str, Value]) -> Iterable[str]:
        warmup, length = as_number(changed.get(WARMUP)), self.longest_warmup(args)
        if WARMUP in changed and (warmup is None or warmup < 0):
            yield "a warm-up is a number, 0 or more"
        if warmup and length and 0 < length <= warmup:
            yield f"a warm-up of {warmup:g} would fill the whole run of {length:g}"
        lr, floor = as_number(changed.get(LR)), args.number(self.final_lr)
        if lr is not None and floor is not None and lr < floor:
            yield f"an LR of {lr:g} is below the schedule's final LR, {floor:g}"

    def _idle(self, job: Job, recipe: Recipe, changed: Mapping[str, Value]) -> Iterable[str]:
        """A newly dynamic scale already has a start and a window, and naming them again would repeat a run."""
        for knob in (LOSS_SCALE_START, LOSS_SCALE_WINDOW):
            is_named = LOSS_SCALE in changed and changed.get(knob) is not None
            if is_named and self.write(job, recipe, changed) == self.write(job, recipe | {knob: None}, changed):
                yield f"{knob} is {show_value(recipe[knob])} anyway"

    def _precision_rules(self, recipe: Recipe, changed: Mapping[str, Value]) -> Iterable[str]:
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
