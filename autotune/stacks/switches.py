"""The fused kernels, overlaps and variables that Huawei's guides turn off by hand, as the entries of one list knob."""

from __future__ import annotations

from collections.abc import Mapping

from autotune.stacks.resolved_args import ResolvedArgs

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
_VARIABLES = {"no-matmul-k-shift": "CLOSE_MATMUL_K_SHIFT", "compatible-kernels": "TORCH_NPU_USE_COMPATIBLE_IMPL"}


def _still_on(args: ResolvedArgs, entry: str) -> dict[str, object]:
    table = SETTINGS.get(entry, {})
    offs = {name: table[last] for name in args.names() if (last := name.rpartition(".")[2]) in table}
    return {name: off for name, off in offs.items() if args.is_on(name) and args.text(name) != off}


def available(args: ResolvedArgs, *, has_stack: bool, may_be_torch: bool) -> tuple[str, ...]:
    """The entries that would change this job. Until its nodes are known, any NPU is taken for a 910B."""
    job = args.job
    needed = {"no-flash-attention"} if args.count("context_parallel_size") > 1 else set()
    entries = [entry for entry in SETTINGS if has_stack and entry not in needed and _still_on(args, entry)]
    if job.device == "NPU" and not job.on_first_generation:
        has_torch_npu = may_be_torch and ("torch_npu" in job.versions or not job.versions)
        unset = (entry for entry, name in _VARIABLES.items() if job.training.variables.get(name) is None)
        entries += [entry for entry in unset if has_torch_npu or not _VARIABLES[entry].startswith("TORCH")]
    return tuple(entries)


def apply(args: ResolvedArgs, entry: str) -> None:
    for name, off in _still_on(args, entry).items():
        args.set(name, off)
    if entry in _VARIABLES:
        args.env[_VARIABLES[entry]] = "1"
