"""The fused kernels, overlaps and variables that Huawei's guides turn off by hand, as the entries of one list knob."""

import re
from collections.abc import Mapping

from autotune.core.problem import Diagnostic
from autotune.stacks.job import Job, ResolvedArgs
from autotune.stacks.stack import Stack

# Each entry has settings, known by the last part of their names, and the value that turns each of them off.
SETTINGS: Mapping[str, Mapping[str, object]] = {
    "no-flash-attention": {"use_flash_attn": False, "use_flash_attention": False, "attn_implementation": "eager"},
    "no-fused-rmsnorm": {"use_fused_rmsnorm": False},
    "no-fused-swiglu": {"use_fused_swiglu": False},
    "no-fused-rotary": {"use_fused_rotary_pos_emb": False},
    "no-fused-optimizer": {"optim": "adamw_torch"},
    "no-overlap-param-gather": {"overlap_param_gather": False},
    # Megatron refuses to overlap the gather unless the reduction overlaps too.
    "no-overlap-grad-reduce": {"overlap_grad_reduce": False, "overlap_param_gather": False, "overlap_comm": False},
    "no-graph-kernel": {"enable_graph_kernel": False},
}
IN_PROCESS = ("no-hf32", "no-private-formats")  # Attach applies these.
_VARIABLES = {
    "no-matmul-k-shift": "CLOSE_MATMUL_K_SHIFT",
    "compatible-kernels": "TORCH_NPU_USE_COMPATIBLE_IMPL",
    "launch-blocking": "ASCEND_LAUNCH_BLOCKING",
}
_LAUNCH_BLOCKING = Diagnostic("launch-blocking", "ASCEND_LAUNCH_BLOCKING=1", "the NPU's streams race on memory")


def _still_on(args: ResolvedArgs, entry: str) -> dict[str, object]:
    table = SETTINGS.get(entry, {})
    offs = {name: table[last] for name in args.names() if (last := name.rpartition(".")[2]) in table}
    if entry == "no-fused-optimizer":  # Any other optimizer is the user's choice of method, and not of kernel.
        return {name: off for name, off in offs.items() if re.fullmatch(r"adamw_\w*fused", args.text(name))}
    return {name: off for name, off in offs.items() if args.is_on(name) and args.text(name) != off}


def _uses_torch_npu(job: Job, stack: Stack | None) -> bool:
    """A repo's framework is known. Any other script may use torch_npu unless its nodes were seen to lack it."""
    if stack and not stack.is_kit:
        return stack.framework == "torch"
    return "torch_npu" in job.versions or not job.versions


def _acts_on_npu(job: Job, entry: str) -> bool:
    return job.device == "NPU" and _VARIABLES.get(entry) not in job.training.variables


def available(args: ResolvedArgs, stack: Stack | None, *, attach: bool) -> tuple[str, ...]:
    """The entries that would change this job. Until its nodes are known, an NPU may be any chip."""
    job, is_repo = args.job, stack is not None and not stack.is_kit
    needed = {"no-flash-attention"} if args.count("context_parallel_size") > 1 else set()
    entries = [entry for entry in SETTINGS if is_repo and entry not in needed and _still_on(args, entry)]
    is_later, has_torch_npu = not job.on_first_generation, _uses_torch_npu(job, stack)
    of_npu = {
        "no-matmul-k-shift": is_later,
        "compatible-kernels": is_later and has_torch_npu,
        "no-hf32": is_later and has_torch_npu and attach,
        "no-private-formats": (job.on_first_generation or "chip" not in job.versions) and has_torch_npu and attach,
    }
    return (*entries, *(entry for entry, applies in of_npu.items() if applies and _acts_on_npu(job, entry)))


def diagnostics(job: Job, stack: Stack | None) -> tuple[Diagnostic, ...]:
    """The entries that are too slow to keep, and only point at a cause."""
    return (_LAUNCH_BLOCKING,) if _uses_torch_npu(job, stack) and _acts_on_npu(job, "launch-blocking") else ()


def apply(args: ResolvedArgs, entry: str) -> None:
    args.update(_still_on(args, entry))
    if entry in _VARIABLES:
        args.env[_VARIABLES[entry]] = "1"
