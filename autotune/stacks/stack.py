"""A training repo, described as data."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from autotune.configs import Config
from autotune.core.recipe import AMP_LEVEL, FULL_PRECISION, LOSS_SCALE, LR, SEED, WARMUP, Recipe, Value
from autotune.stacks.job import Job, ResolvedArgs, Syntax, as_number
from autotune.stacks.knobs import OF_DYNAMIC_SCALE, Dynamic, Knob, Settings, policy_of

# Given the user's settings, the whole recipe and the knobs that it changes, this yields each reason against it.
Rules = Callable[[ResolvedArgs, Recipe, Collection[str]], Iterable[str]]
FindSetting = Callable[[ResolvedArgs], str | None]


@dataclass(frozen=True)
class StackSignature:
    """How a repo is recognised. Keys are separated by spaces."""

    own: str = ""  # config keys that point to this repo
    shared: str = ""  # keys that it has, like many others
    suffixes: tuple[str, ...] = (".yaml", ".yml")  # of its configs; `.sh` if it can be told by its flags
    required: str = ""  # keys without which it does not start
    code: str | None = None  # a pattern in its trainer's code, for a repo whose flags other scripts copy

    def score(self, config: Config) -> int:
        if config.path.suffix.lower() not in self.suffixes or not all(key in config for key in self.required.split()):
            return 0
        return 3 * sum(key in config for key in self.own.split()) + sum(key in config for key in self.shared.split())


@dataclass(frozen=True)
class Resume:
    """How an interrupted trial goes on from what it saved. It must keep its `{out}`."""

    checkpoint: str  # a glob inside `{out}`; `{checkpoint}` is its newest match
    settings: Settings = field(default_factory=dict)
    args: tuple[str, ...] = ()  # arguments to add
    unless: tuple[str, ...] = ()  # settings with which a checkpoint is not enough to go on from
    shared_state: str | None = None  # This and `last_line` are explained in `core.spec.Resumption`.
    last_line: str | None = None


@dataclass(frozen=True)
class Stack:
    name: str
    framework: Literal["mindspore", "torch"] | None  # Attach needs one of the two.
    command: str  # a typical one
    signature: StackSignature = field(default_factory=StackSignature)
    # These fields say where the repo's values go.
    bindings: Mapping[str, Knob] = field(default_factory=dict)
    syntax: Syntax = field(default_factory=Syntax)
    base_key: str | None = None  # the config key that names files to inherit from
    metric_switch: FindSetting = lambda args: None  # the setting without which it prints no metric
    distribution_switch: FindSetting = lambda args: None  # the setting without which each card trains alone
    # These fields keep trials apart.
    output: str | None = None  # the setting that sends its checkpoints to `{out}`
    isolation: Settings = field(default_factory=dict)  # a trial's values for other settings, where the job has them on
    fresh_start: Mapping[str, Settings] = field(default_factory=dict)  # each setting that resumes, and how to undo it
    resume: Resume | None = None
    # These fields say what the repo forbids.
    rules: Rules = lambda args, recipe, changed: ()
    longest_warmup: Callable[[ResolvedArgs], float | None] = lambda args: None  # the run's length, in its unit
    final_lr: str = "min_lr"  # the setting that the schedule decays to
    refusals: tuple[str, ...] = ()  # regular expressions for the repo's way of refusing a recipe

    @property
    def is_kit(self) -> bool:
        """The kit is no repo: it hands any script any knob, and has no log of its own."""
        return self.name == "kit"

    def resolve(self, job: Job) -> ResolvedArgs:
        return ResolvedArgs(job, self.syntax)

    def knobs_for(self, job: Job) -> tuple[str, ...]:
        return tuple(knob for knob in self.bindings if self.why_not(job, knob) is None)

    def why_not(self, job: Job, knob: str) -> str | None:
        """Why this job cannot set the knob, or `None` if it can."""
        if knob not in self.bindings:
            return None if self.is_kit else f"{self.name} has no setting for it"
        why_not = self.bindings[knob].why_not
        return why_not(self.resolve(job)) if why_not else None

    def is_distributed(self, job: Job) -> bool:
        args = self.resolve(job)
        return bool((switch := self.distribution_switch(args)) and args.is_on(switch))

    def read(self, job: Job) -> dict[str, Value]:
        return {knob: self.bindings[knob].read(self.resolve(job)) for knob in self.knobs_for(job) if knob != SEED}

    def write(self, args: ResolvedArgs, changes: Mapping[str, Value]) -> ResolvedArgs:
        recipe = Recipe(self.read(args.job)) | changes
        for knob in self.knobs_for(args.job):
            if knob in changes:
                self.bindings[knob].write(args, recipe[knob], recipe)
        if changes.get(AMP_LEVEL) in FULL_PRECISION:
            _widen_dtypes(args)
        return args

    def isolate(self, args: ResolvedArgs) -> ResolvedArgs:
        """Edits a job so that it starts from the beginning, and writes into the trial's own folder."""
        for name in () if args.job.keeps_resume else filter(args.is_on, self.fresh_start):
            before = args.text(name)
            args.update({setting: value for setting, value in self.fresh_start[name].items() if args.is_on(setting)})
            if args.text(name) != before:
                args.notes.append(f"trials ignore {name}: {before}; to resume, use trial.from_checkpoint")
        for name, value in {**({self.output: "{out}"} if self.output else {}), **self.isolation}.items():
            # A path in the trial's folder stays, since the user's evaluation may look there. A file is an input.
            is_kept = args.text(name).startswith(("{out}", "{dir}")) or args.text(name).endswith(".ckpt")
            if (name == self.output or args.is_on(name)) and not is_kept:
                args.set(name, value)
        return args

    def resume_for(self, args: ResolvedArgs) -> Resume | None:
        return None if self.resume and any(map(args.is_on, self.resume.unless)) else self.resume

    def forbids(self, job: Job, changes: Mapping[str, Value]) -> str | None:
        """Why the repo would refuse the changes or ignore one of them. The user's own job is never forbidden."""
        start, args = Recipe(self.read(job)), self.resolve(job)
        changed = {knob: value for knob, value in changes.items() if value != start.get(knob, value)}
        recipe = start | changed
        shared = chain(self._limits(args, changed), self._scale_rules(job, recipe, changed))
        return next(chain(shared, self.rules(args, recipe, changed)), None) if changed else None

    def _limits(self, args: ResolvedArgs, changed: Mapping[str, Value]) -> Iterator[str]:
        if AMP_LEVEL in changed and changed[AMP_LEVEL] not in (levels := self.bindings[AMP_LEVEL].choices):
            yield f"{self.name}'s amp levels are {', '.join(levels)}, not {changed[AMP_LEVEL]}"
        warmup, length = as_number(changed.get(WARMUP)), self.longest_warmup(args)
        if WARMUP in changed and (warmup is None or warmup < 0):
            yield "a warm-up is a number, 0 or more"
        if warmup and length and 0 < length <= warmup:
            yield f"a warm-up of {warmup:g} would fill the whole run of {length:g}"
        lr, floor = as_number(changed.get(LR)), args.number(self.final_lr)
        if lr is not None and floor is not None and lr < floor:
            yield f"an LR of {lr:g} is below the schedule's final LR, {floor:g}"

    def _scale_rules(self, job: Job, recipe: Recipe, changed: Mapping[str, Value]) -> Iterator[str]:
        policy = policy_of(recipe)
        if LOSS_SCALE in changed and not (isinstance(policy, Dynamic) or (policy and policy.scale >= 1)):
            yield f"a loss scale is a number that is not below 1, `dynamic` or `none`, and not {recipe[LOSS_SCALE]}"
        for knob in (knob for knob in OF_DYNAMIC_SCALE if changed.get(knob) is not None):
            if not isinstance(policy, Dynamic):
                yield f"{knob} does nothing unless the loss scale is dynamic"
            if (as_number(changed[knob]) or 0) < 1:
                yield f"{knob} must be a number, 1 or more"
            # A newly dynamic scale already has a start and a window, and naming them again would repeat a run.
            named, plain = (self.write(self.resolve(job), edit) for edit in (changed, {**changed, knob: None}))
            if LOSS_SCALE in changed and (named.keys, named.argv) == (plain.keys, plain.argv):
                yield f"{knob} is {recipe[knob]} anyway"
        is_scaled = self.framework != "torch" or recipe.get(AMP_LEVEL) == "fp16"
        if not is_scaled and changed.keys() & {LOSS_SCALE, *OF_DYNAMIC_SCALE}:
            yield "only fp16 uses a loss scale here"


def _widen_dtypes(args: ResolvedArgs) -> None:
    """Sets every half dtype to fp32, since turning autocast off leaves weights that were built in half precision."""
    for name in args.names():
        half = re.fullmatch(r"((?:torch\.|mstype\.)?)(?:(b?float16|half)|[bf][fp]16)", args.text(name))
        if half and re.search(r"(?<!amp_)dtype$|_type$", name):
            args.set(name, half[1] + ("float32" if half[2] else "fp32"))
