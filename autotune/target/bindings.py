"""Where each knob's value goes, and the job that a recipe makes of the user's own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from autotune.commands import flags
from autotune.commands.flags import Argv, add_args, drop_args, has_args
from autotune.configs.tree import scalar
from autotune.core.attach import ATTACH_KNOBS
from autotune.core.recipe import (
    AMP_LEVEL,
    CPU_OPS,
    FP32_OPS,
    FULL_PRECISION,
    LOSS_SCALE,
    LR_FACTOR,
    OVERFLOW_MODE,
    SEED,
    SWITCHES,
    WARMUP,
    Recipe,
    Value,
    number,
    show_value,
)
from autotune.core.space import names_in
from autotune.stacks import Job, Stack, switches
from autotune.stacks.resolved_args import ResolvedArgs, Syntax
from autotune.target.commands import mentions

# Attach's knobs that every recipe holds. The first run shows the script's own amp level and loss scale.
_ATTACH_START: Mapping[str, Value] = {
    AMP_LEVEL: None,
    FP32_OPS: (),
    CPU_OPS: (),
    LOSS_SCALE: None,
    LR_FACTOR: 1,
    WARMUP: 0,
}


@dataclass
class Draft:
    """A job while it is being edited."""

    argv: Argv
    env: dict[str, str]
    keys: dict[str, object] = field(default_factory=dict)
    attached: dict[str, Value] = field(default_factory=dict)  # applied inside the trainer's process
    kit_recipe: dict[str, Value] | None = None  # what `autotune_kit.get` answers

    def take(self, edits: ResolvedArgs) -> None:
        self.argv = edits.argv
        self.env |= edits.env
        self.keys |= edits.keys


@dataclass(frozen=True)
class Choice:
    """What one value of a knob sets."""

    keys: Mapping[str, Any]
    args: Argv
    env: Mapping[str, str]

    @property
    def size(self) -> int:
        return len(self.keys) + len(self.args) + len(self.env)

    def holds_in(self, job: Job) -> bool:
        return (
            all(job.config is not None and job.config.get(key) == value for key, value in self.keys.items())
            and has_args(job.argv, self.args)
            and all(job.env.get(name) == text for name, text in self.env.items())
        )


@dataclass(frozen=True)
class Binding:
    """One entry of `trial.knobs`."""

    key: str | None = None
    flag: str | None = None
    env: str | None = None
    values: Mapping[Value, Choice] = field(default_factory=dict)

    @property
    def takes_any_value(self) -> bool:
        return bool(self.key or self.flag or self.env)

    @property
    def keys(self) -> list[str]:
        return [*([self.key] if self.key else []), *(key for choice in self.values.values() for key in choice.keys)]

    def choice_for(self, value: Value) -> Choice | None:
        return next((choice for name, choice in self.values.items() if same(name, value)), None)

    def read(self, job: Job, is_list: bool) -> Any:
        """The value that the user's job has; `None` if it does not say."""
        held = [name for name, choice in self.values.items() if choice.holds_in(job)]
        fullest = max(held, key=lambda name: self.values[name].size, default=None)
        plain = self._read_plain(job, is_list)
        return fullest if held and (plain is None or self.values[fullest].size) else plain

    def _read_plain(self, job: Job, is_list: bool) -> Any:
        if self.flag and (words := flags.flag_values(job.argv, self.flag)):
            return words if is_list else scalar(words[0])
        if self.env and self.env in job.env:
            text = job.env[self.env]
            return tuple(filter(None, text.split(","))) if is_list else scalar(text)
        value = job.config.get(self.key) if self.key and job.config else None
        return tuple(value) if isinstance(value, list) else value

    def write(self, draft: Draft, value: Value, is_list: bool) -> None:
        chosen = self.choice_for(value)
        for other in self.values.values():
            if other is not chosen:
                draft.argv = drop_args(draft.argv, other.args)
                draft.env = {name: text for name, text in draft.env.items() if other.env.get(name) != text}
        if chosen:
            draft.argv = add_args(draft.argv, chosen.args)
            draft.keys |= chosen.keys
            draft.env |= chosen.env
            return
        words = tuple(map(_word, value)) if isinstance(value, tuple) else None if value is None else _word(value)
        if self.key:
            draft.keys[self.key] = value
        if self.flag:
            draft.argv = flags.set_flag(draft.argv, self.flag, () if is_list and words is None else words)
        if self.env:
            draft.env.pop(self.env, None)
            draft.env |= {} if words is None else {self.env: words if isinstance(words, str) else ",".join(words)}


def _word(value: Value) -> str:
    return repr(float(value)) if isinstance(value, float) else show_value(value)


def same(one: Value, other: Value) -> bool:
    """1024, 1024.0 and "1024" are one value, and 1 and true are two."""
    return show_value(one) == show_value(other)


