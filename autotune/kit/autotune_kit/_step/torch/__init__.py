"""PyTorch, on any device, made to run eagerly in fp32."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from itertools import zip_longest
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode

from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.torch.engines import patch_on_import
from autotune_kit._apply.torch.optimizers import around_updates
from autotune_kit._nested import leaves_of, replaced
from autotune_kit._step.framework import STATISTICS, Framework, Function, StepListener, batch_among, with_leaves
from autotune_kit._step.layers import DRAW, FUNCTION
from autotune_kit._step.optimizers import FIRST_RATES, TRIAL_RATE, GroupedOptimizer
from autotune_kit._step.torch import tape
from autotune_kit._step.torch.sharding import HALF, WholeModels

RANDOM = re.compile(r"rand\w*|(bernoulli|normal|uniform|multinomial|gumbel_softmax)_?")
# For each fused attention: the name and position of its dropout argument, and the value that turns dropout off.
ATTENTIONS = {"scaled_dot_product_attention": ("dropout_p", 4, 0.0), "npu_fusion_attention": ("keep_prob", 9, 1.0)}
LARGEST_BUFFER = 1 << 20  # A larger one is a mask or a table, and would only take room.
PARALLEL = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")
CHECKPOINT_OPTIONS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")


class Intercepting(TorchFunctionMode):
    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


class TorchAdapter(Framework):
    name, module_type, tensor_type, weight_type = "torch", torch.nn.Module, torch.Tensor, torch.nn.Parameter

    def __init__(self, patcher: Patcher, listener: StepListener) -> None:
        super().__init__(listener, str(Path(torch.__file__).parent))
        self._undo, self._models, self._device = patcher.undo, WholeModels(patcher), torch.device("cpu")
        self._is_taping = self._has_read_a_file = False
        self._is_in_call = False  # that is taped whole. On a card, the backward pass reads this from another thread.
        self._batch_size: int | None = None  # of the forward pass that is being taped
        self._since = self._turn = -1  # the last operation before a backward pass, and the passes since a forward one
        self._was_training: set[int] = set()
        self._autocasts: list[Any] = []  # the type that each open region asked for, or None
        self._outer_autocast = self._any_autocast = None
        self._epoch: int | None = None
        around_updates(patcher, self._update)
        patcher.patch(torch.nn.Module, "__call__", self._module)
        patcher.patch(torch.nn.Module, "__init__", self._construct)
        patcher.patch(torch.nn.Module, "_load_from_state_dict", self._load)
        patcher.patch(torch.optim.Optimizer, "__init__", self._optimizer)
        patcher.patch(torch.autograd, "backward", self._backward)
        patcher.patch(torch.utils.data.DataLoader, "__iter__", self._iterate)
        patcher.patch(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._next_batch)
        patcher.patch(torch.autocast, "__enter__", self._enter_autocast)
        patcher.patch(torch.autocast, "__exit__", self._exit_autocast)
        patcher.patch(torch.utils.checkpoint, "checkpoint", without_checkpoint)
        patcher.patch(torch.jit, "script", lambda _, obj, *__, **___: obj)
        patcher.patch(torch, "load", self._read)
        patch_on_import(patcher, "safetensors", "safe_open", self._read)
        apply = vars(torch.autograd.Function)["apply"]
        torch.autograd.Function.apply = classmethod(partial(self._apply, apply.__func__))  # type: ignore[assignment, method-assign]
        patcher.undo.callback(setattr, torch.autograd.Function, "apply", apply)
        patcher.undo.callback(tape.origins.clear)
        os.environ["TORCHDYNAMO_DISABLE"] = "1"

    @property
    def _passes_on(self) -> bool:
        return self._is_in_call or self.listener.is_busy or torch._C._is_tracing()

    def to_numpy(self, tensor: Any) -> Any:
        dense = tensor.detach().to_dense()
        return dense.to("cpu", torch.float32 if dense.is_floating_point() else dense.dtype, copy=True).numpy()

    def from_numpy(self, array: Any, like: Any) -> Any:
        dtype = torch.float32 if like.dtype in HALF and not self.is_in_own_types else like.dtype
        return torch.from_numpy(np.array(array, order="C")).to(like.device, dtype)

    def overwrite(self, tensor: Any, array: Any) -> None:
        if 0 in tensor.stride():  # expanded, so that its elements share memory
            tensor.data = self.from_numpy(array, tensor)
        else:
            tensor.data.copy_(self.from_numpy(array, tensor))

    def children(self, module: Any) -> dict[str, Any]:
        return {name: child for name, child in vars(module).get("_modules", {}).items() if child is not None}

    def own_state(self, module: Any) -> dict[str, Any]:
        state = {**module._parameters, **{name: module._buffers.get(name) for name in STATISTICS}}
        return {name: tensor for name, tensor in state.items() if tensor is not None}

    def buffers(self, module: Any) -> dict[str, Any]:
        held = ((name, each) for name, each in module._buffers.items() if each is not None and name not in STATISTICS)
        return {name: each for name, each in held if each.is_floating_point() and 0 < each.numel() <= LARGEST_BUFFER}

    def gradient_of(self, weight: Any) -> Any:
        return weight.grad

    def products(self, a: Any, b: Any) -> list[Any]:
        x, y = (torch.from_numpy(each).to(self._device) for each in (a, b))
        convolved = torch.nn.functional.conv2d(x[:, :, None, None], y.T[:, :, None, None].contiguous())
        return [self.to_numpy(x @ y), self.to_numpy(convolved[:, :, 0, 0])]

    def is_loaded(self, weight: Any) -> bool:
        return super().is_loaded(weight) or hasattr(weight, "_is_hf_initialized")  # Transformers marks those it loads.

    def own_types(self) -> dict[str, str]:
        models, self.is_unsharded = self._models, self._models.is_unsharded
        half = self._any_autocast or models.computes_in or models.keeps_in or torch.float32
        types = {**models.buffer_types(), "activations": half, "gradients": models.reduces_in or torch.float32}
        return {name: str(dtype).replace("torch.", "") for name, dtype in types.items()}

    @contextmanager
    def tracing(self, *, gradients: bool) -> Iterator[None]:
        with torch.set_grad_enabled(gradients), Intercepting(self._function), ExitStack() as stack:
            if self.is_in_own_types:
                stack.enter_context(self._models.narrowed())
                stack.enter_context(torch.autocast(self._device.type, self._outer_autocast, bool(self._outer_autocast)))
            yield

    def _function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if FUNCTION.fullmatch(name):
            return self.tracer.function(name, function, args, kwargs)
        if DRAW.fullmatch(name):
            return self.tracer.draw(function(*args, **kwargs), is_normal="randn" in name)
        if RANDOM.fullmatch(name):
            self.tracer.note_random()
        elif name in tape.DIVISIONS and args[1:] and not args[0].ndim and not getattr(args[1], "ndim", 0):
            args = (args[0], self.tracer.divisor(args[1]) or args[1], *args[2:])
        elif name in ATTENTIONS:
            key, place, off = ATTENTIONS[name]
            share = abs((args[place] if args[place:] else kwargs.get(key, off)) - off)
            if share:
                self.tracer.note_dropout(share)
                args = (*args[:place], off, *args[place + 1 :]) if args[place:] else args
                kwargs = kwargs if args[place:] else {**kwargs, key: off}
        return function(*args, **kwargs)

    def _module(self, __call: Function, __module: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(__call, __module)
        if self.tracer:
            weight = next(__module.parameters(), None) if self.is_in_own_types and not self.tracer.calls else None
            if weight is not None and weight.dtype in HALF:  # The script or its engine casts the batch to match.
                wide = [each for each in self.tensors_in((args, kwargs)) if each.is_floating_point() and each.ndim > 1]
                args, kwargs = with_leaves((args, kwargs), wide, [each.to(weight.dtype) for each in wide])
            return self.tracer.module(__module, run, args, kwargs)
        if self._passes_on:
            return run(*args, **kwargs)
        with replaced(vars(self), "_is_in_call", True):
            model = __module.module if any(kind.__name__ in PARALLEL for kind in type(__module).__mro__) else __module
            weight = next(model.parameters(), None)
            if weight is not None:
                args, kwargs = self._prepare(__module, weight, (args, kwargs))
                if not torch.is_grad_enabled() or (not model.training and id(model) in self._was_training):
                    run = partial(self._infer, model, list(model.parameters()), run)
                self._was_training.update([id(model)] * model.training)
            if not torch.is_grad_enabled() or (weight is None and self._batch_size is None):  # such as a transform
                return run(*args, **kwargs)
            if not self._is_taping:
                self._is_taping = bool(self._undo.enter_context(Intercepting(self._between_modules)))
            tensors = self.tensors_in((args, kwargs))
            if weight is not None and (self._batch_size is None or not any(map(tape.has_origin, tensors))):
                self._batch_size = next((len(each) for each in batch_among(tensors)), 0)
                self._outer_autocast = self._autocasts[-1] if self._autocasts else None
            return tape.call(self, model, run, args, kwargs)

    def _prepare(self, module: Any, weight: Any, arguments: Any) -> Any:
        """Makes each rank compute in true fp32, on one card."""
        self._device = weight.device
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        if weight.device.type == "npu":
            npu = vars(torch)["npu"]
            npu.conv.allow_hf32 = npu.matmul.allow_hf32 = False
        elif "emulated_chip" in vars(torch):
            vars(torch)["emulated_chip"].allow_hf32 = False
        if isinstance(module, torch.nn.DataParallel):
            module.device_ids = module.device_ids[:1]
        self._models.widen(module)
        given = self.tensors_in(arguments)
        moves = getattr(module, "device_ids", None)  # The wrapper, which a repeated pass leaves out, moves the batch.
        moved = (each.to(weight.device) if moves else each for each in given)
        return with_leaves(arguments, given, [each.float() if each.dtype in HALF else each for each in moved])

    def _between_modules(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self._passes_on or not any(map(self._belongs_to_step, self._operands(function, args, kwargs))):
            return function(*args, **kwargs)
        return tape.call(self, function, function, args, kwargs)

    def _apply(self, apply: Function, kind: Any, *args: Any, **kwargs: Any) -> Any:
        """A function with a backward pass of its own, such as a fused loss, is taped whole."""
        if self._passes_on or not any(map(tape.has_origin, self.tensors_in(args))):
            return apply(kind, *args, **kwargs)
        with replaced(vars(self), "_is_in_call", True):
            return tape.call(self, partial(apply, kind), partial(apply, kind), args, kwargs)

    def _operands(self, function: Any, args: Any, kwargs: Any) -> list[Any]:
        """`labels[indices]` fetches a batch, and is no part of the step."""
        name = getattr(function, "__name__", "")
        if name in ("backward", "__set__"):
            return []
        return self.tensors_in(args[:1] if name == "__getitem__" else (args, kwargs))

    def _belongs_to_step(self, tensor: Any) -> bool:
        """Whether it is a weight, comes from a model's output, or has a row for each sample."""
        if isinstance(tensor, torch.nn.Parameter):
            return torch.is_grad_enabled()
        return tape.has_origin(tensor) or (tensor.ndim > 0 and len(tensor) == self._batch_size)

    def _iterate(self, iterate: Function, loader: Any) -> Any:
        if not self.listener.has_begun and not isinstance(loader.dataset, torch.utils.data.IterableDataset):
            self._epoch = len(loader) if hasattr(loader.batch_sampler or loader.sampler, "__len__") else None
        return iterate(loader)

    def _read(self, __read: Function, *args: Any, **kwargs: Any) -> Any:
        self._has_read_a_file, found = True, __read(*args, **kwargs)
        self.loaded.update(map(id, found.parameters() if isinstance(found, torch.nn.Module) else ()))
        return found

    def _load(self, load: Function, module: Any, state: Any, prefix: str, *rest: Any) -> None:
        """A state that is not from a file may be another model's random one."""
        load(module, state, prefix, *rest)
        if self._has_read_a_file:
            held = {**module._parameters, **module._buffers}
            self.loaded.update(id(each) for name, each in held.items() if prefix + name in state)

    def _enter_autocast(self, enter: Function, autocast: Any) -> Any:
        self._autocasts.append(autocast.fast_dtype if autocast._enabled and autocast.fast_dtype in HALF else None)
        self._any_autocast = self._autocasts[-1] or self._any_autocast
        with replaced(vars(autocast), "_enabled", autocast._enabled and self.is_in_own_types):
            return enter(autocast)

    def _exit_autocast(self, leave: Function, *args: Any) -> Any:
        del self._autocasts[-1:]
        return leave(*args)

    def _backward(self, backward: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._passes_on or not any(map(tape.has_origin, self.tensors_in(tensors))):
            return backward(tensors, *args, **kwargs)
        given = signature(backward).bind(tensors, *args, **kwargs).arguments
        parts = self.tensors_in(tensors), leaves_of(given.get("grad_tensors"))
        with replaced(vars(self), "_is_in_call", True), ExitStack() as undo:
            is_plain = len(parts[0]) == 1 and parts[1][0] is None
            loss = parts[0][0] if is_plain else tape.call(self, _weighted_sum, _weighted_sum, parts, {})
            taped = tape.Tape(self, loss, self._since)
            self._since, self._turn, self._batch_size = taped.last, (self._turn + 1) * taped.is_repeat, None
            weights = taped.step.weights = self.tensors_in(given.get("inputs")) or taped.step.weights

            def differentiate(forward: Function, batch: Sequence[Any]) -> dict[int, Any]:
                found = torch.autograd.grad(forward(batch).sum(), weights, allow_unused=True)
                return {id(weight): each for weight, each in zip(weights, found) if each is not None}

            taped.step.differentiate = differentiate
            gradients = self.listener.backward(self, (taped.kind, self._turn), taped.step) or {}
            scaled = {weight: gradients[id(weight)] for weight in weights if id(weight) in gradients}
            if scaled and self.processes() == 1:
                return backward(list(scaled), list(scaled.values()))
            for weight, gradient in scaled.items():  # The script's own pass makes the ranks exchange their gradients.
                undo.callback(weight.register_hook(lambda _, gradient=gradient: gradient).remove)
            backward(tensors, *args, **kwargs)
            return self._models.average_gradients()

    def _optimizer(self, __init: Function, __optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self._construct(__init, __optimizer, *args, **kwargs)
        vars(__optimizer)[FIRST_RATES] = [group.get("lr") for group in __optimizer.param_groups]

    def _update(self, step: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A closure makes the gradients, so it is run first, and only once."""
        if self.listener.is_busy:
            return step(optimizer, *args, **kwargs)
        closure, loss = args[0] if args else kwargs.get("closure"), None
        if callable(closure):
            with torch.enable_grad():
                loss = closure()
            args, kwargs = with_leaves((args, kwargs), [closure], [lambda: loss])
        apply = partial(step, optimizer, *args, **kwargs)
        if not self.listener.has_begun:
            return apply()
        self.listener.update(id(optimizer), lambda: TorchOptimizer(self, optimizer, apply, self._epoch))
        return loss


class TorchOptimizer(GroupedOptimizer):
    def __init__(self, framework: Framework, optimizer: Any, step: Callable[[], Any], epoch: int | None) -> None:
        super().__init__(framework, optimizer, epoch)
        self._step = step
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
        self.loss_scale = 1.0 if scale is None else float(scale)

    def apply(self, gradient_for: Callable[[Any], Any]) -> None:
        """The gradients are put back, as the next update shows whether the script clears them."""
        with ExitStack() as undo:
            for weight in self.all_weights:
                own, new = weight.grad, gradient_for(weight)
                undo.callback(_set_gradient, weight, None if own is None else own.clone())
                _set_gradient(weight, new.to_sparse(1) if own is not None and own.is_sparse else new)
            for group in self._optimizer.param_groups:
                undo.enter_context(replaced(group, "lr", None if group["lr"] is None else TRIAL_RATE))
            self._step()


def _weighted_sum(losses: Sequence[Any], gradients: Sequence[Any]) -> Any:
    """Returns what `backward` differentiates when it is given several losses, or their gradients."""
    return sum((loss if each is None else loss * each.detach()).sum() for loss, each in zip_longest(losses, gradients))


def _set_gradient(weight: Any, gradient: Any) -> None:
    """A fused optimizer keeps all gradients in one buffer, and never looks at a new tensor."""
    if weight.grad is None or gradient is None or gradient.is_sparse:
        weight.grad = gradient
    else:
        weight.grad.detach().copy_(gradient)


def without_checkpoint(_: Any, function: Function, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint's second forward pass, during the backward one, would not see the replay's values."""
    return function(*args, **{name: value for name, value in kwargs.items() if name not in CHECKPOINT_OPTIONS})


ADAPTER = TorchAdapter
