"""Sets a pass in half precision against one in fp32, and reports where their difference starts."""

from __future__ import annotations

import math
import re
import warnings
from collections import Counter
from dataclasses import replace
from typing import Any, Callable, Dict

import mindspore as ms
import numpy as np

from autotune_kit import _events
from autotune_kit._apply.mindspore.cells import Networks, cells_of, level_of, unwrapped
from autotune_kit._apply.mindspore.cpu import HAS_DISPATCH, NO_DISPATCH
from autotune_kit._probe.blame import HALVES, JUMP, NOISE, ErrorOrigin, Half, Lineage, Measurement, derive, measure
from autotune_kit._probe.findings import FEW_ELEMENTS, SPOILED_OPERAND, SPOILED_RESULT, Findings, Gradient
from autotune_kit._probe.mindspore.passes import PassRunner, TracedPass
from autotune_kit._probe.mindspore.tracer import TracedTensor, half_of
from autotune_kit._probe.sites import CallSite
from autotune_kit._probe.suspects import Symptom

EXACT_PEAK = 16.0  # of the weights' gradients in the fp32 pass, which leaves room for those inside the network
SCALE_STRIDE = 16.0
CLEAR_JUMP = 10  # times; a norm layer alone may multiply an error by less
LOOP_LENGTH = 16  # results of one line, from which it counts as a recurrence
REMARK = 0.5  # the score of an error that is no fault yet

Lineages = Dict[TracedTensor, Lineage]


