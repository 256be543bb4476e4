"""Ascend's precision options, whose interface has moved between releases."""

from __future__ import annotations

import mindspore as ms

from autotune_kit._recipe import RecipeError
from autotune_kit._settings import ascend_options


def configure_ascend(
    *, precision_mode: str | None = None, matmul_allow_hf32: bool | None = None, conv_allow_hf32: bool | None = None
) -> None:
    """Call it once, after choosing the device and before any tensor exists. On other devices it does nothing."""
    options = ascend_options(
        precision_mode=precision_mode, matmul_allow_hf32=matmul_allow_hf32, conv_allow_hf32=conv_allow_hf32
    )
    if not options or ms.get_context("device_target") != "Ascend":
        return
    setters = getattr(getattr(getattr(ms, "device_context", None), "ascend", None), "op_precision", None)
    if all(hasattr(setters, name) for name in options):
        for name, value in options.items():
            getattr(setters, name)(value)
        return
    try:
        ms.set_context(ascend_config=options)
    except (TypeError, ValueError) as error:
        raise RecipeError(f"This MindSpore cannot set {', '.join(options)}: {error}") from None
