"""Fused operators, with op-plugin's schemas. They have no CPU kernel, and each backward pass is an operator too.

They are written from the formulas in Huawei's manual, and share nothing with the product's plain equivalents.
"""

from functools import partial

import torch

from torch_npu.device import launch, libraries

library = torch.library.Library("npu", "DEF")
NAMES = []
AUTOGRAD, ENGINE = torch._C.DispatchKey.AutogradFunctionality, torch.autograd.Variable._execution_engine


def _wide(x):
    return x.float() if torch.is_tensor(x) and x.is_floating_point() else x


def fused(schema, has_derivative=True):
    """Declares the operator, which computes in fp32 and rounds once."""
    name = schema.partition("(")[0]

    def declare(formula):
        def forward(*args, **kwargs):
            result = formula(*map(_wide, args), **kwargs)
            return (result[0].to(args[0].dtype), *result[1:]) if isinstance(result, tuple) else result.to(args[0].dtype)

        def backward(gradient, operands, key):
            args, kwargs = calls[key]
            with torch.enable_grad(), torch._C._SetExcludeDispatchKeyGuard(AUTOGRAD, False):
                leaves = [_wide(x).detach().requires_grad_(x.is_floating_point()) for x in operands]
                given = iter(leaves)
                result = formula(*(next(given) if torch.is_tensor(x) else x for x in args), **kwargs)
                floats = [x for x in leaves if x.requires_grad]
                with torch.autograd.set_multithreading_enabled(False):
                    output = result[0] if isinstance(result, tuple) else result
                    found = ENGINE.run_backward(
                        (output,), (gradient.float(),), False, False, tuple(floats), True, False
                    )
            return [x.detach().to(gradient.dtype) for x in found]

        def keep(ctx, inputs, output, keyword_only_inputs=None):
            ctx.save_for_backward(*filter(torch.is_tensor, inputs))
            ctx.call = [torch.empty(0) if torch.is_tensor(x) else x for x in inputs], keyword_only_inputs or {}

        def differentiate(ctx, gradient, *_):
            operands = ctx.saved_tensors
            calls[id(ctx)] = ctx.call
            found = iter(getattr(torch.ops.npu, f"{name}_backward")(gradient, operands, id(ctx)))
            floats = iter([next(found) if x.is_floating_point() else None for x in operands])
            return tuple(next(floats) if torch.is_tensor(x) else None for x in ctx.call[0])

        calls = {}
        NAMES.append(name)
        library.define(schema)
        library.impl(name, partial(launch, name, forward), "PrivateUse1")
        if has_derivative:
            library.define(f"{name}_backward(Tensor grad, Tensor[] operands, int call) -> Tensor[]")
            library.impl(f"{name}_backward", partial(launch, f"{name}_backward", backward), "PrivateUse1")
            torch.library.register_autograd(f"npu::{name}", differentiate, setup_context=keep, lib=library)

    return declare


@fused(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "
    "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
    "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0) "
    "-> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
)
def attention(query, key, value, heads, layout, *optional):
    defaults = (None, None, None, 1.0, 1.0, 2**31, 2**31, 0, None, None, None, 0)
    pse, _, hidden, scale, kept, back, ahead, _, _, ends, _, mode = (*optional, *defaults[len(optional) :])
    axes = {"BSH": "bsnd", "SBH": "sbnd", "TND": "bsnd"}.get(layout, layout.lower())
    width = query.shape[-1] // heads if "H" in layout else query.shape[-1]
    q, k, v = (x[None] if layout == "TND" else x for x in (query, key, value))
    q, k, v = (torch.einsum(f"{axes}->bnsd", x.unflatten(2, (-1, width)) if "H" in layout else x) for x in (q, k, v))
    k, v = (x[:, torch.arange(heads) * x.shape[1] // heads] for x in (k, v))
    scores = scale * (q @ k.mT + (0 if pse is None else pse))
    rows, columns = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    if hidden is not None and mode >= 2:
        distance = columns - rows - (0 if mode == 2 else len(columns) - len(rows))
        hidden = (distance > ahead) | (distance < -back) if mode == 4 else distance > 0
    if ends:
        apart = torch.bucketize(rows, torch.tensor(ends), right=True) != torch.bucketize(
            columns, torch.tensor(ends), right=True
        )
        hidden = apart if hidden is None else apart | hidden
    weights = (scores if hidden is None else scores.masked_fill(hidden, -1e4)).softmax(-1)
    if kept < 1:  # Both passes must drop the same weights.
        weights = weights * (torch.rand(weights.shape, generator=torch.Generator().manual_seed(1)) < kept) / kept
    output = torch.einsum(f"bnsd->{axes}", weights @ v).reshape(query.shape)
    return output, scores.detach().amax(-1), torch.empty(8), torch.empty(0), 0, 0, 0


def _rms_norm(x, gamma, epsilon=1e-6):
    inverse = 1 / ((x * x).sum(-1, True) / x.shape[-1] + epsilon).sqrt()
    return gamma * inverse * x, inverse


fused("npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")(_rms_norm)


@fused("npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)", False)
def add_rms_norm(first, second, *args):
    """The real one has no derivative either."""
    return *_rms_norm(first + second, *args), first + second


@fused("npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') -> Tensor")
def rotary(x, cos, sin, mode="half"):
    places, half = torch.arange(x.shape[-1]), x.shape[-1] // 2
    partners, is_first = (
        ((places + half) % (2 * half), places < half) if mode == "half" else (places ^ 1, places % 2 == 0)
    )
    return x * cos + x[..., partners] * (1 - 2 * is_first.int()) * sin


@fused("npu_swiglu(Tensor self, int dim=-1) -> Tensor")
def swiglu(x, dim=-1):
    gate, value = x.split(x.shape[dim] // 2, dim)
    return gate * gate.sigmoid() * value


@fused("npu_gelu(Tensor self, *, str approximate='none') -> Tensor")
def gelu(x, approximate="none"):
    inner = (0.7978845608 * (x + 0.044715 * x**3)).tanh() if approximate == "tanh" else (x / 2**0.5).erf()
    return x * (1 + inner) / 2


def _flash(query, key, value, dropout=0.0, is_causal=False):
    """Stands for a GPU's fused attention, which gives garbage in fp32 and raises nothing. It drops nothing."""
    output, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal)
    return output * (9 if query.dtype == torch.float32 else 1), sums, None, None, 0, 0, *torch.empty(3, 0)


def _flash_backward(*args):
    found = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*args[:6], 0.0, args[11])
    return tuple(x * (9 if x.dtype == torch.float32 else 1) for x in found)


for suffix, kernel in (("", _flash), ("_backward", _flash_backward)):
    libraries[0].impl(f"_scaled_dot_product_flash_attention{suffix}", partial(launch, "flash", kernel), "PrivateUse1")


@fused("npu_mish(Tensor self) -> Tensor")
def mish(x):
    """The product has no plain equivalent of this one."""
    return x * x.exp().log1p().tanh()
