"""Extra passes through a model that leave no mark on its training, and that draw alike in either precision."""

from __future__ import annotations

import copy
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import torch
import torch.distributed as distributed
from torch import nn
from torch.nn import functional
from torch.utils import checkpoint

from autotune_kit._nested import map_leaves
from autotune_kit._probe import host_random_state_kept
from autotune_kit.torch._ascend import chip_flag_kept
from autotune_kit.torch._precision import HALF_DTYPES, autocast_dtype

COLLECTIVES = ("all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all", "all_to_all_single", "broadcast")
IMMUTABLE = (torch.Tensor, nn.Module, bool, int, float, str, type(None))  # as far as a module's call goes


@contextmanager
def isolated(models: Sequence[Any], device: torch.device) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(host_random_state_kept())
        undo.callback(_random_state(device))
        undo.enter_context(chip_flag_kept(device))
        undo.callback(torch.clear_autocast_cache)
        for module in {inner: None for model in models for inner in model.modules()}:
            _keep_state(module, undo)
        for owner, name, stand_in in _stand_ins():
            if hasattr(owner, name):
                undo.enter_context(_attribute(owner, name, stand_in(getattr(owner, name))))
        undo.enter_context(torch.enable_grad())
        if autocast_dtype(device):  # a script may go backward inside its region, which would narrow our passes too
            undo.enter_context(torch.autocast(device.type, enabled=False))
        yield


def rewind_point(args: Any, kwargs: Any) -> Callable[[], tuple[Any, Any]]:
    """A repeated call draws the same random numbers, and finds a cache among its arguments as the first call did."""
    arguments = snapshot((args, kwargs))
    devices = (leaf.device for leaf in (*args, *kwargs.values()) if torch.is_tensor(leaf))
    restore = _random_state(next(devices, torch.device("cpu")))

    def rewind() -> tuple[Any, Any]:
        restore()
        return arguments  # type: ignore[no-any-return]

    return rewind


def snapshot(value: Any) -> Any:
    """Copies the containers and objects in it that a call could change, and shares their tensors and modules."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, IMMUTABLE) or callable(leaf) or not hasattr(leaf, "__dict__"):
            return leaf
        with _attribute(torch.Tensor, "__deepcopy__", _itself), _attribute(nn.Parameter, "__deepcopy__", _itself):
            try:
                return copy.deepcopy(leaf)
            except (TypeError, copy.Error):  # it holds a lock, a file or the like
                return leaf

    return map_leaves(copied, value, copies=True)


def outside_checkpoint() -> Any:
    """Activation checkpointing counts the tensors that a pass saves, and must not count those of a repeated call."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, _itself)


def _itself(value: Any, *_: Any, **__: Any) -> Any:
    return value


@contextmanager
def _attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if own is None else setattr(owner, name, own)


def _random_state(device: torch.device) -> Callable[[], None]:
    """Returns what restores it."""
    backend = None if device.type == "cpu" else getattr(torch, device.type)
    on_host, on_device = torch.get_rng_state(), backend and backend.get_rng_state(device)

    def restore() -> None:
        torch.set_rng_state(on_host)
        if backend:
            backend.set_rng_state(on_device, device)

    return restore


def _keep_state(module: Any, undo: ExitStack) -> None:
    attributes = vars(module)
    undo.callback(attributes.update, dict(attributes))
    undo.callback(attributes.clear)
    for name, value in attributes.items():
        if isinstance(value, torch.Generator):
            undo.callback(value.set_state, value.get_state())
        elif type(value) in (list, dict) and name not in ("_parameters", "_modules"):
            attributes[name] = copy.copy(value)
        else:
            attributes[name] = _cloned(value)
    for name, buffer in list(module._buffers.items()):  # one by one, since a scripted module keeps them elsewhere
        undo.callback(module._buffers.__setitem__, name, buffer)
        module._buffers[name] = _cloned(buffer)
    attributes["_forward_hooks"] = {}  # they mostly collect activations for the script
    if isinstance(module, nn.modules.dropout._DropoutNd):
        attributes["training"] = False


def _cloned(value: Any) -> Any:
    return value.clone() if torch.is_tensor(value) and not value.requires_grad else value


def _stand_ins() -> Iterator[tuple[Any, str, Callable[[Any], Any]]]:
    """Each with what makes it from the original."""
    # Dropout's masks and other noise differ between the dtypes' kernels.
    yield functional, "dropout", lambda _: lambda input, *args, **kwargs: input
    yield functional, "scaled_dot_product_attention", lambda attend: partial(without_dropout, attend)
    for name in ("rand_like", "randn_like", "rand", "randn"):
        yield torch, name, lambda draw: partial(_drawn_in_fp32, draw)
    # The reentrant kind works only under `backward`.
    yield checkpoint.CheckpointFunction, "apply", lambda _: _checkpoint_without_reentry
    # Each rank repeats other calls, so a collective would hang. SyncBatchNorm asks first, and then works alone.
    yield distributed, "is_initialized", lambda _: lambda: False
    for name in COLLECTIVES:
        yield distributed, name, lambda _: _refuse_collective


def without_dropout(attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`attend` is `scaled_dot_product_attention`."""
    if len(args) > 4:
        return attend(*args[:4], 0.0, *args[5:], **kwargs)
    return attend(*args, **{**kwargs, "dropout_p": 0.0})


def _drawn_in_fp32(draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    dtype = kwargs.get("dtype") or getattr(next(iter(args), None), "dtype", None)
    if dtype not in HALF_DTYPES:
        return draw(*args, **kwargs)
    return draw(*args, **{**kwargs, "dtype": torch.float32}).to(dtype)


def _checkpoint_without_reentry(function: Callable[..., Any], keeps_random_state: bool, *args: Any) -> Any:
    return checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=keeps_random_state)


def _refuse_collective(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("the model's forward pass talks to other ranks; probe it on one")
