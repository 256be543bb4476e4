"""The fused kernels, overlaps and variables that Huawei's guides turn off by hand, as the entries of one list knob."""

from __future__ import annotations

from collections.abc import Mapping

from autotune.stacks.resolved_args import ResolvedArgs
from autotune.stacks.stack import Stack

# Each entry's settings, by the last part of their names, with the value that turns each off.
SETTINGS: Mapping[str, Mapping[str, object]] = {
    "no-flash-attention": {"use_flash_attn": False, "use_flash_attention": False, "attn_implementation": "eager"},
    "no-fused-rmsnorm": {"use_fused_rmsnorm": False},
    "no-fused-swiglu": {"use_fused_swiglu": False},
    "no-fused-rotary": {"use_fused_rotary_pos_emb": False},
    "no-overlap-param-gather": {"overlap_param_gather": False},
    # Megatron refuses to overlap the gather unless the reduction overlaps too.
    "no-overlap-grad-reduce": {"overlap_grad_reduce": False, "overlap_param_gather": False, "overlap_comm": False},
    "no-graph-kernel": {"enable_graph_kernel": False},
}
IN_PROCESS = ("no-hf32", "no-private-formats")  # Attach applies these.
_VARIABLES = {"no-matmul-k-shift": "CLOSE_MATMUL_K_SHIFT", "compatible-kernels": "TORCH_NPU_USE_COMPATIBLE_IMPL"}


def _still_on(args: ResolvedArgs, entry: str) -> dict[str, object]:
    table = SETTINGS.get(entry, {})
    offs = {name: table[last] for name in args.names() if (last := name.rpartition(".")[2]) in table}
    return {name: off for name, off in offs.items() if args.is_on(name) and args.text(name) != off}


def available(args: ResolvedArgs, stack: Stack | None, *, attach: bool) -> tuple[str, ...]:
    """The entries that would change this job. Until its nodes are known, an NPU may be any chip."""
    job, is_repo = args.job, stack is not None and not stack.in_trainer
    needed = {"no-flash-attention"} if args.count("context_parallel_size") > 1 else set()
    entries = [entry for entry in SETTINGS if is_repo and entry not in needed and _still_on(args, entry)]
    may_be_torch = stack is None or stack.in_trainer or stack.launcher == "torchrun"
    has_torch_npu = may_be_torch and ("torch_npu" in job.versions or not job.versions)
    is_later = not job.on_first_generation
    of_npu = {
        "no-matmul-k-shift": is_later,
        "compatible-kernels": is_later and has_torch_npu,
        "no-hf32": is_later and has_torch_npu and attach,
        "no-private-formats": (job.on_first_generation or "chip" not in job.versions) and has_torch_npu and attach,
    }
    unset = (entry for entry in of_npu if _VARIABLES.get(entry) not in job.training.variables)
    return (*entries, *(entry for entry in unset if job.device == "NPU" and of_npu[entry]))


def apply(args: ResolvedArgs, entry: str) -> None:
    for name, off in _still_on(args, entry).items():
        args.set(name, off)
    if entry in _VARIABLES:
        args.env[_VARIABLES[entry]] = "1"
