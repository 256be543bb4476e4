"""Importing this makes the CPU multiply half matrices as a card does: in fp32, and then rounded.

Without bf16 instructions PyTorch's own kernels take about 30 times as long, which would hide any tool's cost.
"""

import warnings

import torch


def through_fp32(operator):
    def kernel(*matrices, **factors):
        if matrices[0].dtype not in (torch.float16, torch.bfloat16):
            return operator.out(*matrices, **factors, out=matrices[0].new_empty(0))
        return operator.out(*(x.float() for x in matrices), **factors, out=torch.empty(0)).to(matrices[0].dtype)

    return kernel


library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    for name in ("mm", "addmm", "bmm"):
        library.impl(name, through_fp32(getattr(torch.ops.aten, name)), "CPU")
