"""What a valid target probably did not mean. Each would waste runs, or pass a recipe that has not recovered."""

from __future__ import annotations

import re

from autotune.core.recipe import AMP_LEVEL, LOSS_SCALE
from autotune.core.space import Choices
from autotune.core.spec import MASKS
from autotune.stacks.knobs import O_LEVELS
from autotune.target.located_yaml import LocatedYaml
from autotune.target.target import Target

_WIDE_TOLERANCE = 0.25  # of the value


def lint(source: LocatedYaml, target: Target) -> None:
    reference, written = target.reference, target.file.reference.tolerance
    # An error or a loss may lie near 0, where a wide tolerance is in order.
    if reference.mode == "max" and not isinstance(written, str) and 0 < _WIDE_TOLERANCE * reference.value < written:
        effect = f"so {reference.value - written:.4g} would pass for {reference.value:.6g}"
        source.note(("reference", "tolerance"), f"is in the metric's units, {effect}. Did you mean {written:g}%?")
    for choice in _as_written(target, AMP_LEVEL) if target.start.get(AMP_LEVEL) in O_LEVELS else ():
        if re.fullmatch(r"[o0]?[0-3]", choice):
            source.note(("search", AMP_LEVEL), f"has {choice}. Did you mean O{choice[-1]}, with a capital O?")
    for choice in _as_written(target, LOSS_SCALE):
        if power := re.fullmatch(r"2 ?(?:\*\*|\^) ?(\d{1,2})", choice):
            source.note(("search", LOSS_SCALE), f"{choice} is text, not a number. Did you mean {2 ** int(power[1])}?")
    if target.job.env.get(mask := MASKS.get(target.request.device, "")) not in (None, "", "-1"):
        fix = f"each trial is given its own cards. To keep the study to some, set {mask} for autotune itself."
        source.note(("trial",), f"{mask} is ignored: {fix}")


def _as_written(target: Target, knob: str) -> list[str]:
    """The searched choices that no `values` entry translates, so that the trainer gets them as they are."""
    dimension, binding = target.space.get(knob), target.wiring.bindings.get(knob)
    choices = dimension.choices if isinstance(dimension, Choices) else ()
    return [str(choice) for choice in choices if not (binding and binding.choice_for(choice))]
