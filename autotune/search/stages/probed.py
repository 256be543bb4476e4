"""The cures that the probe names. It has seen the fault, so they come before any control and need few tests."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from autotune.core.recipe import AMP_LEVEL, FP32_OPS, FULL_PRECISION, LOSS_SCALE, Recipe, number
from autotune.core.space import names_in
from autotune.core.trial import Plan, Purpose
from autotune.search.observations import Grade
from autotune.search.repeated_modules import pattern_of
from autotune.search.short_runs import Idea, horizon, new_trials, trial
from autotune.search.space import SearchSpace
from autotune.search.stages.remedies import scale_remedies, skips_updates
from autotune.search.state import State

_FEW_PINS = 3
_MOST_TRIALS = 2 + _FEW_PINS  # before confirmation, beyond which the probe's word is taken for each pin


def _pins(space: SearchSpace, *, in_every_block: bool) -> list[str]:
    """Worst first. A fault that half of the repeated blocks show will strike the others too, so all are pinned."""
    faulty = [path for probe in space.probes for path in probe.faulty if path in space.candidates]
    signs = {suspect.name for probe in space.probes for suspect in probe.ranking if suspect.score > 0}

    def pin(path: str) -> str:
        copies = space.patterns.get(pattern_of(path), [])
        is_shared = len(signs.intersection(copies)) >= max(2, len(copies) / 2)
        return pattern_of(path) if is_shared or (copies and in_every_block) else path

    return list(dict.fromkeys(map(pin, faulty)))


def _rescaled(state: State) -> Idea | None:
    """The user's config with the scale that its gradients need, or with another if it skips many updates."""
    space, start = state.space, state.start
    needed = next((probe.needed_scale for probe in space.probes if probe.needed_scale), None)
    if needed:
        nearest = space.nearest_scale(needed)
        recipe = space.mended(start | {LOSS_SCALE: nearest}) if nearest else start
        recipe = space.with_dynamic_scale(start) if recipe == start else recipe
        return (recipe, f"the probe finds that gradients need a scale of about {needed:g}") if recipe != start else None
    if any(map(skips_updates, state.runs.of(start))) and not _pins(space, in_every_block=False):
        return next(((r, f"many updates overflowed, and {why}") for r, why in scale_remedies(state, start)), None)
    return None


def _cures(state: State) -> Iterator[Idea]:
    space, start, scaled = state.space, state.start, _rescaled(state)
    pins, widened = _pins(space, in_every_block=False), _pins(space, in_every_block=True)
    blamed = f"the probe blames {', '.join(pins[:3])}" + f" and {len(pins) - 3} more" * (len(pins) > 3)
    if not scaled:
        # Leaving each of many out would take long, so the worst get a try, if a short run can reject them.
        for count in (1, 2) if len(pins) > _FEW_PINS else ():
            if horizon(state, recipe := space.pinning(start, pins[:count])):
                yield recipe, f"the probe blames {' and '.join(pins[:count])} most"
        yield space.pinning(start, pins), blamed
    else:  # one cause at a time: an overflow breaks a run, while lost gradients only hold it back
        broke = any(run.grade is Grade.BROKE for run in state.runs.of(start))
        # Too large a scale ruins the weights, and then sound modules overflow too.
        is_lowered = (number(scaled[0].get(LOSS_SCALE)) or 0) < (number(start.get(LOSS_SCALE)) or 0)
        yield (space.pinning(start, pins), blamed) if pins and broke and not is_lowered else scaled
        yield space.pinning(scaled[0], pins), f"{blamed}, and {scaled[1]}" if pins else scaled[1]
    yield space.pinning(scaled[0] if scaled else start, widened), "the probe's suspects, in every repeated block"


def known_cures(state: State) -> Iterator[Idea]:
    """The cures of the pitfalls in the user's job: all together, then each alone."""
    if cures := state.space.cures:
        yield state.space.cured(state.start), ", and ".join(cure.reason for cure in cures)
    if len(cures) > 1:
        yield from ((state.start | cure.changes, cure.reason) for cure in cures)


def probe_cures(state: State) -> Iterator[Plan]:
    """Each is probed too, since one fault can hide another that comes later."""
    is_probed = state.space.probes and state.problem.sampler == "guided"
    is_probed = is_probed and state.start.get(AMP_LEVEL) not in FULL_PRECISION
    reasons: dict[Recipe, str] = {}
    for recipe, why in (*known_cures(state), *(_cures(state) if is_probed else ())):
        reasons.setdefault(recipe, why)
    for recipe, why in reasons.items():
        if recipe != state.start and state.assessment.is_open(recipe):
            plan = trial(state, recipe, Purpose.REMEDY, why, short=True, is_likely=True)
            yield replace(plan, probe=plan.probe or bool(is_probed))


def _added_pins(space: SearchSpace, recipe: Recipe) -> list[str]:
    own = names_in(space.start.get(FP32_OPS))
    return [pin for pin in names_in(recipe.get(FP32_OPS)) if pin not in own]


def is_explained(state: State, recipe: Recipe) -> bool:
    """Whether the recipe has pins, and the probe has seen the need for each of its changes."""
    space, pins = state.space, set(_added_pins(state.space, recipe))
    if not pins or not pins <= {*_pins(space, in_every_block=False), *_pins(space, in_every_block=True)}:
        return False
    scaled = _rescaled(state)
    return space.restored(recipe, FP32_OPS) in (state.start, scaled and scaled[0])


def fewer_pins(state: State, recipe: Recipe) -> Iterator[Plan]:
    """A module that half precision breaks may do no harm. Each pin is left out in turn, if that costs little."""
    if sum(run.number >= 0 and not run.confirms for run in state.runs.all) >= _MOST_TRIALS:
        return
    pins = _added_pins(state.space, recipe)
    ideas = ((state.space.pinning(recipe, set(pins) - {pin}), f"to see whether {pin} is needed") for pin in pins[::-1])
    yield from (plan for plan in new_trials(state, Purpose.SHRINK, ideas, short=True) if plan.until)
