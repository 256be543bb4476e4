"""Pins of lines and functions. The file is compiled with the same edit that `autotune export --apply` writes."""

from __future__ import annotations

from functools import partial

from autotune_kit._apply.knobs import Knobs
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.rewriting import Rewriter
from autotune_kit._apply.source import Site
from autotune_kit._apply.torch.edit import edit_source
from autotune_kit._apply.torch.fp32 import keep_fp32, run_on_cpu, tell_listeners
from autotune_kit._apply.torch.mixing import allow_mixed_dtypes
from autotune_kit._apply.torch.optimizers import at_second_update


def apply_source_pins(patcher: Patcher, knobs: Knobs) -> None:
    def call(site: Site) -> str:
        kind = run_on_cpu if site.pin in knobs.cpu_ops else keep_fp32
        names = repr(site.pin) if site.is_function else f"*{tell_listeners.__name__}(({site.pin!r},))"
        return f"{kind.__name__}({names})"

    allow_mixed_dtypes(patcher)
    header = f"from {__name__} import keep_fp32, run_on_cpu, tell_listeners"
    rewriter = Rewriter(patcher, knobs.source_pins, knobs.anchors, partial(edit_source, call=call), header)
    at_second_update(patcher, rewriter.check_files)
