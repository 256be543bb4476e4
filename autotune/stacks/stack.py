"""A training repo, described as data."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

from autotune.configs import Config
from autotune.core.recipe import AMP_LEVEL, FULL_PRECISION, LOSS_SCALE, LR, SEED, WARMUP, Recipe, Value
from autotune.stacks import knobs
from autotune.stacks.job import Job
from autotune.stacks.knobs import Knob
from autotune.stacks.resolved_args import ResolvedArgs, Syntax, as_number

# Given the user's settings, the whole recipe and the knobs that it changes, yields each reason against it.
Rules = Callable[[ResolvedArgs, Recipe, Collection[str]], Iterable[str]]
Settings = Mapping[str, object]  # A value may be a function of the job's `ResolvedArgs`.
Setting = Callable[[ResolvedArgs], str | None]  # It tells which setting a job has for a purpose, if any.


@dataclass(frozen=True)
class Resume:
    """How an interrupted trial goes on from what it saved. It must keep its `{out}`."""

    checkpoint: str  # a glob inside `{out}`; `{checkpoint}` is its newest match
    settings: Settings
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
    in_trainer: bool = False  # true of the kit, which takes any knob from one variable and has no log of its own
    can_attach: bool = True  # its trainer is a Python process in which attach can apply knobs
    scale_key: str | None = None  # the loss scale's key, where a script may keep a copy of it under another
    refusals: tuple[str, ...] = ()  # regular expressions for the repo's way of refusing a recipe
    signature: tuple[str, ...] = ()  # config keys that point to this repo
    required: tuple[str, ...] = ()  # keys without which it does not start
    hints: tuple[str, ...] = ()  # keys that it has, like many others
    suffixes: tuple[str, ...] = (".yaml", ".yml")  # of its configs; `.sh` if it can be told by its flags
    code_marker: str | None = None  # a pattern in its trainer's code, where other scripts copy its flags
    metric_switch: Setting = lambda args: None  # the setting without which it prints no metric
    distribution_switch: Setting = lambda args: None  # the setting without which each card trains alone
    cards_needed: Callable[[ResolvedArgs], int | None] = lambda args: None  # if the config shards the model
    resume: Resume | None = None
    amp_levels: tuple[str, ...] = ()
    longest_warmup: Callable[[ResolvedArgs], float | None] = lambda args: None  # the run's length, in its unit
    final_lr: str = "min_lr"  # the setting that the schedule decays to
    output: str | None = None  # the setting that sends its checkpoints to `{out}`
    isolation: Settings = field(default_factory=dict)  # a trial's values for other settings, where the job has them on
    fresh_start: Mapping[str, Settings] = field(default_factory=dict)  # each setting that resumes, and how to undo it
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

    def write(self, job: Job, recipe: Mapping[str, Value], changed: Collection[str]) -> ResolvedArgs:
        args, whole = self.resolve(job), Recipe(self.read(job)) | recipe
        for knob in self.knobs_for(job):
            if knob in changed:
                self.bindings[knob].write(args, whole[knob], whole)
        if AMP_LEVEL in changed and whole[AMP_LEVEL] in FULL_PRECISION:
            _widen_dtypes(args)
        return args

    def isolate(self, job: Job) -> ResolvedArgs:
        """The job as a trial runs it: from the beginning, and with its output in its own folder."""
        args = self.resolve(job)
        for name in () if job.keeps_resume else filter(args.is_on, self.fresh_start):
            before = args.text(name)
            for setting in filter(args.is_on, self.fresh_start[name]):
                args.set(setting, self.fresh_start[name][setting])
            if args.text(name) != before:
                args.notes.append(f"trials ignore {name}: {before}; to resume, use trial.from_checkpoint")
        for name, value in {**({self.output: "{out}"} if self.output else {}), **self.isolation}.items():
            # A path in the trial's folder stays, since the user's evaluation may look there. A file is an input.
            is_kept = args.text(name).startswith(("{out}", "{dir}")) or args.text(name).endswith(".ckpt")
            if (name == self.output or args.is_on(name)) and not is_kept:
                args.set(name, value)
        return args

    def resumed(self, job: Job, keys: Mapping[str, object] | None = None) -> ResolvedArgs | None:
        """The edits for a trial that resumes, after those to its config's `keys`. `None` if this job cannot."""
        args = self.resolve(job)
        args.keys.update(keys or {})
        if self.resume is None or any(map(args.is_on, self.resume.unless)):
            return None
        for name, value in self.resume.settings.items():
            args.set(name, value)
        return args

    def forbids(self, job: Job, recipe: Mapping[str, Value]) -> str | None:
        """Why the repo would refuse the recipe or ignore one of its changes. The user's own job is never forbidden."""
        start = Recipe(self.read(job))
        whole = start | {knob: value for knob, value in recipe.items() if knob in start}
        changed = whole.changes_from(start)
        args = self.resolve(job)
        reasons = chain(self._shared_rules(args, whole, changed), self.rules(args, whole, changed))
        return next(reasons, None) if changed else None

    def _shared_rules(self, args: ResolvedArgs, recipe: Recipe, changed: Mapping[str, Value]) -> Iterable[str]:
        if AMP_LEVEL in changed and recipe[AMP_LEVEL] not in self.amp_levels:
            yield f"{self.name}'s amp levels are {', '.join(self.amp_levels)}, not {recipe[AMP_LEVEL]}"
        yield from knobs.scale_rules(recipe, changed)
        for knob in filter(changed.get, knobs.OF_DYNAMIC_SCALE if LOSS_SCALE in changed else ()):
            # A newly dynamic scale already has a start and a window, and naming them again would repeat a run.
            named, plain = (self.write(args.job, recipe | {knob: value}, changed) for value in (recipe[knob], None))
            if (named.keys, named.argv) == (plain.keys, plain.argv):
                yield f"{knob} is {recipe[knob]} anyway"
        warmup, length = as_number(changed.get(WARMUP)), self.longest_warmup(args)
        if WARMUP in changed and (warmup is None or warmup < 0):
            yield "a warm-up is a number, 0 or more"
        if warmup and length and 0 < length <= warmup:
            yield f"a warm-up of {warmup:g} would fill the whole run of {length:g}"
        lr, floor = as_number(changed.get(LR)), args.number(self.final_lr)
        if lr is not None and floor is not None and lr < floor:
            yield f"an LR of {lr:g} is below the schedule's final LR, {floor:g}"


def _widen_dtypes(args: ResolvedArgs) -> None:
    """Turning autocast off leaves the weights in half precision if another setting loads or builds them so."""
    for name in args.names():
        half = re.fullmatch(r"((?:torch\.|mstype\.)?)(?:(b?float16|half)|[bf][fp]16)", args.text(name))
        if half and re.search(r"(?<!amp_)dtype$|_type$", name):
            args.set(name, half[1] + ("float32" if half[2] else "fp32"))
