"""Checks each distinct operator and shape against the CPU, on the job's own operands."""

from __future__ import annotations

import math
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Iterator
from uuid import uuid4

import torch
from torch.utils._python_dispatch import _disable_current_modes

from autotune_kit._apply.torch.fp32 import map_operands, tensors_among
from autotune_kit._probe.blame import LARGEST_ERROR, MASK
from autotune_kit._probe.findings import CERTAIN, Findings
from autotune_kit._probe.sites import CallSite
from autotune_kit._probe.suspects import Symptom
from autotune_kit._probe.torch.operators import OperatorCall, RandomState
from autotune_kit._probe.torch.reruns import NoDerivativeError, Rerun, thinned
from autotune_kit._probe.torch.shadows import is_plain

TOLERANCE = 4  # A sound kernel may be off by this many times what rounding explains.
PRODUCT_ROUNDING, LEAST_ROUNDING = 2.0**-11, 2.0**-13  # The first covers TF32, HF32 and GELU's tanh form.
LARGEST_OPERANDS = 2**30  # elements
SECONDS = 240  # After this long no further shapes are checked, since the other ranks wait.
SAVED_FAULTS = 5


class KernelChecks:
    def __init__(self, findings: Findings, folder: Path) -> None:
        """The operands of a wrong kernel are saved in `folder`."""
        self._findings, self._folder = findings, folder
        self._checked: dict[Any, float] = {}  # the last update for which each call's check holds
        self._operators: set[Any] = set()
        self._differentiated: set[str | None] = set()  # operators whose backward pass is checked with their forward one
        self._seconds, self._faults = 0.0, 0

    def applies(self, call: OperatorCall) -> bool:
        """The CPU's own kernels are the reference, so they need no check."""
        tensors = call.tensors
        is_other = not call.operator.is_stock or not all(x.is_cpu for x in tensors)
        return is_other and call.operator.is_checked and any(x.numel() for x in tensors) and all(map(is_plain, tensors))

    def check(self, call: OperatorCall, site: CallSite, update: int, is_suspected: bool = False) -> None:
        """A call that `is_suspected` is checked although its shape was before, since a fault may need its values."""
        operator, stem = call.operator, re.sub("_(forward|backward|grad|impl)", "", call.operator.plain_name)
        key = (operator.func, site.line, call.is_tracked, update if is_suspected else _signature(call))
        if self._checked.get(key, -1) >= update or (site.is_backward and self._differentiated & {site.op, stem}):
            return
        self._checked[key], began = math.inf, time.monotonic()
        if self._seconds > SECONDS and operator.func in self._operators:
            self._findings.unchecked.append(f"further shapes of the kernels, whose check had taken {SECONDS} s")
            return
        try:
            rerun = Rerun(call)
            self._differentiated |= {operator.plain_name, stem} if rerun.leaves else set()
            if not self._judge(rerun, site):
                self._checked[key] = update
        except NoDerivativeError:
            self._blame(rerun, site, "It passes no gradient, since it has no derivative.", 1.0)
        except Exception as error:
            self._checked[key] = math.inf if update else 0  # What start-up alone runs is not reported.
            is_own_reference = call.tensors[0].is_cpu and operator.func.namespace != "npu"
            if (call.is_tracked or site.is_backward or site.module() or update) and not is_own_reference:
                is_missing = isinstance(error, NotImplementedError)
                reason = "has no equivalent on the CPU" if is_missing else f"could not be redone: {error!r:.120}"
                self._findings.unchecked.append(f"the kernel of {operator.name}, which {reason}")
        self._operators.add(operator.func)
        self._seconds += time.monotonic() - began

    def _judge(self, rerun: Rerun, site: CallSite) -> bool:
        """Returns False if the operands could show nothing, as zeros and those of an overflowed update cannot."""
        operator, floats = rerun.operator, [x for x in rerun.call.read if any(x is each for each in rerun.tensors)]
        if sum(rerun.sampled(x, x).numel() for x in rerun.tensors) > LARGEST_OPERANDS:
            raise MemoryError("its operands are too large for the CPU")
        if not all(x.is_complex() or not x.numel() or float(x.amax()) < math.inf for x in floats):
            return False
        state, exact, missing = RandomState(rerun.device), None, None
        try:
            try:
                exact = rerun.on_host(torch.float32)
            except NotImplementedError as error:
                if not (operator.is_foreign and rerun.leaves):  # Only a tracked operator is known to be safe to repeat.
                    raise
                missing = error
            runs = [rerun.on_device(operator.sums_in_place) for _ in range(2)]
            if operator.is_unknown and state.restore():  # It draws random numbers.
                return True
            with _disable_current_modes():
                fault = _fault(rerun, runs, exact)
        finally:
            state.restore()
        if fault:
            self._blame(rerun, site, *fault)
        elif missing:
            raise missing
        self._findings.kernels += 1
        return bool(fault) or all(x.any() for x in runs[0])

    def _blame(self, rerun: Rerun, site: CallSite, evidence: str, error: float) -> None:
        self._faults += 1
        operands = ", ".join([f"{str(x.dtype)[6:]}{list(x.shape)}" for x in tensors_among(rerun.given)][:6])
        evidence += f" The kernel is {rerun.operator.func}, on {operands}."
        symptom = Symptom(site, 2 * CERTAIN, "kernel", evidence, is_certain=True, error=error)
        path = self._folder / f"{rerun.operator.name}-{uuid4().hex[:8]}.pt"
        with suppress(OSError, RuntimeError):
            if self._faults <= SAVED_FAULTS:
                arguments = map_operands(lambda x: x.detach().cpu().clone() if torch.is_tensor(x) else x, rerun.given)
                strides = {name: x.stride() for name, x in rerun.given.items() if torch.is_tensor(x)}
                facts = {"operator": str(rerun.operator.func), "strides": strides, "cotangent": rerun.cotangent}
                self._folder.mkdir(0o700, exist_ok=True)
                torch.serialization.save({"arguments": arguments, **facts}, path)
                symptom.inputs = str(path)
        self._findings.add(symptom)


