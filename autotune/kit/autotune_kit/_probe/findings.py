"""Which of the errors in the probed updates are faults, and the event that reports them."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from statistics import median_high
from typing import Any, Mapping, Sequence

import numpy as np

from autotune_kit._probe.blame import JUMP, SPOILED, ErrorOrigin, Half, Lineage, Measurement
from autotune_kit._probe.sites import CallSite
from autotune_kit._probe.suspects import Symptom, percent, ranking, what_happened

# Each limit is the error at which a finding scores 1, and so becomes a fault.
SPOILED_RESULT = 0.1  # A result and its gradient must both be this far off; in a shallow model, SPOILED will do.
SPOILED_OPERAND = 0.2  # This error in a layer's input is a fault, whatever the gradients show yet.
NOISY_GRADIENTS = 0.5  # Noise of this size adds a quarter to the variance between batches, at the least.
BIASED_GRADIENT = 0.2  # Bias does not average out, so less of it is enough.
CHANGED_INDICES = 0.3
WRONG_READING = 0.05
CERTAIN = 20.0  # the score of a value that is not finite, which need show only once

NEGLIGIBLE = 1e-4  # A gradient that is this small beside the largest one is noise.
FEW_ELEMENTS = 16  # An error in fewer elements may be large by chance.
MANY_INDICES = 200  # An error in this many indices cannot be chance.
SCALE_HEADROOM = 64  # A loss scale leaves this much room, since gradients grow in training.
LITTLE_HEADROOM = 8
_REPORTED = ("loss_scale", "scale_evidence", "gradient_error", "lost_updates", "updates", "kernels", "half_products")


@dataclass
class Gradient:
    """A sample of one weight's gradient."""

    lineage: Lineage
    real: Any
    exact: Any
    key: Any = None  # It identifies the weight from one update to the next.

    @property
    def bias(self) -> float:
        """By how much it is too long or too short along its shadow."""
        exact = self.exact.astype(np.float64)
        return abs(1 - float(self.real @ exact) / (float(exact @ exact) or 1.0))


