"""Follows each operator of the job: keeps the shadows up to date, and gathers the evidence of one update."""

from __future__ import annotations

import math
import weakref
from importlib.machinery import PathFinder
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from autotune_kit._apply.torch.fp32 import tensors_among
from autotune_kit._probe.blame import SPOILED, Lineage, Measurement, derive
from autotune_kit._probe.findings import FEW_ELEMENTS, Findings, Gradient
from autotune_kit._probe.sites import CallSite, Sites
from autotune_kit._probe.torch.changes import Changes, StateChange
from autotune_kit._probe.torch.kernels import KernelChecks
from autotune_kit._probe.torch.operators import OperatorCall
from autotune_kit._probe.torch.shadows import HALF_TYPES, Phase, Shadows, compare, is_float, sample, widened

LARGE_WEIGHT, LARGE_TENSOR = 2**16, 2**24  # To save memory, start-up's work on more elements is not shadowed.
KEPT_SITES = 200_000  # A generator's graph is made before the discriminator's update, and differentiated after it.
_ENGINE = getattr(torch.autograd.graph, "_engine_run_backward", torch.autograd.backward).__code__


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class ShadowTracer:
    def __init__(self, findings: Findings, kernels: KernelChecks) -> None:
        self.shadows, self._findings, self._kernels = Shadows(), findings, kernels
        self.changes = Changes(self.shadows)
        self.gradients: dict[int, tuple[Any, Gradient]] = {}  # with a weak reference to each one's weight
        self.has_trained = self.has_failed_loss = False
        plugin = PathFinder.find_spec("torch_npu")
        folders = [*torch.__path__, *((plugin and plugin.submodule_search_locations) or ())]
        self._sites = Sites(folders, torch.nn.Module._call_impl.__code__)
        self._forward_sites: dict[int, CallSite] = {}  # by the sequence number of each node of the autograd graph
        self._latest = CallSite(None)
        self._leaf: int | None = None

    def end_update(self) -> None:
        self.shadows.end_update()
        self.changes, self.gradients = Changes(self.shadows), {}
        self._forward_sites = dict(list(self._forward_sites.items())[-KEPT_SITES:])

    def before(self, call: OperatorCall) -> bool:
        """Returns whether the operator is to be done on the shadows too."""
        operator, is_backward = call.operator, is_in_backward()
        self._check_kernel(call)
        is_startup = not (self.has_trained or call.is_tracked or is_backward)
        is_large = is_startup and any(map(_is_large, call.written or call.read[: operator.is_copy]))
        has_shadow = (call.has_values or call.rounds) and not (
            operator.is_collective or operator.is_sampler or is_large
        )
        is_state = not (is_startup or is_backward)
        if is_state and operator.name == "_to_copy" and not call.is_tracked:  # An average may be widened to be updated.
            has_shadow |= any(x.dtype in HALF_TYPES and not _is_large(x) for x in call.read)
        if has_shadow and is_state:
            self.changes.anchor(call)
        call.prepare(has_shadow)
        return has_shadow

    def after(self, call: OperatorCall, result: Any, has_shadow: bool) -> None:
        operator = call.operator
        is_seed = operator.name == "ones_like" and call.tensors[0].requires_grad and is_float(result)
        is_involved = has_shadow or call.has_values or any(x.dtype in HALF_TYPES for x in call.read + call.written)
        is_training = call.is_tracked or is_seed or is_in_backward()
        if not (is_involved or is_training or any(x.dtype in HALF_TYPES for x in tensors_among(result))):
            return
        site = self._site(call)
        if operator.is_collective:
            self._note_collective(call, site)
        elif operator.name == "_local_scalar_dense":
            shadow = self.shadows.get(call.tensors[0])
            if shadow and shadow.phase is Phase.EVALUATION and isinstance(result, float):
                self._findings.note_reading(site, shadow.lineage, result, float(self.shadows.exact(call.tensors[0])))
        elif has_shadow:
            self._follow(call, site, result)
        else:
            self._take_for_exact(call, site, result)
        if is_seed:  # A backward pass starts from the result.
            loss, seed = (self.shadows.ensure(x).lineage for x in (call.tensors[0], result))
            # Outside a module it may be a dynamic loss scale that overflows, which is no fault.
            origin = loss.origin if loss.is_broken and self._findings.failed_losses else None
            self.has_failed_loss = bool(origin and origin.site.module() and origin.measurement.kind != "kernel")
            seed.is_gradient = True
            self._findings.note_result(site, seed, Measurement(0.0, 1.0, 1.0, half=HALF_TYPES.get(result.dtype)))

    def note_gradient(self, name: str, result: Any) -> None:
        """Measures a gradient as it reaches its weight, which is before any engine reduces or shards it."""
        weight = getattr(torch._C._current_autograd_node(), "variable", None)
        if weight is None:
            self._leaf = None
        elif name in ("detach", "add_", "add", "copy_", "clone") and self._leaf != id(weight) and is_float(result):
            self._leaf = id(weight)
            if result.numel():
                self.gradients[id(weight)] = weakref.ref(weight), self.gradient(result, id(weight))

    def gradient(self, x: Any, key: Any) -> Gradient:
        shadow, real = self.shadows.get(x), sample(x)
        exact = sample(self.shadows.exact(x)) if self.shadows.has_values(x) else real
        return Gradient(shadow.lineage if shadow else Lineage(), real, exact, key)

    def _check_kernel(self, call: OperatorCall, is_suspected: bool = False) -> None:
        if self._kernels.applies(call):
            self._kernels.check(call, self._site(call), self.shadows.update, is_suspected)

    def _site(self, call: OperatorCall) -> CallSite:
        call.site = call.site or self._find_site(call)
        return call.site

    def _find_site(self, call: OperatorCall) -> CallSite:
        name, node = call.operator.plain_name, torch._C._current_autograd_node()
        if hasattr(node, "variable"):
            return self._sites.here("accumulate").in_backward()
        site = self._sites.here(name, stop=_ENGINE)
        if node is not None and not site.module():  # With a module, a checkpoint is repeating a forward pass.
            # A line is that of a hook or a custom backward. A view's backward is put down to its neighbour.
            self._latest = site if site.line else self._forward_sites.get(node._sequence_nr(), self._latest)
            return self._latest.in_backward()
        if call.is_tracked:
            self._forward_sites.setdefault(torch._C._autograd._get_sequence_nr() - 1, site)
        return site

    def _follow(self, call: OperatorCall, site: CallSite, result: Any) -> None:
        operator, inputs = call.operator, {id(x): self.shadows.get(x) for x in call.read}
        lineages = {key: shadow.lineage for key, shadow in inputs.items() if shadow}
        phases = [shadow.phase for shadow in inputs.values() if shadow]
        phase = max([*phases, Phase.EVALUATION if site.module() else Phase.OTHER])
        phase = Phase.TRAINING if call.is_tracked or site.is_backward else phase
        if phase and not site.is_backward:
            self._note_inputs(call, site)
        self._findings.half_products |= call.product_type is HALF_TYPES[torch.float16]
        first: Lineage | None = None
        for index, (x, is_new) in enumerate(self._shadowed_results(call, site, result)):
            sources, half = call.inputs_of(index, x), HALF_TYPES.get(x.dtype)
            seen, real, exact = compare(x, self.shadows.exact(x), half or call.product_type)
            arriving = [lineages.get(id(source)) for source in sources]
            lineage = derive(site, seen, arriving, operator.is_sum)
            if lineage.origin and lineage.origin.measurement is seen and not call.written:
                self._check_kernel(call, is_suspected=True)
            if first and is_new and not (operator.is_paired or site.is_backward or lineage.is_broken):
                lineage = first  # A further result, such as a norm's mean, serves only the backward pass.
            else:
                first, lineage.cast_at = lineage, self._cast_site(sources, x, site)
            self._store(x, lineage, phase, is_new)
            if phase is Phase.TRAINING:
                self._findings.note_result(site, lineage, seen, is_scalar=x.numel() == 1)
            if not (site.is_backward or (is_new and call.is_tracked)):
                values = StateChange(
                    site, lineage, half, x.numel(), None, real, exact, call.given.get("momentum") or 0.0
                )
                factor = call.given.get("other", call.given.get("scalar")) if operator.plain_name == "mul" else None
                values.decay = factor if isinstance(factor, float) and not is_new else 1.0
                self.changes.note(x, sources, values)

    def _shadowed_results(self, call: OperatorCall, site: CallSite, result: Any) -> list[tuple[Any, bool]]:
        """Updates the shadows. Returns each result that has one, and whether it is a new tensor."""
        shadows, results = self.shadows, []
        try:
            exact = call.in_fp32()
        except (RuntimeError, KeyError, TypeError) as error:
            if shadows.make_room(error):
                return self._shadowed_results(call, site, result)
            self._findings.unchecked.append(f"{site.op} at {site.line}, which cannot be done in fp32")
            if call.written:
                self._take_for_exact(call, site, result)
                return []
            exact = call.narrowed()
        given = {x.untyped_storage() for x in call.tensors if is_float(x)}
        for x, wide in zip(*(each if isinstance(each, (list, tuple)) else [each] for each in (result, exact))):
            if not (isinstance(x, torch.Tensor) and isinstance(wide, torch.Tensor) and x.numel()):
                continue
            if is_float(x) and x.untyped_storage() not in given and x.shape == wide.shape:
                shadows.adopt(x, wide.clone() if call.operator.may_alias else widened(wide))
                results.append((x, True))
            elif x.dtype == torch.uint8 and "rnn" in call.operator.name:
                shadows.workspaces[x.untyped_storage()] = wide
            elif x.dtype in (torch.int64, torch.int32) and call.operator.picks_index and call.has_values:
                changed = int((x != wide.to(x.device)).sum())
                self._findings.note_indices(site, shadows.ensure(call.read[0]).lineage, changed, x.numel())
        return results + [(x, False) for x in call.written if x.numel()]

    def _store(self, x: Any, lineage: Lineage, phase: Phase, is_new: bool) -> None:
        shadow = self.shadows.ensure(x)
        is_part, old = not is_new and x.numel() * x.element_size() < shadow.nbytes, shadow.lineage
        if not (is_part and (old.is_broken, old.error) > (lineage.is_broken, lineage.error)):
            shadow.lineage = lineage
        shadow.phase = phase
        shadow.is_overwritten |= not is_new and self.has_trained and not x.requires_grad

    def _take_for_exact(self, call: OperatorCall, site: CallSite, result: Any) -> None:
        """For an operator that rounds nothing, or whose results are taken as they are. Only NaN is looked for."""
        lineages = [shadow.lineage for shadow in map(self.shadows.get, call.read) if shadow]
        for index, x in enumerate(filter(is_float, call.written or tensors_among(result))):
            lineage = Lineage(is_gradient=any(each.is_gradient for each in lineages))
            if (call.is_tracked or site.is_backward) and x.numel() and not x.is_complex() and math.isnan(x.amax()):
                seen = Measurement(1.0, 0.0, 0.0, "kernel", is_broken=True)
                lineage = derive(site, seen, lineages)
                self._check_kernel(call, is_suspected=not call.written)
                self._findings.note_result(site, lineage, seen, is_scalar=x.numel() == 1)
            lineage.cast_at = self._cast_site(call.inputs_of(index, x), x, site)
            if self.shadows.has_values(x):
                self.shadows.exact(x).copy_(x)
            self._store(x, lineage, Phase.TRAINING if call.is_tracked else Phase.OTHER, not call.written)

    def _cast_site(self, sources: list[Any], x: Any, site: CallSite) -> CallSite | None:
        if x.dtype not in HALF_TYPES:
            return None
        sources = [x] if any(x is source for source in sources) else sources  # `x` is changed in place.
        halves = [self.shadows.get(source) for source in sources if source.dtype in HALF_TYPES]
        if halves:
            return next((shadow.lineage.cast_at for shadow in halves if shadow and shadow.lineage.cast_at), None)
        is_weight = any(isinstance(source, torch.nn.Parameter) for source in sources)
        if is_weight and not site.module() and site not in self._findings.casts:
            self._findings.casts.append(site)
        return site

    def _note_inputs(self, call: OperatorCall, site: CallSite) -> None:
        for x in call.read:
            shadow = self.shadows.get(x)
            if shadow and call.operator.is_layer and x.numel() >= FEW_ELEMENTS:
                self._findings.note_operand(shadow.lineage)
            elif not shadow and x.dtype in HALF_TYPES and x._base is None and isinstance(x.grad_fn, BackwardCFunction):
                name = type(x.grad_fn).__name__.replace("Backward", "")
                self._findings.unchecked.append(f"{name} before {site.line}, whose kernel is not a PyTorch operator")

    def _note_collective(self, call: OperatorCall, site: CallSite) -> None:
        """No shadow is sent, so one rank can be probed alone and can never keep the others waiting."""
        if call.operator.name in ("send", "recv_") and call.read:
            self._findings.unchecked.append("the other ranks, which exchange tensors with this one, as in a pipeline")
        for x in call.read + call.written:
            lineage = self.shadows.ensure(x).lineage
            if x.requires_grad and lineage.error > SPOILED and not lineage.is_gradient:
                self._findings.unchecked.append(f"what becomes of an error that enters the {site.op} at {site.line}")
            self.shadows.forget(x)


def _is_large(x: Any) -> bool:
    return bool(x.numel() > (LARGE_WEIGHT if isinstance(x, torch.nn.Parameter) else LARGE_TENSOR))
