"""How far a tensor is from its fp32 shadow, which operator made it so, and which lines' rounding explains it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Sequence

import numpy as np

from autotune_kit._probe.sites import CallSite

NOISE = 0.02  # An error below this has no origin, since a few layers of bf16 add up to it.
SPOILED = 0.05  # An error of this size has an origin, even if it grew by small steps.
JUMP = 3  # the least growth of the error that makes one operator its origin
LARGEST_ERROR = 10.0
MASK = -9900.0  # Attention masks are -10000 or lower, and would drown every other element.
KEPT_SOURCES = 8


class Half(NamedTuple):
    """The range and precision of a narrow format."""

    name: str
    largest: float
    smallest: float  # above 0
    epsilon: float


HALVES = {"fp16": Half("fp16", 65504.0, 2.0**-24, 2.0**-10), "bf16": Half("bf16", 3.39e38, 2.0**-133, 2.0**-7)}


@dataclass
class Measurement:
    """A sample of a tensor, set against the same elements of its shadow."""

    error: float  # relative, in the 1-norm, so that a few flipped branches count for little
    size: float  # the shadow's mean magnitude
    peak: float  # the shadow's largest magnitude
    kind: str = "rounding"  # or overflow, underflow or kernel
    is_broken: bool = False  # The tensor holds NaN, or is out of range where the shadow is not.
    half: Half | None = None  # None for a tensor in full precision
    has_flushed: bool = False  # An element has become 0, as it is too small for fp16.


@dataclass(eq=False)
class ErrorOrigin:
    """The operator at which an error first became large."""

    site: CallSite
    measurement: Measurement
    jump: float
    sources: list[CallSite]  # the sites whose rounding explains the error, the largest part first
    is_gradient: bool
    worst: float = 0.0  # the largest error that it has caused in the forward pass, on the way to this tensor
    is_diffuse: bool = False  # No one line's rounding explains much of the error.

    @property
    def spoils(self) -> float:
        """The forward error that is its own doing. A deep model adds much to any error, so growth counts for less."""
        own = 0.0 if self.is_diffuse else min(self.worst, JUMP * self.measurement.error)
        return max(own, self.worst / JUMP)


@dataclass
class Lineage:
    error: float = 0.0
    size: float = 0.0
    sources: dict[CallSite, float] = field(default_factory=dict)  # each site's part of the squared error
    origin: ErrorOrigin | None = None
    is_broken: bool = False
    is_gradient: bool = False  # The tensor is proportional to the loss scale.
    cast_at: CallSite | None = None  # where it, or what it was made from, first became half
    flushed_at: CallSite | None = None  # where it lost an element to underflow, if the latest operators did


def measure(real: Any, exact: Any, half: Half | None) -> Measurement:
    """`real` and `exact` are flat arrays of fp32 or wider. `half` is the type in which the tensor is stored."""
    with np.errstate(all="ignore"):
        sizes, apart = np.abs(exact), float(np.abs(real - exact).sum())
        peak, kind, is_broken = float(sizes.max()), "rounding", False
        if not math.isfinite(apart) or peak > -MASK:
            limit = half.largest if half else math.inf
            is_mask = (
                (exact <= MASK) & (np.isfinite(real) | ~np.isfinite(exact)) & ((exact > MASK).any() or peak > 1e30)
            )
            is_out = (~np.isfinite(real) | ((np.abs(real) >= limit) & (sizes > 1.01 * limit))) & (real != exact)
            is_out &= ~is_mask | np.isnan(real)  # A chip that saturates shows the largest number for infinity.
            is_broken, kept = bool(is_out.any()), ~(is_mask | is_out) & np.isfinite(exact)
            if is_broken:
                kind = "overflow" if (sizes[is_out] > limit).any() else kind
                kind = "kernel" if np.isnan(exact[is_out]).all() else kind
            peak = float(sizes[~is_mask & np.isfinite(exact)].max(initial=0.0))
            real, exact, sizes = real[kept], exact[kept], sizes[kept]
            apart = float(np.abs(real - exact).sum(dtype=np.float64))
        total = float(sizes.sum(dtype=np.float64))
    error = max(min(LARGEST_ERROR, apart / (total or 1e-300)), float(is_broken))
    if half and error > NOISE and not is_broken and float(np.minimum(sizes, half.smallest / 2).sum()) > apart / 3:
        kind = "underflow"  # The gaps between the smallest numbers are enough to explain the error.
    has_flushed = bool(
        half and half.name == "fp16" and error and ((real == 0) & (sizes > 0) & (sizes < half.smallest)).any()
    )
    return Measurement(error, total / max(1, sizes.size), peak, kind, is_broken, half, has_flushed)


def derive(site: CallSite, result: Measurement, inputs: Sequence[Lineage | None], is_sum: bool = False) -> Lineage:
    """The lineage of an operator's result. An input that has none is exact.

    The inputs of a sum pass on their absolute errors, and those of any other operator their relative ones.
    """
    known = [each for each in inputs if each]
    whole = max(result.size, sum(each.size for each in known)) or 1.0
    parts = [(each.error * (each.size / whole if is_sum else 1.0), each) for each in known if each.error]
    arriving = math.sqrt(sum(part**2 for part, _ in parts))
    lineage = Lineage(result.error, result.size, _sources(site, result, parts, arriving), None, result.is_broken)
    lineage.is_gradient = any(each.is_gradient for each in known)
    flushed_at = next((each.flushed_at for each in known if each.flushed_at), None)
    lineage.flushed_at = (flushed_at or site) if result.has_flushed else None
    if result.error < NOISE:
        return lineage
    broken = next((each for each in known if each.is_broken), None)
    origin = (broken or max(parts, key=lambda part: part[0], default=(0, lineage))[1]).origin
    jump = result.error / max(arriving, 1e-4)
    is_first_jump = jump >= JUMP and (
        not origin or (arriving < SPOILED and (jump > origin.jump or origin.worst < SPOILED))
    )
    sources = list(lineage.sources)
    if result.is_broken and flushed_at and result.kind == "rounding":  # The logarithm of an epsilon fails so.
        result.kind, sources = "underflow", [flushed_at, *sources]
    if not (origin and origin.measurement.is_broken) and (result.is_broken or is_first_jump):
        origin = ErrorOrigin(site, result, jump, sources, lineage.is_gradient)
    elif not origin and result.error >= SPOILED:  # The error grew slowly, so the line that added most is blamed.
        is_diffuse = not sources or lineage.sources[sources[0]] < result.error**2 / 3
        origin = ErrorOrigin(
            next(iter(sources), site), result, jump, sources, lineage.is_gradient, is_diffuse=is_diffuse
        )
    if origin and not lineage.is_gradient and result.error > origin.worst:
        origin = replace(origin, worst=result.error)  # It is copied, as a side branch may be harmless noise.
    lineage.origin = origin
    return lineage


def _sources(
    site: CallSite, result: Measurement, parts: list[tuple[float, Lineage]], arriving: float
) -> dict[CallSite, float]:
    """Rounding a result adds half a unit in the last place at most. The rest is the inputs' error, amplified."""
    squared = result.error**2
    own = max(0.0, squared - arriving**2)
    if arriving and result.kind == "rounding":
        own = min(own, (result.half.epsilon / 2) ** 2) if result.half else 0.0
    elif result.is_broken and not any(each.is_broken for _, each in parts):
        own = squared
    sources = {site: own} if own else {}
    for part, each in parts:
        weight = (squared - own) * (part / each.error / (arriving or 1.0)) ** 2
        for source, share in each.sources.items():
            sources[source] = sources.get(source, 0.0) + weight * share
    return dict(sorted(sources.items(), key=lambda item: -item[1])[:KEPT_SOURCES])
