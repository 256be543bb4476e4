"""Where each knob's value goes, and the job that a recipe makes of the user's own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from autotune.commands import flags
from autotune.configs.tree import scalar
from autotune.core.attach import ATTACH_KNOBS
from autotune.core.recipe import AMP_LEVEL, FP32_OPS, FULL_PRECISION, LOSS_SCALE, SEED, SWITCHES, Value, show_value
from autotune.core.space import names_in
from autotune.stacks import Job, ResolvedArgs, Stack, switches
from autotune.stacks.job import Syntax
from autotune.target.commands import mentions
from autotune.target.schema import Setting

# Every recipe holds these of attach's knobs. The first run shows the script's own amp level and loss scale.
_ATTACH_START = {"amp_level": None, "fp32_ops": (), "cpu_ops": (), "loss_scale": None, "lr_factor": 1, "warmup": 0}


class Draft(ResolvedArgs):
    """A job while it is being edited."""

    def __init__(self, job: Job, stack: Stack | None) -> None:
        super().__init__(job, stack.syntax if stack else Syntax())
        self.attached: dict[str, Value] = {}  # what attach applies inside the trainer's process
        self.kit_recipe: dict[str, Value] | None = None  # what `autotune_kit.get` answers


def same(one: Value, other: Value) -> bool:
    """Compares values as they are written: 1024, 1024.0 and "1024" are the same, but 1 and true differ."""
    return show_value(one) == show_value(other)


def _word(value: Value) -> str:
    return repr(float(value)) if isinstance(value, float) else show_value(value)


@dataclass(frozen=True)
class Binding:
    """One entry of `trial.knobs`."""

    key: str | None = None
    flag: str | None = None
    env: str | None = None
    values: Mapping[Value, Setting] = field(default_factory=dict)  # with their arguments split into words
    is_list: bool = False

    @property
    def takes_any_value(self) -> bool:
        return bool(self.key or self.flag or self.env)

    @property
    def keys(self) -> list[str]:
        return [*([self.key] if self.key else []), *(key for choice in self.values.values() for key in choice.keys)]

    def choice_for(self, value: Value) -> Setting | None:
        return next((choice for name, choice in self.values.items() if same(name, value)), None)

    def read(self, job: Job) -> Any:
        """The value that the user's job has, or `None` if it does not say."""
        sizes = {
            name: choice.size
            for name, choice in self.values.items()
            if all(job.config is not None and job.config.get(key) == value for key, value in choice.keys.items())
            and flags.has_args(job.argv, choice.args)
            and choice.env.items() <= job.env.items()
        }
        fullest, plain = max(sizes, key=sizes.__getitem__, default=None), self._read_plain(job)
        return fullest if sizes and (plain is None or sizes[fullest]) else plain

    def _read_plain(self, job: Job) -> Any:
        if self.flag and (words := flags.flag_values(job.argv, self.flag)):
            return words if self.is_list else scalar(words[0])
        if (text := job.env.get(self.env or "")) is not None:
            return tuple(filter(None, text.split(","))) if self.is_list else scalar(text)
        value = job.config.get(self.key) if self.key and job.config else None
        return tuple(value) if isinstance(value, list) else value

    def write(self, draft: Draft, value: Value) -> None:
        chosen = self.choice_for(value)
        for other in (other for other in self.values.values() if other is not chosen):
            draft.argv = flags.drop_args(draft.argv, other.args)
            draft.env = {name: text for name, text in draft.env.items() if other.env.get(name) != text}
        if chosen:
            draft.argv = flags.add_args(draft.argv, chosen.args)
            draft.keys |= chosen.keys
            draft.env |= chosen.env
            return
        words = tuple(map(_word, value)) if isinstance(value, tuple) else None if value is None else _word(value)
        if self.key:
            draft.keys[self.key] = value
        if self.flag:
            draft.argv = flags.set_flag(draft.argv, self.flag, () if self.is_list and words is None else words)
        if self.env:
            draft.env.pop(self.env, None)
            draft.env |= {} if words is None else {self.env: words if isinstance(words, str) else ",".join(words)}