@dataclass
class Expected:
    """One result of the reference, and by how much each of its elements may be off."""

    exact: Any
    allowed: Any  # NaN where the element is not compared
    size: float  # the sum of the magnitudes, to which an error is relative

    def gaps(self, real: Any) -> tuple[Any, Any]:
        """Returns how far off each element is, and how far it may be. Both are 0 for one that is not compared."""
        fits = real.numel() * (1 + real.is_complex()) == self.exact.numel()
        real = _numbers(real).reshape(self.exact.shape) if fits else self.exact * math.nan
        is_left_out = ~self.allowed.isfinite() | ((self.exact <= MASK) & (real <= MASK))
        gaps = (real - self.exact).abs_().nan_to_num_(math.inf, math.inf)
        return gaps.masked_fill_(is_left_out, 0), self.allowed.masked_fill(is_left_out, 0)

    def rejects(self, real: Any) -> bool:
        """The mean shows a small error in many elements, and the maximum a large one in a few."""
        gaps, allowed = self.gaps(real)
        return bool(gaps.numel() and any(norm(gaps) > TOLERANCE * norm(allowed) for norm in (torch.mean, torch.max)))


def _fault(rerun: Rerun, runs: list[list[Any]], exact: list[Any] | None) -> tuple[str, float] | None:
    """Returns the evidence and the error. With no reference, the second run is set against the first."""

    def wrong(expected: list[Expected]) -> list[tuple[int, int]]:
        pairs = ((run, index) for run in range(len(runs)) for index in range(min(len(runs[run]), len(expected))))
        return [(run, index) for run, index in pairs if expected[index].rejects(runs[run][index])]

    if all(torch.equal(*pair) for pair in zip(*runs)):
        runs = runs[:1]
    expected = _expected(rerun, exact or runs[0], runs[0])
    if exact and wrong(expected):
        if _has_collisions(rerun):
            return None
        dtype = torch.float32
        with suppress(RuntimeError):  # The CPU's fp32 has errors of its own, in a long sum.
            expected, dtype = _expected(rerun, rerun.on_host(torch.float64), runs[0]), torch.float64
        for results in _equally_right(rerun, dtype):
            for each, result in zip(expected, results):
                each.allowed = torch.maximum(each.allowed, (_numbers(result) - each.exact).abs().to(each.allowed))
            if not wrong(expected):
                return None
    for run, index in wrong(expected)[:1]:
        is_gradient = "backward" in rerun.operator.name or (bool(rerun.leaves) and index > len(rerun.written))
        return _evidence(expected[index], runs[run][index], runs[run - 1][index], is_gradient)
    return None


def _evidence(expected: Expected, real: Any, other: Any, is_gradient: bool) -> tuple[str, float]:
    """`other` is the same result of the other call."""
    (gaps, allowed), subject = expected.gaps(real), "Its gradient" if is_gradient else "Its result"
    error = min(LARGEST_ERROR, float(gaps.sum()) / (expected.size or 1e-300))
    effect = "is not finite" if gaps.isinf().any() else f"is off by {error:.2%}"
    if ((gaps - expected.gaps(other)[0]).abs() > TOLERANCE * allowed).any():
        return f"{subject} changes between two calls on the same inputs, and one of them {effect}.", error
    if is_gradient and not real.any():
        return "It passes no gradient, though the CPU does for the same inputs.", 1.0
    wrong = f"{int((gaps > TOLERANCE * allowed).sum())} of {gaps.numel()} compared elements"
    return f"{subject} {effect}: {wrong} differ from the CPU's for the same inputs.", error


