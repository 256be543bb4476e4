"""Pins of lines and functions. The file is compiled with the same edit that `autotune export --apply` writes."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any, Callable

from autotune_kit._apply.knobs import Knobs
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.rewriting import Rewriter
from autotune_kit._apply.source import Site
from autotune_kit._apply.torch.edit import edit_source
from autotune_kit._apply.torch.fp32 import keep_fp32, note_pin, run_on_cpu
from autotune_kit._apply.torch.mixing import allow_mixed_dtypes
from autotune_kit._apply.torch.optimizers import on_optimizer


def apply_source_pins(patcher: Patcher, knobs: Knobs) -> None:
    def call(site: Site) -> str:
        kind = run_on_cpu if site.pin in knobs.cpu_ops else keep_fp32
        return f"{'pinned_function' if site.is_function else 'pinned_line'}({site.pin!r}, {kind.__name__})"

    allow_mixed_dtypes(patcher)
    header = f"from {__name__} import keep_fp32, run_on_cpu, pinned_function, pinned_line"
    rewriter = Rewriter(patcher, knobs.source_pins, knobs.anchors, partial(edit_source, call=call), header)
    on_optimizer(patcher, lambda _: rewriter.check_files())


def pinned_line(pin: str, kind: type[keep_fp32]) -> keep_fp32:
    note_pin(pin)
    return kind()


def pinned_function(pin: str, kind: type[keep_fp32]) -> Callable[..., Any]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def pinned(*args: Any, **kwargs: Any) -> Any:
            with pinned_line(pin, kind):
                return function(*args, **kwargs)

        return pinned

    return decorate
