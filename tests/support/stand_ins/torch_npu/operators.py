"""Fused operators, with their arguments in the real order and with the real defaults."""

import torch
from torch.nn import functional

library = torch.library.Library("npu", "FRAGMENT")


def attention(query, key, value, heads, layout, pse=None, padding=None, mask=None, scale=1.0, keep_prob=1.0):
    """The real one also returns what its backward pass needs."""
    visible = None if mask is None else ~mask
    output = functional.scaled_dot_product_attention(query, key, value, visible, 1 - keep_prob, scale=scale)
    return output, output.new_zeros(1)


library.define(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "
    "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1.) -> (Tensor, Tensor)"
)
library.impl("npu_fusion_attention", attention, "CompositeImplicitAutograd")
library.define("npu_gelu(Tensor self) -> Tensor")
library.impl("npu_gelu", lambda x: functional.gelu(x, approximate="tanh"), "CompositeImplicitAutograd")
