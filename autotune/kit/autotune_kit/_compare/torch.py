"""PyTorch, on any device, made to run eagerly in fp32."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from itertools import zip_longest
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch
import torch.utils.checkpoint
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from autotune_kit._compare import tape
from autotune_kit._compare.framework import STATISTICS, Framework, Step, batch_among
from autotune_kit._compare.layers import FUNCTION
from autotune_kit._compare.optimizers import GroupedOptimizer
from autotune_kit._compare.session import Session
from autotune_kit._compare.tracer import Tracer
from autotune_kit._frameworks import world_size
from autotune_kit._nested import leaves_of, replaced
from autotune_kit._watch.run import Run

RANDOM = re.compile(r"rand\w*|(bernoulli|normal|uniform|multinomial|gumbel_softmax)_?")
CHECKPOINT_OPTIONS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")


class Intercepting(TorchFunctionMode):
    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


class Hooks(Framework):
    name, module_type, tensor_type = "torch", torch.nn.Module, torch.Tensor

    def __init__(self, run: Run, session: Session) -> None:
        self.start(session)
        run.patch(torch.nn.Module, "__call__", self._module)
        run.patch(torch.autograd, "backward", self._backward)
        run.patch(torch.utils.data.DataLoader, "__iter__", self._iterate)
        run.on_detach(register_optimizer_step_pre_hook(self._step).remove)
        run.patch(torch.autocast, "__enter__", _without_autocast)
        run.patch(torch.utils.checkpoint, "checkpoint", _without_checkpoint)
        run.patch(torch.jit, "script", lambda _, obj, *__, **___: obj)
        os.environ["TORCHDYNAMO_DISABLE"] = "1"

    def start(self, session: Session) -> None:
        self._session = session
        tape.origins.clear()
        self._tracer: Tracer | None = None
        self._taping = ExitStack()
        self._batch_size: int | None = None  # once taping has begun
        self._depth = 0
        self._latest_batch: list[Any] = []
        self._gradients: list[tuple[Any, Any]] = []
        self._epoch: int | None = None
        self._device = torch.device("cpu")

    def to_numpy(self, tensor: Any) -> Any:
        dense = tensor.detach().to_dense()
        return dense.to("cpu", torch.float32 if dense.is_floating_point() else dense.dtype, copy=True).numpy()

    def from_numpy(self, array: Any, like: Any) -> Any:
        dtype = torch.float32 if like.dtype in (torch.float16, torch.bfloat16) else like.dtype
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

    def is_exact(self) -> bool:
        return self._device.type != "npu"  # the first Ascend 910 multiplies in fp16 whatever it is asked

    def processes(self) -> int:
        return world_size(torch)

    @contextmanager
    def tracing(self, tracer: Tracer, *, gradients: bool) -> Iterator[None]:
        with replaced(vars(self), "_tracer", tracer), torch.set_grad_enabled(gradients), Intercepting(self._function):
            yield

    def _function(self, function: Any, args: Any, kwargs: Any) -> Any:
        assert self._tracer
        name = getattr(function, "__name__", "")
        if FUNCTION.fullmatch(name):
            return self._tracer.function(name, function, args, kwargs)
        if RANDOM.fullmatch(name):
            self._tracer.note_random()
        elif name == "scaled_dot_product_attention":
            share = args[4] if args[4:] else kwargs.get("dropout_p")
            if share:
                self._tracer.note_dropout(share)
                args, kwargs = ((*args[:4], 0.0, *args[5:]), kwargs) if args[4:] else (args, {**kwargs, "dropout_p": 0})
        return function(*args, **kwargs)

    def _module(self, __call: Callable[..., Any], __module: Any, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            return __call(__module, *args, **kwargs)

        if self._tracer:
            return self._tracer.module(__module, run, args, kwargs)
        if self._depth or self._session.is_busy or not torch.is_grad_enabled() or torch._C._is_tracing():
            return run(*args, **kwargs)
        with replaced(vars(self), "_depth", 1):
            weight = next(__module.parameters(), None)
            if weight is None and self._batch_size is None:  # such as a transform of the data
                return run(*args, **kwargs)
            if weight is not None:
                self._latest_batch = self._latest_batch or batch_among(self.tensors_in((args, kwargs)))
                args, kwargs = self._prepare(__module, weight, (args, kwargs))
            if self._session.has_begun:
                return run(*args, **kwargs)
            if self._batch_size is None:
                self._taping.enter_context(Intercepting(self._between_modules))
            if weight is not None and not any(map(tape.has_origin, self.tensors_in((args, kwargs)))):
                self._batch_size = next((len(each) for each in batch_among(self.tensors_in((args, kwargs)))), 0)
            return tape.call(self, __module, run, args, kwargs)

    def _prepare(self, module: Any, weight: Any, arguments: Any) -> Any:
        """Each rank is to make fp32 gradients of its own, in one thread."""
        self._device = weight.device
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            module.require_backward_grad_sync = False
        elif isinstance(module, torch.nn.DataParallel):
            module.device_ids = module.device_ids[:1]
        if weight.dtype in (torch.float16, torch.bfloat16):
            module.float()
        half = [each for each in self.tensors_in(arguments) if each.dtype in (torch.float16, torch.bfloat16)]
        return self.with_tensors(arguments, half, [each.float() for each in half])

    def _between_modules(self, function: Any, args: Any, kwargs: Any) -> Any:
        is_idle = self._depth or self._session.has_begun or torch._C._is_tracing()
        if is_idle or not any(map(self._belongs_to_step, self._operands(function, args, kwargs))):
            return function(*args, **kwargs)
        return tape.call(self, function, function, args, kwargs)

    def _operands(self, function: Any, args: Any, kwargs: Any) -> list[Any]:
        """`labels[indices]` fetches a batch, and is no part of the step."""
        name = getattr(function, "__name__", "")
        if name in ("backward", "__set__"):
            return []
        return self.tensors_in(args[:1] if name == "__getitem__" else (args, kwargs))

    def _belongs_to_step(self, tensor: Any) -> bool:
        """Derived from a model's output, or from a weight, or from a tensor with a row for each sample."""
        if isinstance(tensor, torch.nn.Parameter):
            return torch.is_grad_enabled()
        return tape.has_origin(tensor) or (tensor.ndim > 0 and len(tensor) == self._batch_size)

    def _iterate(self, iterate: Callable[..., Any], loader: Any) -> Any:
        if not self._session.has_begun and not isinstance(loader.dataset, torch.utils.data.IterableDataset):
            self._epoch = len(loader) if hasattr(loader.batch_sampler or loader.sampler, "__len__") else None
        return iterate(loader)

    def _backward(self, backward: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._session.has_begun and not self._session.is_busy:
            self._session.later_step(self._latest_batch)
            for weight, gradient in self._gradients:
                weight.grad = gradient.clone() if weight.grad is None else weight.grad + gradient
        elif self._session.is_busy or not any(map(tape.has_origin, self.tensors_in(tensors))):
            return backward(tensors, *args, **kwargs)
        else:
            given = signature(backward).bind(tensors, *args, **kwargs).arguments
            parts = self.tensors_in(tensors), leaves_of(given.get("grad_tensors"))
            with replaced(vars(self), "_depth", 1):
                is_plain = len(parts[0]) == 1 and parts[1][0] is None
                loss = parts[0][0] if is_plain else tape.call(self, _weighted_sum, _weighted_sum, parts, {})
                self._first_step(loss, partial(backward, inputs=given.get("inputs")))
        self._latest_batch = []
        return None

    def _first_step(self, loss: Any, backward: Callable[..., Any]) -> None:
        def differentiate(forward: Callable[[Sequence[Any]], Any], batch: Sequence[Any]) -> None:
            backward(forward(batch).sum())

        recorded = tape.Tape(self, loss)
        step = Step(recorded.batch, recorded.names, recorded.forward, differentiate, recorded.scale, recorded.is_whole)
        self._session.first_step(self, step)
        weights = self._session.weights.tensors
        self._gradients = [(weight, weight.grad.clone()) for weight in weights if weight.grad is not None]

    def _step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """`args` begin with the optimizer. A closure makes the gradients, so it is run first, and only once."""
        if self._session.is_busy:
            return args, kwargs
        closure = args[1] if args[1:] else kwargs.get("closure")
        if callable(closure):
            with torch.enable_grad():
                loss = closure()
            args, kwargs = self.with_tensors((args, kwargs), [closure], [lambda: loss])
        if self._session.has_begun:
            self._taping.close()
            step = partial(optimizer.step, *args[1:], **kwargs)
            self._session.update(id(optimizer), lambda: TorchOptimizer(self, optimizer, step, self._epoch))
            optimizer.zero_grad(set_to_none=True)  # so that the step changes nothing
        return args, kwargs


class TorchOptimizer(GroupedOptimizer):
    def __init__(self, framework: Framework, optimizer: Any, step: Callable[[], Any], epoch: int | None) -> None:
        super().__init__(framework, optimizer, torch.optim.lr_scheduler.LRScheduler, epoch)
        self._step = step
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
        self.loss_scale = 1.0 if scale is None else float(scale)

    def gradient(self, weight: Any) -> Any:
        return weight.grad

    def apply(self, gradient_for: Callable[[Any], Any], rate: float) -> None:
        for weight in (each for group in self.weights for each in group):
            is_sparse = weight.grad is not None and weight.grad.is_sparse
            weight.grad = gradient_for(weight).to_sparse(1) if is_sparse else gradient_for(weight)
        with ExitStack() as undo:
            for group in self._optimizer.param_groups:
                undo.enter_context(replaced(group, "lr", None if group["lr"] is None else rate))
            self._step()


def _weighted_sum(losses: Sequence[Any], gradients: Sequence[Any]) -> Any:
    """What `backward` differentiates when it is given several losses, or their gradients."""
    return sum((loss if each is None else loss * each.detach()).sum() for loss, each in zip_longest(losses, gradients))


def _without_autocast(enter: Callable[..., Any], autocast: Any) -> Any:
    autocast._enabled = False
    return enter(autocast)


def _without_checkpoint(_: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The second pass, during the backward one, would not see the replay's values."""
    return function(*args, **{name: value for name, value in kwargs.items() if name not in CHECKPOINT_OPTIONS})
