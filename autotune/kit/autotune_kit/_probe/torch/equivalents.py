"""What stands in for a kernel that the CPU lacks, and autograd from within a dispatch mode."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from itertools import cycle
from types import SimpleNamespace
from typing import Any, Callable, Iterator

import torch
from torch.nn import functional

from autotune_kit._apply.torch.fused import plain_attention

CARD_ATTENTION = r"_scaled_dot_product_\w+_attention(_overrideable)?(_backward)?"


@contextmanager
def own_autograd() -> Iterator[None]:
    """A mode runs below autograd. The job's checkpoints must not see this graph, nor its device thread wait for it."""
    internals: Any = torch._C
    with ExitStack() as stack:
        for key in (internals.DispatchKey.AutogradFunctionality, internals.DispatchKey.ADInplaceOrView):
            stack.enter_context(internals._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x))
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            yield


def gradients(output: Any, leaves: list[Any], cotangent: Any) -> list[Any]:
    """Goes straight to the engine, since attach counts and scales the calls of `torch.autograd.grad`."""
    engine: Any = torch.autograd.Variable._execution_engine
    found = engine.run_backward((output,), (cotangent,), False, False, tuple(leaves), True, False)
    return [torch.zeros_like(leaf) if gradient is None else gradient for leaf, gradient in zip(leaves, found)]


def attention(given: dict[str, Any]) -> Any:
    """Either pass of PyTorch's fused attentions, without dropout. In fp32 some return garbage, and raise nothing."""
    operands = [given.get(name) for name in ("query", "key", "value", "attn_bias")]
    options = {"scale": given.get("scale"), "is_causal": given.get("is_causal", False)}
    cotangent = given.get("grad_out", given.get("grad_out_"))
    if cotangent is None:
        return (plain_attention(*operands, **options),)
    with own_autograd():
        count = 3 + given.get("grad_input_mask", [False])[-1]
        leaves = [x.detach().requires_grad_() for x in operands[:count] if x is not None]
        rest = [x if x is None else x.detach() for x in operands[count:]]
        return gradients(plain_attention(*leaves, *rest, **options), leaves, cotangent)


def _recurrent(a: Any) -> Any:
    layer = getattr(torch, ("rnn_relu", "rnn_tanh", "lstm", "gru")[a.mode])
    state = a.hx if a.cx is None else (a.hx, a.cx)
    # Under autocast each weight arrives as one column. A layer has two matrices, two biases or none, and a projection.
    rows = [a.hidden_size * (1, 1, 4, 3)[a.mode]] * 2 + [0, 0] * (a.weight_stride0 >= 4) + [a.proj_size]
    weights = [x.view(n, -1) if n else x.view(-1) for x, n in zip(a.weight, cycle(rows[: a.weight_stride0]))]
    settings = (weights, a.weight_stride0 >= 4, a.num_layers, 0.0, a.train, a.bidirectional)
    if a.batch_sizes:
        return layer(a.input, torch.tensor(a.batch_sizes), state, *settings)
    return layer(a.input, state, *settings, a.batch_first)


def _cell(cell: Any, a: Any, state: Any, hidden: Any) -> Any:
    """The fused cells are given their gates. Here an identity passes the input's on, and the bias the hidden ones."""
    first, second = (vars(a).get(name, hidden.new_zeros(())) for name in ("input_bias", "hidden_bias"))
    identity = torch.eye(a.input_gates.shape[1], dtype=hidden.dtype)
    nothing = hidden.new_zeros(len(identity), hidden.shape[1])
    return cell(a.input_gates + first, state, identity, nothing, None, a.hidden_gates + second)


_CUDA_EQUIVALENTS: dict[str, Callable[[Any], Any]] = {
    "_cudnn_rnn": _recurrent,
    "_thnn_fused_lstm_cell": lambda a: _cell(torch.lstm_cell, a, (a.cx.detach(), a.cx), a.cx),
    "_thnn_fused_gru_cell": lambda a: _cell(torch.gru_cell, a, a.hx, a.hx),
    "cudnn_batch_norm": lambda a: torch.native_batch_norm(*vars(a).values()),
    "histc": lambda a: torch.histc(a.self.double(), *list(vars(a).values())[1:]),  # The CPU's takes no integers.
    "cudnn_grid_sampler": lambda a: functional.grid_sample(a.self, a.grid, align_corners=True),
}


def cuda_equivalent(name: str) -> Callable[[dict[str, Any]], Any] | None:
    return (lambda given: _CUDA_EQUIVALENTS[name](SimpleNamespace(**given))) if name in _CUDA_EQUIVALENTS else None
