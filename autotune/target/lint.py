"""What a valid target probably did not mean. Each would waste runs, or pass a recipe that has not recovered."""

from __future__ import annotations

import re

from autotune.core.recipe import AMP_LEVEL, LOSS_SCALE, show_value
from autotune.core.space import Choices
from autotune.core.spec import MASKS
from autotune.target.located_yaml import LocatedYaml
from autotune.target.target import Target

_WIDE_TOLERANCE = 0.25  # of the value
_AMP_LEVEL = re.compile(r"O[0-3]")


def lint(source: LocatedYaml, target: Target) -> None:
    for check in (_tolerance, _amp_levels, _loss_scales, _cards):
        check(source, target)


def _tolerance(source: LocatedYaml, target: Target) -> None:
    """An error or a loss may lie near 0, where a wide tolerance is in order."""
    reference, written = target.reference, target.file.reference.tolerance
    if reference.mode == "max" and not isinstance(written, str) and 0 < _WIDE_TOLERANCE * reference.value < written:
        source.note(
            ("reference", "tolerance"),
            f"is in the metric's units, so {reference.value - written:.4g} would pass for {reference.value:.6g}. "
            f"Did you mean {written:g}%?",
        )


def _unlisted_choices(target: Target, knob: str) -> list[object]:
    """Those that reach the trainer as written."""
    dimension, binding = target.space.get(knob), target.wiring.bindings.get(knob)
    listed = {show_value(choice) for choice in binding.values} if binding else set()
    choices = dimension.choices if isinstance(dimension, Choices) else ()
    return [choice for choice in choices if show_value(choice) not in listed and choice != target.start.get(knob)]


def _amp_levels(source: LocatedYaml, target: Target) -> None:
    if not _AMP_LEVEL.fullmatch(str(target.start.get(AMP_LEVEL))):
        return
    for choice in _unlisted_choices(target, AMP_LEVEL):
        if re.fullmatch(r"[o0]?[0-3]", str(choice)):
            source.note(("search", AMP_LEVEL), f"has {choice}. Did you mean O{str(choice)[-1]}, with a capital O?")


def _loss_scales(source: LocatedYaml, target: Target) -> None:
    for choice in _unlisted_choices(target, LOSS_SCALE):
        if power := re.fullmatch(r"2 ?(?:\*\*|\^) ?(\d{1,2})", str(choice)):
            source.note(("search", LOSS_SCALE), f"{choice} is text, not a number. Did you mean {2 ** int(power[1])}?")


def _cards(source: LocatedYaml, target: Target) -> None:
    mask = MASKS.get(target.request.device, "")
    if target.job.env.get(mask) not in (None, "", "-1"):
        fix = f"each trial is given its own cards. To keep the study to some, set {mask} for autotune itself."
        source.note(("trial",), f"{mask} is ignored: {fix}")
