"""Keeps lines and functions in fp32, by running their files with the pins edited in."""

from __future__ import annotations

from functools import partial

from autotune_kit._apply.knobs import Knobs
from autotune_kit._apply.mindspore.attributes import listen_to_pins, noted_pin, on_optimizer
from autotune_kit._apply.mindspore.edit import HELPER_NAME, edit_source
from autotune_kit._apply.mindspore.fp32 import as_fp32, begin_fp32, end_fp32, in_fp32
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.rewriting import Rewriter

_USED_BY_EDITED_CODE = (as_fp32, begin_fp32, end_fp32, in_fp32, noted_pin)


def apply_source_pins(patcher: Patcher, knobs: Knobs) -> Rewriter:
    header = f"from {__name__} import {HELPER_NAME}, noted_pin"
    rewriter = Rewriter(patcher, knobs.source_pins, knobs.anchors, partial(edit_source, noting="noted_pin"), header)
    listen_to_pins(patcher)
    on_optimizer(patcher, lambda _: rewriter.check_files())
    return rewriter