@dataclass(frozen=True)
class Wiring:
    job: Job  # as the user wrote it
    stack: Stack | None
    bindings: Mapping[str, Binding]  # the user's, which override the stack's
    lists: frozenset[str]  # the knobs whose values are lists
    attach: bool = False
    observes_level: bool = False  # A stack's fp32 is left to attach, which sees whether the script casts all the same.
    half_weights: bool = False  # Attach saw half-precision weights or buffers, which no flag may be able to undo.
    scale_copies: tuple[Binding, ...] = ()  # further places that hold the loss scale, and move with it

    @property
    def by_kit(self) -> bool:
        """The kit hands the trainer any knob, whatever its name."""
        return self.stack is not None and self.stack.in_trainer

    @cached_property
    def of_stack(self) -> tuple[str, ...]:
        settable = self.stack.knobs_for(self.job) if self.stack else ()
        return tuple(knob for knob in settable if knob not in (*self.bindings, *[AMP_LEVEL] * self.observes_level))

    @cached_property
    def switches(self) -> tuple[str, ...]:
        found = switches.available(self._resolve(self.job), self.stack, attach=self.attach)
        return () if SWITCHES in self.bindings else found

    def _resolve(self, job: Job) -> ResolvedArgs:
        return ResolvedArgs(job, self.stack.syntax if self.stack else Syntax())

    @cached_property
    def dtype(self) -> str | None:
        """The half type, if the config names it. A job that it calls fp32 may still cast, or be rounded by its chip."""
        binding, of_stack = self.bindings.get(AMP_LEVEL), self.stack.read(self.job) if self.stack else {}
        level = binding.read(self.job, is_list=False) if binding else of_stack.get(AMP_LEVEL)
        return "bf16" if level in ("bf16", "bfloat16") else "fp16" if level in ("fp16", "float16") else None

    @cached_property
    def attached(self) -> tuple[str, ...]:
        """The knobs that only attach can apply. A key or a flag always wins, since it exports best."""
        bound = {*self.bindings, *self.of_stack, *([SEED] if self.has_seed_placeholder else [])}
        if AMP_LEVEL in bound and self.dtype:  # Its amp level names the half type.
            bound.add("amp_dtype")
        return tuple(knob for knob in ATTACH_KNOBS if knob not in bound) if self.attach and not self.by_kit else ()

    @property
    def shares_pins(self) -> bool:
        """The stack has a list of fp32 ops, and attach pins those that it cannot take."""
        return self.attach and FP32_OPS in self.of_stack

    @property
    def in_process(self) -> tuple[str, ...]:
        """The knobs that attach applies, wholly or in part."""
        return (*self.attached, FP32_OPS) if self.shares_pins else self.attached

    @property
    def has_seed_placeholder(self) -> bool:
        return mentions(SEED, [*self.job.argv, *self.job.env.values()])

    def reaches(self, knob: str) -> bool:
        is_switch_list = knob == SWITCHES and bool(self.switches)
        return self.by_kit or is_switch_list or knob in (*self.bindings, *self.of_stack, *self.attached)

    def read(self) -> dict[str, Any]:
        found: dict[str, Any] = dict(self.stack.read(self.job)) if self.stack else {}
        start = {**dict.fromkeys(self.lists, ()), **_ATTACH_START}
        found |= {knob: start[knob] for knob in self.attached if knob in start}
        found |= {SWITCHES: ()} if self.switches else {}
        return found | {knob: binding.read(self.job, knob in self.lists) for knob, binding in self.bindings.items()}

    def write(self, changes: Mapping[str, Value], *, isolated: bool) -> Draft:
        draft = Draft(self.job.argv, dict(self.job.env))
        if self.stack:
            if isolated:
                draft.take(self.stack.isolate(self.job))
            its_own = self._for_stack(changes)
            job = replace(self.job, argv=draft.argv, env=draft.env)
            draft.take(self.stack.write(job, Recipe(its_own), set(its_own)))
        for knob, value in changes.items():
            if knob in self.bindings:
                self.bindings[knob].write(draft, value, knob in self.lists)
            elif knob in self.attached and value is not None:
                draft.attached[knob] = value
        entries = names_in(changes.get(SWITCHES)) if self.switches else ()
        if in_process := tuple(entry for entry in entries if entry in switches.IN_PROCESS):
            draft.attached[SWITCHES] = in_process
        for entry in entries:
            switches.apply(args := self._resolve(replace(self.job, argv=draft.argv)), entry)
            draft.take(args)
        scale = 1 if changes.get(LOSS_SCALE) == "none" else changes.get(LOSS_SCALE)
        for copy in self.scale_copies if number(scale) else ():
            copy.write(draft, number(scale) if isinstance(copy.read(self.job, False), float) else scale, False)
        if self.half_weights and changes.get(AMP_LEVEL) in FULL_PRECISION:
            draft.attached[AMP_LEVEL] = "O0"
        if pins := self._attached_pins(changes):
            draft.attached[FP32_OPS] = pins
        return draft

    def forbids(self, changes: Mapping[str, Value]) -> str | None:
        if self.job.on_first_generation and (OVERFLOW_MODE in changes or {"bf16", "bfloat16"} & {*changes.values()}):
            return "a first-generation 910 has no bf16, and always saturates"
        return self.stack.forbids(self.job, Recipe(self._for_stack(changes))) if self.stack else None

    def _for_stack(self, changes: Mapping[str, Value]) -> dict[str, Value]:
        its_own = {knob: changes[knob] for knob in self.of_stack if knob in changes}
        if attached := self._attached_pins(changes):
            its_own[FP32_OPS] = tuple(name for name in names_in(changes[FP32_OPS]) if name not in attached)
            if its_own[FP32_OPS] == self._own_pins:
                del its_own[FP32_OPS]
        return its_own

    def _attached_pins(self, changes: Mapping[str, Value]) -> tuple[str, ...]:
        pins = names_in(changes.get(FP32_OPS)) if self.shares_pins else ()
        return tuple(name for name in pins if not self._stack_takes(name))

    def _stack_takes(self, pin: str) -> bool:
        """Its list holds classes or parts, never a path or a pattern."""
        assert self.stack is not None
        listed = Recipe({FP32_OPS: (*self._own_pins, pin)})
        return pin in self._own_pins or (pin.isidentifier() and self.stack.forbids(self.job, listed) is None)

    @cached_property
    def _own_pins(self) -> tuple[str, ...]:
        return names_in(self.read().get(FP32_OPS))