def _expected(rerun: Rerun, exact: list[Any], real: list[Any]) -> list[Expected]:
    expected, rounding = [], _rounding(rerun, [*rerun.tensors, *real])
    gradients = [_numbers(x).abs().nanmean() for x in exact[len(rerun.written) + 1 :] if rerun.leaves]
    for index, (x, dtype) in enumerate(zip(exact, (each.dtype for each in real))):
        x = _numbers(x if dtype.is_floating_point or dtype.is_complex else x.to(dtype))
        sizes, allowed = x.abs(), torch.zeros_like(x)
        if dtype.is_floating_point or dtype.is_complex:
            own = torch.finfo(torch.float16 if rerun.has_half_products else dtype)
            allowed = sizes * (own.eps / 2) + max(own.tiny * own.eps, 1e-37)
            allowed.masked_fill_(~(sizes < own.max * (1 - own.eps)), math.nan)  # An overflow is the shadows' matter.
            if index < len(rerun.written):  # An update is judged by the change that it makes.
                sizes = torch.fmin(sizes, (x - _numbers(thinned(rerun.sampled(rerun.written[index])))).abs())
            elif index > len(rerun.written) and gradients:  # A gradient may be zero only by symmetry.
                sizes = sizes.clamp(min=float(max(gradients)) / 100)
            elif "attention" in rerun.operator.name:  # These are the rows that are wholly hidden.
                allowed.masked_fill_(x == 0, math.nan)
            allowed = torch.maximum(allowed, sizes * rounding)
        expected.append(Expected(x, allowed, float(sizes[allowed.isfinite() & (x > MASK)].sum())))
    return expected


def _rounding(rerun: Rerun, tensors: list[Any]) -> float:
    """The relative error of one rounding in the coarsest type that the kernel may use."""
    least = PRODUCT_ROUNDING if rerun.operator.holds_products or "gelu" in rerun.operator.name else LEAST_ROUNDING
    return max([least, *(torch.finfo(x.dtype).eps / 2 for x in tensors if x.is_floating_point())])


def _equally_right(rerun: Rerun, dtype: Any) -> Iterator[list[Any]]:
    """Yields results that no kernel could be blamed for, which show how much the operator amplifies rounding.

    They are the reference's for operands that are off by one rounding, and then the CPU's in the job's own types.
    """
    generator, rounding = torch.Generator().manual_seed(0), _rounding(rerun, rerun.tensors)

    def perturbed(x: Any, copy: Any) -> Any:
        unit = torch.finfo(x.dtype).eps / 2 if any(x is each for each in rerun.written) else rounding
        return copy * torch.empty_like(copy).uniform_(1 - 2 * unit, 1 + 2 * unit, generator=generator)

    yield from map(partial(rerun.on_host, dtype), [perturbed] * 3)
    # On a CPU without half-precision units a large product would take hours.
    if (rerun.operator.is_stock and not rerun.operator.is_product) or "attention" in rerun.operator.name:
        with suppress(RuntimeError):
            yield rerun.on_host(None)


def _has_collisions(rerun: Rerun) -> bool:
    """Whether a scatter writes one place twice, in which case either value is right."""
    name = next((name for name in ("src", "values", "source") if torch.is_tensor(rerun.given.get(name))), None)
    if not (name and rerun.operator.may_collide) or rerun.given.get("accumulate"):
        return False
    given = map_operands(lambda x: x.cpu() if torch.is_tensor(x) else x, rerun.given)
    numbers = torch.arange(1, given[name].numel() + 1).view(given[name].shape)
    result = rerun.call.on_cpu({**given, "self": torch.zeros_like(given["self"], dtype=torch.int64), name: numbers})
    return bool(result[result > 0].unique().numel() < numbers.numel())


def _numbers(x: Any) -> Any:
    x = x if x.layout is torch.strided else x.to_dense()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.float() if x.is_floating_point() and x.dtype != torch.float64 else x.double()


def _signature(call: OperatorCall) -> str:
    """Leaves out a lone number, such as a learning rate, which changes from call to call."""

    def described(x: Any) -> Any:
        if torch.is_tensor(x):
            return x.shape, x.stride(), x.dtype, x.requires_grad
        return x if isinstance(x, (int, str, torch.dtype)) else None

    values = [value for name, value in call.given.items() if type(value) is not int or name == "dim"]
    return repr(map_operands(described, values))
