"""Probes a command, and finds the smallest change that removes its fault by probing it again."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.core.errors import BadInputError, BrokenSetupError
from autotune.core.findings import NON_FINITE
from autotune.core.layout import TrialFolder
from autotune.core.probe import Probe, probe_of
from autotune.core.recipe import AMP_LEVEL, CPU_OPS, FP32_OPS, LOSS_SCALE, Recipe
from autotune.core.space import names_in
from autotune.core.spec import LaunchSpec
from autotune.core.trial import Ending, Outcome
from autotune.worker.one_off import run_attached
from autotune.worker.supervised import Invocation

STEPS = 4
_MOST_PROBES = 8  # Pins are added in up to this many probes, and as many again may drop them.
_LEFTOVER = 0.4  # the score at which a suspect that has become a remark is still not cured
_PIN_KNOBS = (FP32_OPS, CPU_OPS)

ProbeWith = Callable[[Recipe], Probe | None]  # None if the command failed with those knobs


def probe_command(
    argv: Sequence[str], steps: int, knobs: Recipe, options: Mapping[str, object] | None = None, **how: Any
) -> Probe:
    """Probes the updates up to `steps`. A probe that was cut off is an error, unless it has found a fault.

    The options are the `first` update to probe, the `folder` that keeps a wrong kernel's inputs, and `predicts`, with
    which a job in fp32 is asked what fp16 would do. That is the default, and wrong for one that a fix has made fp32.
    """
    request = {"mode": "probe", "updates": steps, "knobs": knobs.to_json(), **(options or {})}
    run = run_attached(argv, request, may_fail_later=True, **how)
    lines = [record["probe"] for record in run.records if "probe" in record]
    probe = probe_of(lines[-1]) if lines else Probe(())
    losses = [record["loss"] for record in run.records if "loss" in record]
    if losses and not (math.isfinite(losses[-1]) or probe.has_fault or probe.unchecked):
        probe = replace(probe, unchecked=("why the loss is not finite",))
    failure = probe.failure or run.failure
    if probe.has_fault or (probe.updates and not failure):
        return replace(probe, failure=failure)
    reason = failure or run.report.unsupported.get(FP32_OPS) or "no training step reached the probe"
    raise BrokenSetupError(f"the model could not be probed: {reason}")


def prober(argv: Sequence[str], steps: int, base: Recipe, options: Mapping[str, object], **how: Any) -> ProbeWith:
    """Returns a function that probes the command with some changes laid over `base`."""

    def probe_with(changes: Recipe) -> Probe | None:
        pins = {knob: (*names_in(base.get(knob)), *names_in(changes[knob])) for knob in _PIN_KNOBS if knob in changes}
        try:
            return probe_command(argv, steps, base | changes | pins, options, **how)
        except (BadInputError, BrokenSetupError):  # A pin may not apply, or may mix types that an operator refuses.
            return None

    return probe_with


def with_smallest_fix(found: Probe, probe_with: ProbeWith) -> Probe:
    """Adds the likeliest change until the error is gone, and then drops each that is not needed."""
    fix, latest, tried = Recipe({}), found, set()
    cures: list[tuple[Recipe, Probe]] = []
    for _ in range(_MOST_PROBES if found.has_fault else 0):
        idea = next((idea for idea in _ideas(fix, latest, found) if idea not in tried), None)
        if idea is None:
            break
        tried.add(idea)
        result = probe_with(idea)
        if result and _is_cured(result, found):
            cures.append((idea, result))
        if result and (_is_cured(result, found) or _has_changed(result, latest)):
            fix, latest = idea, result
    if not cures:
        return found
    fix, latest = min(cures, key=lambda cure: max(_leftover(cure[1], found), _LEFTOVER))
    pins = [pin for knob in _PIN_KNOBS for pin in names_in(fix.get(knob))]
    for part in [*pins, *(knob for knob in fix if knob not in _PIN_KNOBS)]:
        fewer = _without(fix, part)
        result = probe_with(fewer) if fewer and fewer not in tried else None
        if result and _is_cured(result, found) and _leftover(result, found) <= max(_LEFTOVER, _leftover(latest, found)):
            fix, latest = fewer, result
    for knob in fix.keys() & _PIN_KNOBS:  # The pins are sorted by file and line.
        fix |= {knob: sorted(names_in(fix[knob]), key=lambda pin: (pin.split(":")[0], len(pin), pin))}
    return replace(found, fix=fix, fixed_error=latest.gradient_error)


def with_fix(launch: LaunchSpec, outcome: Outcome, training: Invocation, cancelled: Callable[[], bool]) -> Outcome:
    """Completes a trial's probe, on the trial's own cards. A late fault gets no fix, as a few steps cannot show it."""
    found, began, steps = outcome.probe, time.monotonic(), 0
    if not found or launch.attach is None or launch.request.nodes > 1 or outcome.ending is Ending.CANCELLED:
        return outcome

    def probe_with(changes: Recipe, first: int = 1, last: int = STEPS) -> Probe | None:
        nonlocal steps
        if cancelled():
            return None
        steps += last
        options = {"first": first, "predicts": False, "folder": None if changes else str(launch.folder)}
        base = launch.attach or Recipe({})
        return prober(training.argv, last, base, options, like=training, cancelled=cancelled)(changes)

    overflows = (each.step for each in outcome.findings if each.kind == NON_FINITE and not found.has_fault)
    missed = found.missed_step or next(overflows, None)  # The trial may have been stopped before the probe could tell.
    if found.needs_own_run:
        found = probe_with(Recipe({})) or found
    elif missed:  # The run is repeated, and on a card it may fail a little earlier or later.
        again = probe_with(Recipe({}), max(1, missed * 9 // 10 - STEPS), missed * 11 // 10 + STEPS)
        found = again if again and again.has_fault else found
    # A trainer that goes on from the trial's checkpoint may not meet the fault, and any pin would then seem to cure it.
    may_resume = any(path.is_file() for path in TrialFolder(launch.folder).out.rglob("*"))
    is_early = found.has_fault and found.step <= STEPS
    if is_early and (not may_resume or ((again := probe_with(Recipe({}))) and again.has_fault)):
        found = with_smallest_fix(found, probe_with)
    cost = replace(outcome.cost, steps=outcome.cost.steps + steps)
    return replace(outcome, probe=found, cost=replace(cost, seconds=cost.seconds + time.monotonic() - began))


def _ideas(fix: Recipe, latest: Probe, found: Probe) -> Iterator[Recipe]:
    """Yields `fix` with one change more, for what the latest probe still shows. The likeliest comes first."""
    if not latest.has_fault and _leftover(latest, found) < _LEFTOVER:
        return
    if latest.needed_scale:
        yield fix | {LOSS_SCALE: int(latest.needed_scale)}
    pins, moved = (names_in(fix.get(knob)) for knob in _PIN_KNOBS)
    for suspect in [each for each in latest.ranking if each.score > 0][:2]:
        new = [pin for pin in suspect.pins or (suspect.name,) * (suspect.kind != "state") if pin not in moved]
        may_move = latest.half_products or suspect.kind == "kernel"  # In these cases fp32 may leave the error.
        for pin in [pin for pin in new if may_move or pin not in pins][:3]:
            if pin not in pins:
                yield fix | {FP32_OPS: (*pins, pin)}
            if may_move:
                yield _without(fix, pin) | {CPU_OPS: (*moved, pin)}
        if suspect.kind == "state":  # The weights may have been loaded in half, with no cast to pin.
            yield fix | {AMP_LEVEL: "O1"}


def _is_cured(result: Probe, found: Probe) -> bool:
    return not (result.has_fault or result.failure) and len(result.unchecked) <= len(found.unchecked)


def _has_changed(result: Probe, before: Probe) -> bool:
    def summary(probe: Probe) -> object:
        return probe.needed_scale, [(each.name, each.line, round(each.score, 1)) for each in probe.ranking[:1]]

    return summary(result) != summary(before)


def _leftover(result: Probe, found: Probe) -> float:
    """Returns the highest score that is left in the functions where the fault was."""
    places = {suspect.function or suspect.line for suspect in found.suspects}
    left = (each for each in result.ranking if (each.function or each.line) in places and each.kind == "rounding")
    return max((each.score for each in left), default=0.0)


def _without(fix: Recipe, part: object) -> Recipe:
    knobs = {**fix, **{knob: tuple(pin for pin in names_in(fix.get(knob)) if pin != part) for knob in _PIN_KNOBS}}
    return Recipe({knob: value for knob, value in knobs.items() if value and knob != part})