@dataclass
class Findings:
    half: Half | None = None
    half_products: bool = False  # The device multiplies in fp16 whatever it is given.
    unchecked: list[str] = field(default_factory=list)
    covered: list[str] = field(default_factory=list)
    casts: list[CallSite] = field(default_factory=list)  # the casts that made weights half
    updates: int = 0
    kernels: int = 0  # calls that were checked against the CPU
    step: int = 0
    gradient_error: float | None = None
    lost_updates: float | None = None
    loss_scale: float | None = None
    scale_evidence: str | None = None
    failed_losses: list[ErrorOrigin] = field(default_factory=list)  # one for each broken scalar of this update
    _readings: dict[CallSite, tuple[Lineage, float, float]] = field(default_factory=dict)  # the real sum, and the exact
    _indices: dict[CallSite, tuple[Lineage, int, int]] = field(default_factory=dict)  # how many differ, of how many
    _now: dict[Any, Symptom] = field(default_factory=dict)  # the symptoms of this update
    _history: dict[Any, list[Symptom]] = field(default_factory=dict)
    _rounding_sites: set[CallSite] = field(default_factory=set)  # the forward pass's sites with half results
    _spoiled: dict[Any, ErrorOrigin] = field(default_factory=dict)  # the lines whose forward result is far off
    _gated: set[Any] = field(default_factory=set)
    _gradient_peak: float = 0.0
    _peaks: dict[CallSite, tuple[float, float]] = field(default_factory=dict)  # the first and the highest

    def add(self, finding: Symptom) -> None:
        key = (finding.site.line or finding.site, finding.kind == "state", finding.is_certain)
        if key not in self._now or finding.score > self._now[key].score:
            self._now[key] = finding

    def note_result(self, site: CallSite, lineage: Lineage, seen: Measurement, is_scalar: bool = False) -> None:
        """Records a result that is part of the training."""
        if seen.half and seen.half.name == "fp16":  # fp16 has the narrower range, so it outranks bf16.
            self.half = seen.half
            self.note_peak(site, lineage, seen.peak)
        elif seen.half and seen.half.name == "bf16":
            self.half = self.half or seen.half
        if seen.half and not site.is_backward:
            self._rounding_sites.add(site)
        if lineage.origin and lineage.error > SPOILED_OPERAND and not (site.is_backward or is_scalar):
            self._spoiled[site.line] = lineage.origin
        origin = lineage.origin
        is_failed_loss = is_scalar and lineage.is_broken and not site.is_backward
        if is_failed_loss and origin and all(each.measurement is not origin.measurement for each in self.failed_losses):
            self.failed_losses.append(origin)

    def note_peak(self, site: CallSite, lineage: Lineage, peak: float) -> None:
        """Records the largest magnitude of a result in fp16."""
        if lineage.is_gradient:
            self._gradient_peak = max(self._gradient_peak, peak)
        elif not site.is_backward and peak:
            first, highest = self._peaks.get(site, (peak, peak))
            self._peaks[site] = first if self.updates else max(first, peak), max(highest, peak)

    def note_operand(self, lineage: Lineage) -> None:
        """A layer's spoiled input is a fault before it reaches the gradients, as rotary angles are at first."""
        if lineage.origin and not lineage.is_broken:
            self._blame(
                lineage.origin, min(lineage.error, 1) / SPOILED_OPERAND, "the next layer's input", lineage.error
            )

    def note_indices(self, site: CallSite, lineage: Lineage, changed: int, count: int) -> None:
        """Indices follow the real run, so the gradients cannot show that they are wrong."""
        _, earlier, total = self._indices.get(site, (None, 0, 0))
        self._indices[site] = lineage, earlier + changed, total + count

    def note_reading(self, site: CallSite, lineage: Lineage, real: float, exact: float) -> None:
        """The numbers that one line of an evaluation reads are judged by their sum, as one batch may be unlucky."""
        worst, reals, exacts = self._readings.get(site, (lineage, 0.0, 0.0))
        worst = max(worst, lineage, key=lambda each: (each.is_broken, each.error * each.size))
        self._readings[site] = worst, reals + real, exacts + exact

    def blame_failed_loss(self) -> None:
        """For a loss that is not finite, which the gradients need not show."""
        for origin in self.failed_losses[:1]:
            self._blame(origin, CERTAIN, "the loss", math.inf, is_certain=True)

    def add_gradients(self, gradients: Sequence[Gradient], scale: float = 1.0, is_dynamic: bool = False) -> bool:
        """Returns False if they overflowed only because a dynamic loss scale is still coming down."""
        peak, self._gradient_peak = self._gradient_peak / scale, 0.0
        room = self.half.largest / peak if self.half and 0 < peak < math.inf else 0.0
        suited = 2.0 ** max(0, round(math.log2(room / SCALE_HEADROOM))) if room else scale
        broken = [each.lineage.origin for each in gradients if each.lineage.is_broken and each.lineage.origin]
        by_scale = [each for each in broken if each.is_gradient and each.measurement.kind == "overflow"]
        if broken and by_scale == broken and room < scale and is_dynamic and scale > 1:
            return False
        if gradients:
            self.covered += ["the forward pass", "the loss", "the backward pass"]
        else:
            self.unchecked.append("the gradients, as none was seen to reach a weight")
        if room and not self.scale_evidence:
            self.loss_scale = min(suited, self.loss_scale or math.inf)
        for origin in broken:
            better = suited if origin in by_scale and 1 < room < scale else None
            self._blame_gradients(origin, CERTAIN, math.inf, scale, better)
        if broken:
            self.gradient_error = max(1.0, self.gradient_error or 0.0)
        elif not all(np.isfinite(each.real).all() for each in gradients):
            self.unchecked.append("why the gradients are not finite")
        elif gradients:
            self._judge(self._significant(gradients), scale, suited if suited >= 4 * scale else None)
        return True

    def end_step(self, step: int, is_update: bool = True) -> None:
        for lineage, real, exact in self._readings.values():
            self.covered.append("evaluation")
            error = abs(real - exact) / (abs(exact) or 1.0) if math.isfinite(real) else math.inf
            if lineage.origin and math.isfinite(exact):
                score = min(error / WRONG_READING, CERTAIN / 2)
                self._blame(lineage.origin, score, "the evaluation's result", error, is_certain=True)
        for site, (lineage, changed, count) in self._indices.items():
            evidence = f"{percent(changed / count)} of its integer results differ from those in fp32."
            score = changed / max(count, FEW_ELEMENTS) / CHANGED_INDICES
            self.add(Symptom(site, score, "rounding", evidence, list(lineage.sources), count >= MANY_INDICES))
        for key, finding in self._now.items():
            earlier = [each.step for each in self._history.get(key, ()) if each.score >= 1]
            finding.step = min([step, *earlier])
            self._history[key] = sorted([*self._history.get(key, ()), finding], key=lambda each: -each.score)[:2]
        self.step, self.updates = step, self.updates + is_update
        self._now, self._readings, self._indices, self._spoiled, self.failed_losses = {}, {}, {}, {}, []

    def explain_ruin(self, step: int) -> int | None:
        """For weights that are not finite after `step`. Returns that step if only a probe of it can tell why."""
        if self.has_certain_fault or self.scale_evidence:
            return None
        limit = self.half.largest if self.half else math.inf
        for site, (first, highest) in self._peaks.items():  # The sites are in the order in which they ran.
            if highest / first > max(LITTLE_HEADROOM, limit / highest):  # As much growth again would overflow.
                evidence = f"Its result grew from {first:.3g} to {highest:.3g} before the weights became NaN."
                self._history[site] = [Symptom(site, 1.0, "overflow", evidence, [site], True, step=step)]
                return None
        self.unchecked.append(f"why the weights are not finite after update {step}")
        return step if self.step < step else None

    @property
    def failed_batches(self) -> int:
        """Counts the losses that half precision broke. A mean of nothing is NaN in fp32 too, and often harmless."""
        return sum(origin.measurement.kind != "kernel" for origin in self.failed_losses)

    @property
    def has_certain_fault(self) -> bool:
        return any(seen[0].score >= CERTAIN for seen in self._history.values())

    def event(self, modules: Mapping[str, Any] | None = None, **facts: Any) -> dict[str, Any]:
        """The probe's result so far. `modules` are the job's, by the names that `fp32_ops` takes."""
        # One batch may be unlucky, so a finite error counts by its second worst update.
        needed = min(2, max(1, self.updates))
        found = [seen[0] for seen in self._history.values() if seen[0].is_certain]
        found += [seen[needed - 1] for seen in self._history.values() if seen[needed - 1 :] and not seen[0].is_certain]
        faults = [each for each in found if each.score >= 1]
        suspects = ranking([*found, *self._headroom()], modules or {}, self.casts)
        return {
            "ranking": suspects,
            "faulty": [suspect["name"] for suspect in suspects if suspect["score"] >= 1],
            "needed_scale": self.loss_scale if self.scale_evidence else None,
            "step": min((each.step for each in faults), default=self.step),
            "half": self.half and self.half.name,
            **{name: list(dict.fromkeys(getattr(self, name))) for name in ("unchecked", "covered")},
            **{name: getattr(self, name) for name in _REPORTED},
            **facts,
        }

    def _significant(self, gradients: Sequence[Gradient]) -> list[Gradient]:
        """Leaves out those that are zero by symmetry, and those behind a weight that starts at zero: both are noise."""
        self._gated.update(each.key for each in gradients if not each.lineage.size and not self.updates)
        least = NEGLIGIBLE * max(each.lineage.size for each in gradients)
        return [
            each
            for each in gradients
            if each.lineage.size > least
            or (each.lineage.size and each.key not in self._gated and _underflows(each.lineage.origin))
        ]

    def _judge(self, gradients: Sequence[Gradient], scale: float, better: float | None) -> None:
        typical = median_high([each.lineage.error for each in gradients] or [0.0])
        self.gradient_error = max(typical, self.gradient_error or 0.0)
        lines = Counter(each.lineage.origin.site.line for each in gradients if each.lineage.origin)
        # Independent roundings add up as the root of their number, and an error must stand out from that.
        usual = (self.half.epsilon / 2 if self.half else 0.0) * math.sqrt(len(self._rounding_sites))
        limit = min(SPOILED_RESULT, max(SPOILED, usual))
        for each in gradients:
            origin, error = each.lineage.origin, each.lineage.error
            if origin is None or error < SPOILED:
                continue
            is_large = len(each.exact) >= FEW_ELEMENTS
            bias = each.bias / (JUMP if origin.is_diffuse else 1)  # Among many noisy gradients, some lean by chance.
            scores = [bias / BIASED_GRADIENT if is_large or origin.site.op == "accumulate" else 0.0]
            if lines[origin.site.line] == max(lines.values()):
                scores.append(min(error, typical) / NOISY_GRADIENTS)
            if is_large or error <= typical:
                scores.append(min(origin.spoils, error) / limit)
            if _underflows(origin):  # An underflow only gets worse, since gradients shrink as a model learns.
                scores.append(min(error, typical) / limit)
            self._blame_gradients(
                origin, min(max(scores), CERTAIN / 2), error, scale, better if _underflows(origin) else None
            )

    def _blame_gradients(
        self, origin: ErrorOrigin, score: float, error: float, scale: float, better: float | None
    ) -> None:
        earlier = self._spoiled.get(origin.site.line) if origin.site.is_backward and score >= 1 else None
        if earlier and not better:  # The line's forward result was wrong already, and that comes first.
            self._blame(earlier, score * 1.01, "the gradients", error, is_certain=score >= CERTAIN)
        if better and score >= 1:  # The line is then only a remark, for a pin to be tried if the scale fails.
            fault = (
                f"the gradients {origin.measurement.kind} at a loss scale of {scale:.0f}, first at {origin.site.line}"
            )
            self.scale_evidence, score = self.scale_evidence or fault, 0.4
        self._blame(origin, score, "the gradients", error, is_certain=score >= CERTAIN)

    def _blame(self, origin: ErrorOrigin, score: float, victim: str, error: float, is_certain: bool = False) -> None:
        evidence = what_happened(origin, victim, error, self.half)
        self.add(Symptom(origin.site, score, origin.measurement.kind, evidence, origin.sources, is_certain))

    def _headroom(self) -> list[Symptom]:
        limit = self.half.largest if self.half else math.inf
        near = [(site, peak) for site, (_, peak) in self._peaks.items() if limit / LITTLE_HEADROOM < peak <= limit]
        return [
            Symptom(site, 0.5, "overflow", f"Its result reaches {peak:.3g}, and fp16 ends at {limit:g}.", [site])
            for site, peak in near[:1]
        ]


def _underflows(origin: ErrorOrigin | None) -> bool:
    return bool(origin and origin.is_gradient and origin.measurement.kind == "underflow")
