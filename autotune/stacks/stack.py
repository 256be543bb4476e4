"""A training repo, described as data."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

from autotune.configs import Config
from autotune.core.recipe import (
    AMP_LEVEL,
    FULL_PRECISION,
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
from autotune.stacks.job import Edits, Job
from autotune.stacks.knobs import Dynamic, Fixed, Knob, policy_of
from autotune.stacks.resolved_args import ResolvedArgs, Syntax, as_number

# Given the user's settings, the whole recipe and the knobs that it changes, yields each reason against it.
Rules = Callable[[ResolvedArgs, Recipe, Collection[str]], Iterable[str]]
Setting = Callable[[ResolvedArgs], str | None]  # It tells which setting a job has for a purpose, if any.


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
    syntax: Syntax = field(default_factory=Syntax)
    base_key: str | None = None  # the config key that names files to inherit from
    in_trainer: bool = False  # the kit: it takes any knob from one variable, and has no log of its own
    can_attach: bool = True  # its trainer is a Python process in which attach can apply knobs
    scale_key: str | None = None  # the loss scale's key, where a script may keep a copy of it under another
    refusals: tuple[str, ...] = ()  # regular expressions for the repo's way of refusing a recipe
    signature: tuple[str, ...] = ()  # config keys that point to this repo
    required: tuple[str, ...] = ()  # keys without which it does not start
    hints: tuple[str, ...] = ()  # keys that it has, like many others
    suffixes: tuple[str, ...] = (".yaml", ".yml")  # of its configs; `.sh` if it can be told by its flags
    code_marker: str | None = None  # where others copy its flags: a regular expression that its trainer's code has
    metric_switch: Setting = lambda args: None  # the setting without which it prints no metric
    distribution_switch: Setting = lambda args: None  # the setting without which each card trains alone
    cards_needed: Callable[[ResolvedArgs], int | None] = lambda args: None  # if the config shards the model
    resume: Resume | None = None
    amp_levels: tuple[str, ...] = ()
    longest_warmup: Callable[[ResolvedArgs], float | None] = lambda args: None  # the run's length, in its unit
    final_lr: str = "min_lr"  # the setting that the schedule decays to
    outputs: Callable[[ResolvedArgs], None] = lambda args: None  # sends them to `{out}`
    fresh_start: Callable[[ResolvedArgs], None] = lambda args: None  # turns the user's own resume off
    rules: Rules = lambda args, recipe, changed: ()

    @property
    def log_format(self) -> str | None:
        return None if self.in_trainer else self.name

    def knobs_for(self, job: Job) -> tuple[str, ...]:
        return tuple(knob for knob in self.bindings if self.why_not(job, knob) is None)

    def why_not(self, job: Job, knob: str) -> str | None:
        """Why this job cannot set the knob, or `None` if it can."""
        if knob not in self.bindings:
            return None if self.in_trainer else f"{self.name} has no setting for it"
        why_not = self.bindings[knob].why_not
        return why_not(self.resolve(job)) if why_not else None

    def resolve(self, job: Job) -> ResolvedArgs:
        return ResolvedArgs(job, self.syntax)

    def match_score(self, config: Config) -> int:
        if config.path.suffix.lower() not in self.suffixes or not all(key in config for key in self.required):
            return 0
        return 3 * sum(key in config for key in self.signature) + sum(key in config for key in self.hints)

    def is_distributed(self, job: Job) -> bool:
        args = self.resolve(job)
        return bool((switch := self.distribution_switch(args)) and args.is_on(switch))

    def read(self, job: Job) -> dict[str, Value]:
        args = self.resolve(job)
        return {knob: self.bindings[knob].read(args) for knob in self.knobs_for(job) if knob != SEED}

    def write(self, job: Job, recipe: Mapping[str, Value], changed: Collection[str]) -> Edits:
        args, whole = self.resolve(job), Recipe(self.read(job)) | recipe
        for knob in self.knobs_for(job):
            if knob in changed:
                self.bindings[knob].write(args, whole[knob], whole)
        if AMP_LEVEL in changed and whole[AMP_LEVEL] in FULL_PRECISION:
            _widen_dtypes(args)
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


def _widen_dtypes(args: ResolvedArgs) -> None:
    """Turning autocast off leaves the weights in half precision if another setting loads or builds them so."""
    for name in args.names():
        half = re.fullmatch(r"((?:torch\.|mstype\.)?)(?:(b?float16|half)|[bf][fp]16)", args.text(name))
        if half and re.search(r"(?<!amp_)dtype$|_type$", name):
            args.set(name, half[1] + ("float32" if half[2] else "fp32"))
