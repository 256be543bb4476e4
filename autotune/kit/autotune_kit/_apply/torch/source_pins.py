"""Pins of lines and functions. The file is compiled with the same edit that `autotune export --apply` writes."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any, Callable

from autotune_kit._apply.knobs import Knobs
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.rewriting import Rewriter
from autotune_kit._apply.source import Site
from autotune_kit._apply.torch.edit import edit_source
from autotune_kit._apply.torch.fp32 import keep_fp32, note_pin, pin_classes
from autotune_kit._apply.torch.mixing import allow_mixed_dtypes
from autotune_kit._apply.torch.optimizers import on_optimizer


def apply_source_pins(patcher: Patcher, knobs: Knobs) -> None:
    def call(site: Site) -> str:
        return f"{'pinned_function' if site.is_function else 'pinned_line'}({site.pin!r})"

    allow_mixed_dtypes(patcher)
    header = f"from {__name__} import pinned_function, pinned_line"
    rewriter = Rewriter(patcher, knobs.source_pins, knobs.anchors, partial(edit_source, call=call), header)
    on_optimizer(patcher, lambda _: rewriter.check_files())


def pinned_line(pin: str) -> keep_fp32:
    note_pin(pin)
    return pin_classes.get(pin, keep_fp32)()


def pinned_function(pin: str) -> Callable[..., Any]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def pinned(*args: Any, **kwargs: Any) -> Any:
            with pinned_line(pin):
                return function(*args, **kwargs)

        return pinned

    return decorate