@dataclass(frozen=True)
class Wiring:
    """Routes each knob: to the user's own binding, or else to the stack's, or else to attach."""

    job: Job  # as the user wrote it
    stack: Stack | None
    bindings: Mapping[str, Binding]
    attach: bool = False
    observes_level: bool = False  # A stack's fp32 is left to attach, which sees whether the script casts all the same.
    half_weights: bool = False  # Attach saw half-precision weights or buffers, which no flag may be able to undo.
    scale_copies: tuple[Binding, ...] = ()  # further places that hold the loss scale, and move with it

    @property
    def by_kit(self) -> bool:
        """True if the kit hands the trainer any knob, whatever its name."""
        return self.stack is not None and self.stack.is_kit

    @cached_property
    def of_stack(self) -> tuple[str, ...]:
        settable = self.stack.knobs_for(self.job) if self.stack else ()
        return tuple(knob for knob in settable if knob not in (*self.bindings, *[AMP_LEVEL] * self.observes_level))

    @cached_property
    def switches(self) -> tuple[str, ...]:
        found = switches.available(Draft(self.job, self.stack), self.stack, attach=self.attach)
        return () if SWITCHES in self.bindings else found

    @cached_property
    def stated(self) -> dict[str, Any]:
        """The values that the user's config, command and variables hold."""
        of_stack = self.stack.read(self.job) if self.stack else {}
        return of_stack | {knob: binding.read(self.job) for knob, binding in self.bindings.items()}

    @property
    def dtype(self) -> str | None:
        """The half type, if the config names it. A job that it calls fp32 may still cast, or be rounded by its chip."""
        level = self.stated.get(AMP_LEVEL)
        return "bf16" if level in ("bf16", "bfloat16") else "fp16" if level in ("fp16", "float16") else None

    @cached_property
    def attached(self) -> tuple[str, ...]:
        """The knobs that only attach can apply. A key or a flag always wins, since it exports best."""
        bound = {*self.bindings, *self.of_stack, *([SEED] if self.has_seed_placeholder else [])}
        if AMP_LEVEL in bound and self.dtype:  # The job's amp level names the half type.
            bound.add("amp_dtype")
        return tuple(knob for knob in ATTACH_KNOBS if knob not in bound) if self.attach and not self.by_kit else ()

    @property
    def shares_pins(self) -> bool:
        """True if the stack has a list of fp32 ops, and attach pins those that the list cannot take."""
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
        """Each knob's value before any change."""
        attached = {knob: _ATTACH_START[knob] for knob in self.attached if knob in _ATTACH_START}
        return self.stated | attached | ({SWITCHES: ()} if self.switches else {})

    def write(self, changes: Mapping[str, Value], *, isolated: bool) -> Draft:
        draft, (for_stack, pins) = Draft(self.job, self.stack), self._split(changes)
        if self.stack:
            self.stack.write(self.stack.isolate(draft) if isolated else draft, for_stack)
        for knob, value in changes.items():
            if knob in self.bindings:
                self.bindings[knob].write(draft, value)
            elif knob in self.attached and value is not None:
                draft.attached[knob] = value
        entries = names_in(changes.get(SWITCHES)) if self.switches else ()
        for entry in entries:
            switches.apply(draft, entry)
        scale = 1 if changes.get(LOSS_SCALE) == "none" else changes.get(LOSS_SCALE)
        if isinstance(scale, int | float) and scale:
            for copy in self.scale_copies:
                copy.write(draft, float(scale) if isinstance(copy.read(self.job), float) else scale)
        in_process = {
            SWITCHES: tuple(entry for entry in entries if entry in switches.IN_PROCESS),
            AMP_LEVEL: "O0" if self.half_weights and changes.get(AMP_LEVEL) in FULL_PRECISION else None,
            FP32_OPS: pins,
        }
        draft.attached |= {knob: value for knob, value in in_process.items() if value}
        return draft

    def forbids(self, changes: Mapping[str, Value]) -> str | None:
        by_chip = self.job.chip_forbids(changes)
        return by_chip if by_chip or not self.stack else self.stack.forbids(self.job, self._split(changes)[0])

    def _split(self, changes: Mapping[str, Value]) -> tuple[dict[str, Value], tuple[str, ...]]:
        """The stack's share of the changes, and the pins that are left to attach, such as paths and patterns."""
        for_stack = {knob: changes[knob] for knob in self.of_stack if knob in changes}
        if not (self.stack and self.shares_pins):
            return for_stack, ()
        own, wanted = names_in(self.stated[FP32_OPS]), names_in(changes.get(FP32_OPS))
        added = {pin: {FP32_OPS: (*own, pin)} for pin in wanted if pin not in own}
        left = tuple(pin for pin, edit in added.items() if not pin.isidentifier() or self.stack.forbids(self.job, edit))
        if left:
            del for_stack[FP32_OPS]
            listed = tuple(pin for pin in wanted if pin not in left)
            for_stack |= {} if listed == own else {FP32_OPS: listed}
        return for_stack, left
