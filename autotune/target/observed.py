"""A target, completed by what attach saw in its first run. The trials hold that, so a resume sees the same."""

from __future__ import annotations

import os
from dataclasses import replace

from autotune.core.attach import AttachReport
from autotune.core.recipe import AMP_LEVEL
from autotune.core.space import Choices, Dimension, Subset
from autotune.core.trial import TRAINED, Ending, History
from autotune.target.target import Target


def with_observed(target: Target, trials: History) -> Target:
    """With the script's own starting values, and without the knobs that cannot be applied to it."""
    outcomes = [t.outcome for t in trials if t.outcome and t.outcome.ending in (*TRAINED, Ending.INVALID)]
    report = next((outcome.attach for outcome in outcomes if outcome.attach and outcome.attach.saw_training), None)
    if report is None:  # if the user's own recipe fails before its first update, another may get further
        return replace(target, awaits_start=False) if outcomes and target.awaits_start else target
    seen = report.observed.start if report.observed else {}
    own = {knob: seen[knob] for knob in target.wiring.attached if knob in seen}
    unknown = {knob: value for knob, value in own.items() if target.start.get(knob, value) is None}
    unsupported = {knob: why for knob, why in report.unsupported.items() if knob in target.wiring.in_process}
    space = {knob: _narrowed(target, knob, kind, report, unsupported) for knob, kind in target.space.items()}
    found = {pin: site for each in outcomes if each.attach for pin, site in each.attach.sites.items()}
    sites = {
        pin: replace(site, path=os.path.relpath(site.path, target.workdir.resolve())) for pin, site in found.items()
    }
    return replace(
        target,
        own={**target.own, **own},
        start=target.start | unknown,
        space={knob: dimension for knob, dimension in space.items() if dimension},
        observed=report.observed and replace(report.observed, sites=sites),
        wiring=replace(target.wiring, half_weights=bool(report.observed and report.observed.half_weights)),
        unsupported=unsupported,
        awaits_start=False,
    )


def _narrowed(
    target: Target, knob: str, dimension: Dimension, report: AttachReport, unsupported: dict[str, str]
) -> Dimension | None:
    if knob not in target.wiring.attached:
        if knob in unsupported and isinstance(dimension, Subset):  # the stack's own list still works
            return Subset(dimension.subset_of) if dimension.subset_of else None
        return dimension
    if knob in unsupported:
        return None
    if knob == AMP_LEVEL and isinstance(dimension, Choices) and report.observed:
        levels = tuple(level for level in dimension.choices if level in report.observed.levels)
        return Choices(levels) if levels else None
    return dimension
