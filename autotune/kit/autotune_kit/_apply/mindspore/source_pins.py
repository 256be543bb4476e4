"""Keeps lines and functions in fp32 or on the CPU, by running their files with the pins edited in."""

from __future__ import annotations

from functools import partial

from autotune_kit._apply.knobs import Knobs
from autotune_kit._apply.mindspore.cpu import begin_on_cpu, end_on_cpu
from autotune_kit._apply.mindspore.edit import edit_source
from autotune_kit._apply.mindspore.fp32 import as_fp32, begin_fp32, end_fp32, in_fp32
from autotune_kit._apply.mindspore.hooks import on_optimizer
from autotune_kit._apply.mindspore.pins import listen_to_pins, noted_pin
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.rewriting import Rewriter


def apply_source_pins(patcher: Patcher, knobs: Knobs) -> Rewriter:
    used = (as_fp32, begin_fp32, end_fp32, in_fp32, begin_on_cpu, end_on_cpu, noted_pin)
    header = f"from {__name__} import {', '.join(function.__name__ for function in used)}"
    edit = partial(edit_source, noting="noted_pin", moved=knobs.cpu_ops)
    rewriter = Rewriter(patcher, knobs.source_pins, knobs.anchors, edit, header)
    listen_to_pins(patcher)
    on_optimizer(patcher, lambda _: rewriter.check_files())
    return rewriter