class MindSporeProbe(Findings):
    """With `predicts`, a script in fp32 is asked what fp16 would do."""

    def __init__(self, networks: Networks, loss: Callable[[Any], Any], as_graph: bool, predicts: bool = False) -> None:
        super().__init__()
        self.is_prediction = self._is_ruined = False
        self.own_half: Half | None = None  # that the script was seen to compute in
        self._missed_step: int | None = None
        self._passes, self._predicts = PassRunner(networks, loss, as_graph), predicts
        self.half_products = self._passes.half_products
        cells = {path: unwrapped(cell) for path, cell in cells_of(networks).items()}
        cells = {path: cell for path, cell in cells.items() if type(cell).__name__ != "OperatorCell"}  # as at O1
        self._cells = {path or type(cell).__name__: cell for path, cell in cells.items()}
        self._paths = {id(cell): path for path, cell in reversed(list(cells.items()))}
        self._exact_scale = 1.0
        self._results: Counter[CallSite] = Counter()  # how many tensors each line has made in the latest pass
        self._operators: dict[
            CallSite, tuple[str, Measurement] | None
        ] = {}  # where the error starts on a suspect's line
        self._failure: str | None = None

    def examine(self, step: int, batch: Any, scale: float, is_dynamic: bool) -> None:
        if self._failure:
            return
        try:
            with _events.clock.stopped():
                self._compare(step, batch, scale, is_dynamic)
        except Exception as error:  # It must not cost the user a trial.
            self._failure = repr(error)
            warnings.warn(f"autotune_kit: the probe stops, and training goes on: {self._failure}", stacklevel=2)
        facts = {"failure": self._failure, "is_prediction": self.is_prediction, "missed_step": self._missed_step}
        event = self.event(self._cells, **facts)
        for suspect in (each for each in event["ranking"] if "module_class" in each):
            suspect["module_class"] = re.sub(r"Opt(_\d+)?$", "", suspect["module_class"])  # as O1 names its subclasses
        _events.write({"probe": event})

    def add(self, finding: Symptom) -> None:
        """Orders the pins to try. A fault that several lines share gets their function, and a layer its cell."""
        site = finding.site

        def is_beside(source: CallSite) -> bool:  # Rounding further up reaches both terms of a difference alike.
            return source.function == site.function and not (source.is_nested or source.source.startswith("def "))

        finding.sources = sources = sorted(finding.sources, key=lambda source: not is_beside(source))
        places = [self._paths.get(id(each.module())) if each.is_nested else each.line for each in (site, *sources)]
        is_spread = any(is_beside(each) and each.line != site.line for each in sources[:2])
        first = [site.function, places[0]] if is_spread and not site.is_nested else [places[0], site.function]
        finding.pins = list(filter(None, [*first, *places[1:3], self._paths.get(id(site.module()))]))
        super().add(finding)

    def _compare(self, step: int, batch: Any, scale: float, is_dynamic: bool) -> None:
        self._passes.drawn = []
        exact = self._exact_pass(batch)
        if self.updates and not exact.has_finite_loss:
            self._missed_step = self._missed_step or (None if self._is_ruined else self.explain_ruin(step - 1))
            self._is_ruined = True
            return
        if not self.half:
            self._choose_half(exact)
        real = given = self._real_pass(batch, scale)
        while real.has_finite_loss and not real.has_finite_gradients and real.scale > 1:
            real = self._real_pass(batch, max(1.0, real.scale / SCALE_STRIDE))  # as a dynamic scale would come down
        self._judge_pass(batch, real if real.has_finite_gradients else given, exact)
        if real.has_finite_gradients and real is not given and not is_dynamic:
            self.loss_scale = min(real.scale, self.loss_scale or math.inf)
            self.scale_evidence = self.scale_evidence or f"the gradients overflow at a loss scale of {given.scale:.0f}"
        self.end_step(step)

    def _choose_half(self, exact: TracedPass) -> None:
        stored = next((value.half for value in exact.tracer.made.values() if value.half), None)
        self.own_half = half_of(exact.half) or stored
        is_fp32 = not self.own_half and level_of(self._passes.networks) == "O0"
        self.is_prediction = self._passes.predicts = (
            is_fp32 and self._predicts and not (self.half_products and HAS_DISPATCH)
        )
        self.half = self.own_half or HALVES["fp16"]  # A first-generation 910 multiplies even fp32 in fp16.
        if any(value.half for value in exact.weights.values()):
            self.unchecked.append("the optimizer's update, which may be rounded away in half-precision weights")
        if ms.get_context("device_target") != "CPU":
            self.unchecked.append("the card's kernels, which are not compared with the CPU's in MindSpore")
        if self.half_products and not HAS_DISPATCH:
            self.unchecked.append(f"the chip's own rounding of fp32 products, as {NO_DISPATCH}")

    def _exact_pass(self, batch: Any) -> TracedPass:
        """A first-generation 910 does a convolution's backward pass in fp16, so this pass needs a loss scale too."""
        for _ in range(4):
            exact = self._passes.run(batch, self._exact_scale, exact=True)
            peak = max((np.abs(value.gradient).max() for value in exact.weights.values()), default=EXACT_PEAK)
            is_finite = exact.has_finite_gradients
            change = (EXACT_PEAK / peak if peak else SCALE_STRIDE**4) if is_finite else 0.0
            better = 2.0 ** round(math.log2(min(max(1.0, self._exact_scale * change), 2.0**40)))
            is_near = 1 / SCALE_STRIDE < better / self._exact_scale < SCALE_STRIDE
            if better == self._exact_scale or (is_near and is_finite):
                break
            self._exact_scale = better
        return exact

    def _real_pass(self, batch: Any, scale: float) -> TracedPass:
        try:
            return self._passes.run(batch, scale, exact=False)
        except Exception:
            if not self._passes.as_graph:
                raise
        self._passes.as_graph = False  # A cell that reads another's weights gets operands of mixed types that way.
        return self._real_pass(batch, scale)

    def _judge_pass(self, batch: Any, real: TracedPass, exact: TracedPass) -> None:
        forward: Lineages = {}
        self._results = Counter(value.site for value in real.tracer.made.values())
        for value in real.tracer.made.values():
            inputs, twin = [forward[each] for each in value.inputs], exact.tracer.values.get(value.key)
            forward[value] = self._lineage(value.site, value.sample, twin and twin.sample, value.half, inputs)
        self._name_operators(batch, [each.origin for each in forward.values() if each.origin])
        for value, lineage in forward.items():
            if value.is_layer_input:
                self.note_operand(lineage)
            if lineage.origin and lineage.origin.site is value.site and lineage.error > SPOILED_OPERAND:
                self._blame(lineage.origin, REMARK, "what reads it", lineage.error)  # It may reach the gradients later.
        losses = [forward[value] for value in real.loss]
        self.failed_losses = [each.origin for each in losses if each.is_broken and each.origin]
        self.blame_failed_loss()
        backward = self._backward_lineages(real, exact, forward)
        ratio = real.scale / exact.scale
        gradients = [
            Gradient(backward[value], value.gradient, exact.weights[name].gradient * ratio, name)
            for name, value in real.weights.items()
        ]
        self.add_gradients(gradients, real.scale)

    def _backward_lineages(self, real: TracedPass, exact: TracedPass, forward: Lineages) -> Lineages:
        """A tensor's gradient comes of the gradients of the tensors that were made from it, and of their operands."""
        readers: dict[TracedTensor, list[TracedTensor]] = {}
        for value in (value for value in forward if value.gradient is not None):
            for operand in value.inputs:
                readers.setdefault(operand, []).append(value)
        backward: Lineages = {}
        for value in reversed(list(forward)):
            later = readers.get(value, [])
            inputs = [Lineage(is_gradient=True), *(backward[each] for each in later)]
            operands = [forward[operand] for each in later for operand in (each, *each.inputs)]
            site = next((each.site for each in later if each.site.line), value.site).in_backward()
            twin = exact.tracer.values.get(value.key)
            # Where a cast did nothing in the fp32 pass, its result has no gradient of its own there.
            is_paired = twin and (twin.key == value.key or not value.inputs) and twin.gradient is not None
            wanted: Any = twin.gradient * (real.scale / exact.scale) if twin and is_paired else None
            # An fp32 gradient may have been half inside a line, where it can have underflowed, or set the best scale.
            is_small = wanted is not None and value.gradient is not None and np.abs(wanted).max() < 1
            has_vanished = is_small and np.count_nonzero(value.gradient) < np.count_nonzero(wanted)
            is_weight = not value.inputs and (is_small or any(each.half for each in later))
            half = value.half or (self.half if has_vanished or is_weight else None)
            inputs += operands if wanted is not None else []
            backward[value] = self._lineage(site, value.gradient, wanted, half, inputs)
            backward[value].is_gradient = True
        return backward

    def _lineage(self, site: CallSite, real: Any, exact: Any, half: Any, inputs: list[Lineage]) -> Lineage:
        """A tensor that cannot be compared counts as being as wrong as its worst input."""
        if real is None or exact is None or real.shape != exact.shape:
            return replace(max(inputs, key=lambda each: (each.is_broken, each.error), default=Lineage()))
        is_index = real.dtype.kind == "i"  # Its error is the share of its elements that differ.
        measurement = Measurement(float((real != exact).mean()), 1.0, 1.0) if is_index else measure(real, exact, half)
        lineage = derive(site, measurement, list({id(each): each for each in inputs}.values()))
        origin = lineage.origin
        if origin and origin.measurement is measurement and not self._is_credible(origin, real, exact):
            lineage.origin = None
        # A variance that has cancelled breaks what divides by it, and is the line to name.
        spoiled = [each for each in inputs if each.error > SPOILED_RESULT and not each.is_gradient]
        causes = [each for each in inputs if each.is_broken] or spoiled * (measurement.kind != "overflow")
        if lineage.is_broken and causes:
            lineage.origin = max(causes, key=lambda each: each.error).origin or lineage.origin
        if half and half.name == "fp16":
            self.note_peak(site, lineage, measurement.peak)
        return lineage

    def _is_credible(self, origin: ErrorOrigin, real: Any, exact: Any) -> bool:
        """The two passes take different branches of each ReLU, so in a deep network they drift apart with no fault."""
        seen = origin.measurement
        if seen.is_broken or seen.kind != "rounding":
            return True
        if origin.site.is_backward:  # Flipped branches give other gradients of the same size.
            return len(real) > FEW_ELEMENTS and not 0.5 < np.abs(real).sum() / (np.abs(exact).sum() or 1.0) < 2
        if origin.jump < JUMP:  # Small steps count only in a recurrence or a long sum.
            return self._results[origin.site] >= LOOP_LENGTH and not origin.site.is_nested
        return origin.jump >= CLEAR_JUMP or seen.error >= SPOILED_RESULT

    def _name_operators(self, batch: Any, origins: list[ErrorOrigin]) -> None:
        """Finds the operator at which a line goes wrong. An overflow there may not show in the line's result."""
        new = {origin.site for origin in origins} - set(self._operators)
        if new and HAS_DISPATCH:
            real, exact = (self._passes.run(batch, 1.0, exact=each, detailed=new).operators for each in (False, True))
            for site in new:
                keys = [key for key in real if key[0] is site and key in exact]
                seen = [(key[1], measure(real[key].sample, exact[key].sample, real[key].half)) for key in keys]
                least = min(0.3, max([JUMP * NOISE, *(each.error for _, each in seen)]) / JUMP)
                wrong = (each for each in seen if each[1].is_broken or each[1].error > least)
                self._operators[site] = next(wrong, None)
        for origin in origins:
            name, measurement = self._operators.get(origin.site) or (None, origin.measurement)
            origin.site.op = name and re.sub(r"Ext$", "", name).lower()
            if measurement.kind != "rounding" and origin.measurement.kind == "rounding":
                origin.measurement = measurement
