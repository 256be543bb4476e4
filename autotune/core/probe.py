"""What a probe of a few training steps found. The field names are those of the line that the kit writes."""

from __future__ import annotations

import json
from dataclasses import dataclass

from autotune.core.recipe import Recipe
from autotune.core.serialize import from_json


@dataclass(frozen=True)
class Suspect:
    name: str  # as `fp32_ops` takes it
    score: float  # 1 or more for a fault, less for a remark, and 0 when the probe saw nothing wrong
    evidence: str = ""
    module_class: str = ""
    module: str | None = None  # the path of the enclosing module
    line: str | None = None  # such as `train.py:24`
    source: str = ""  # the text of that line
    rounded_at: str | None = None  # the line that rounded its input
    op: str | None = None
    kind: str | None = None  # overflow, underflow, rounding, state or kernel
    function: str | None = None  # the function that holds the line, such as `train.py:Rotary.forward`
    called_from: str | None = None  # the user's own line, if `line` is in a library
    cause: str = ""  # a sentence about `rounded_at`
    pins: tuple[str, ...] = ()  # the entries of `fp32_ops` that may cure it, the likeliest first
    error: float | None = None  # a wrong kernel's error, relative to the CPU's result
    inputs: str | None = None  # the file that holds a wrong kernel's operands


@dataclass(frozen=True)
class Probe:
    ranking: tuple[Suspect, ...]  # every candidate for fp32, the likeliest culprit first
    loss_scale: float | None = None  # the scale that suits the gradients, whether or not the script's own will do
    needed_scale: float | None = None  # None when the script's own will do
    faulty: tuple[str, ...] = ()  # the suspects that are faults at any loss scale, worst first
    fix: Recipe | None = None  # the knobs that removed the error when they were probed
    unchecked: tuple[str, ...] = ()  # what was not looked at, and why
    step: int = 0  # the update at which a fault first showed, or else the last one that was probed
    gradient_error: float | None = None  # relative to fp32, at the worst of the probed updates
    lost_updates: float | None = None  # the share of the change to the weights that was rounded away
    scale_evidence: str | None = None
    fixed_error: float | None = None  # the gradient error under `fix`
    updates: int = 0  # how many were probed
    kernels: int = 0  # how many calls were checked against the CPU
    covered: tuple[str, ...] = ()  # the parts of the job that ran while it was probed
    half: str | None = None  # fp16 or bf16
    half_products: bool = False  # The device multiplies in fp16 even in an fp32 pin, as a first-generation 910 does.
    is_prediction: bool = False  # The script trains in fp32, and was probed under fp16 autocast.
    missed_step: int | None = None  # an update that was not probed, in which the weights stopped being finite
    needs_own_run: bool = False  # The job is compiled, which only a run of its own can turn off.
    failure: str | None = None  # why the probe itself stopped early

    @property
    def suspects(self) -> list[Suspect]:
        return [suspect for suspect in self.ranking if suspect.name in self.faulty]

    @property
    def remarks(self) -> list[Suspect]:
        return [suspect for suspect in self.ranking if 0.5 <= suspect.score < 1 and suspect.name not in self.faulty]

    @property
    def has_fault(self) -> bool:
        return bool(self.faulty or self.needed_scale)


def probe_of(fields: object) -> Probe:
    """Reads the kit's line. Raises ValueError if it is malformed."""
    return from_json(Probe, json.dumps(fields))
