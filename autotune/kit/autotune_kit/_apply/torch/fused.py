"""Plain equivalents of torch_npu's fused operators, which have no CPU kernel. The arguments are op-plugin's."""

from __future__ import annotations

from typing import Any, Callable

import torch


def plain_attention(query: Any, key: Any, value: Any, mask: Any, scale: float | None, **options: Any) -> Any:
    """The dimensions are batch, head, position and channel. `key` and `value` may have fewer heads than `query`."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, **options)


def _fusion_attention(
    query: Any,
    key: Any,
    value: Any,
    head_num: int,
    input_layout: str,
    pse: Any = None,
    padding_mask: Any = None,
    atten_mask: Any = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = 2**31,
    next_tockens: int = 2**31,
    inner_precise: int = 0,
    prefix: Any = None,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    sparse_mode: int = 0,
    *tuning: Any,
    **named_tuning: Any,
) -> Any:
    def attend(*operands: Any) -> Any:
        rows, columns = operands[0].shape[2], operands[1].shape[2]
        mask = None if atten_mask is None else ~atten_mask[..., :rows, :columns].bool()  # True means hidden there.
        if mask is not None and sparse_mode >= 2:  # These modes are causal or a band, and only need a mask to be given.
            mask, diagonal = mask.new_ones(rows, columns), 0 if sparse_mode == 2 else columns - rows
            back, ahead = (pre_tockens, next_tockens) if sparse_mode == 4 else (rows + columns, 0)
            mask = mask.tril(diagonal + ahead).triu(diagonal - back)
        if pse is not None:
            mask = pse * scale if mask is None else torch.where(mask, pse * scale, -torch.inf)
        return plain_attention(operands[0], operands[1], operands[2], mask, scale, dropout_p=1 - keep_prob)

    if sparse_mode > 4 or any(map(torch.is_tensor, (*tuning, *named_tuning.values()))):
        raise NotImplementedError("attention with a prefix, a sink or a given dropout mask has no plain equivalent")
    if input_layout == "TND":  # The sequences lie end to end, and the lengths are running totals.
        ends = (list(each)[:-1] for each in (actual_seq_qlen, actual_seq_kvlen, actual_seq_kvlen))
        parts = (x.transpose(0, 1)[None].tensor_split(each, 2) for x, each in zip((query, key, value), ends))
        output = torch.cat([attend(*each)[0].transpose(0, 1) for each in zip(*parts)])
    else:
        is_joined, axes = "H" in input_layout, input_layout.replace("H", "ND")
        shared = head_num * key.shape[2] // query.shape[2]
        heads = zip((query, key, value), (head_num, shared, shared))
        split = [x.unflatten(2, (count, -1)) if is_joined else x for x, count in heads]
        output = attend(*(x.permute([axes.index(axis) for axis in "BNSD"]) for x in split))
        output = output.permute(["BNSD".index(axis) for axis in axes]).flatten(2, 3 if is_joined else 2)
    return output, None, None, None, 0, 0, 0  # The rest serve only the fused backward pass.


def _rms_norm(x: Any, gamma: Any, epsilon: float = 1e-6) -> Any:
    inverse = (x.float().square().mean(tuple(range(-gamma.ndim, 0)), keepdim=True) + epsilon).rsqrt()
    return x * inverse * gamma, inverse


def _rotary(x: Any, r1: Any, r2: Any, rotary_mode: str = "half") -> Any:
    if rotary_mode == "half":
        first, second = x.chunk(2, -1)
        return x * r1 + torch.cat([-second, first], -1) * r2
    return x * r1 + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * r2


FUSED_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("npu_fusion_attention", "npu_fusion_attention_v3"), _fusion_attention),
    "npu_rms_norm": _rms_norm,
    "npu_add_rms_norm": lambda x1, x2, *args, **kwargs: (*_rms_norm(x1 + x2, *args, **kwargs), x1 + x2),
    "npu_rotary_mul": _rotary,
    "npu_swiglu": lambda x, dim=-1: torch.nn.functional.silu(x.chunk(2, dim)[0]) * x.chunk(2, dim)[1],
    "npu_silu": lambda x: torch.nn.functional.silu(x),
    "npu_gelu": lambda x, approximate="none": torch.nn.functional.gelu(x, approximate=approximate),
    **dict.fromkeys(("npu_fast_gelu", "fast_gelu"), lambda x: x * torch.sigmoid(1.702 * x)),
}
