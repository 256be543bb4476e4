"""Seeds and knobs take effect, and the user's own job was run."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from itertools import combinations
from statistics import median

from autotune.audit.facts import Facts, TrainedRun
from autotune.core import recipe
from autotune.core.curve import Curve, Points, are_identical
from autotune.core.decisions import Verdict
from autotune.core.reference import SAME_SEED
from autotune.core.trial import Ending, Outcome, Purpose

_COMPARED = 60  # trials; the first ones vary one knob at a time
# An op may be in fp32 already, a chip may ignore a switch, and the others act only on an overflow.
_MAY_CHANGE_NOTHING = (
    recipe.FP32_OPS,
    recipe.SWITCHES,
    recipe.DROP_OVERFLOW,
    recipe.LOSS_SCALE_START,
    recipe.LOSS_SCALE_WINDOW,
)
_NEED_NO_SCALE = (*recipe.FULL_PRECISION, "bf16", "bfloat16")

Pair = tuple[TrainedRun, TrainedRun]


def _are_identical(a: Outcome, b: Outcome) -> bool:
    """An equal score can be an accident, so it counts alone only where no loss was printed."""
    if not (a.curve.loss or b.curve.loss) and a.metric not in (None, 0, 1, 100):  # it may print a stored result
        return a.curve.metric == b.curve.metric
    return len({a.metric, b.metric} - {None}) < 2 and are_identical(a.curve, b.curve)


def ignored_seed(facts: Facts) -> Pair | None:
    """Two runs of one recipe that are the same run, though their seeds differ."""
    long_enough = (r for r in facts.ours if r.outcome.ending is Ending.FINISHED or r.plan.purpose is Purpose.CONFIRM)
    seeded = defaultdict(list)
    for run in (run for run in long_enough if run.plan.seed is not None):
        seeded[run.plan.recipe].append(run)
    pairs = (pair for runs in seeded.values() for pair in combinations(runs, 2))
    return next(((a, b) for a, b in pairs if a.plan.seed != b.plan.seed and _are_identical(a.outcome, b.outcome)), None)


def seed(facts: Facts, verdict: Verdict) -> tuple[str, str] | None:
    if not verdict.has_answer or facts.problem.same_seed or not (pair := ignored_seed(facts)):
        return None
    a, b = pair
    return (
        f"the seed had no effect: {a.name} (seed {a.plan.seed}) and {b.name} (seed {b.plan.seed}) gave the same curve "
        "to the last digit, so they are one run",
        "Point trial.knobs.seed at the setting that the trainer really reads, or set trial.attach: true, which shifts "
        "the seeds that a script fixes itself. If the job has no randomness, or a checkpoint restores it, add "
        f"`accept: [{SAME_SEED}]` to confirm by repeats.",
    )


def ignored_knobs(facts: Facts) -> dict[str, Pair]:
    """Knobs that never changed a curve, each with two runs that differ in it alone."""
    # A run that we ended may have been about to differ.
    runs = [run for run in facts.runs[:_COMPARED] if run.outcome.ending is Ending.FINISHED or run.outcome.broke]
    pairs: dict[str, list[Pair]] = defaultdict(list)
    for a, b in combinations(runs, 2):
        differing = set(a.plan.recipe.changes_from(b.plan.recipe))
        if recipe.AMP_LEVEL in differing:  # the control changes the scale too, and any level should show in the digits
            differing.discard(recipe.LOSS_SCALE)
        if len(differing) == 1 and a.plan.seed == b.plan.seed:
            pairs[differing.pop()].append((a, b))
    return {knob: same[0] for knob, same in pairs.items() if all(_are_identical(a.outcome, b.outcome) for a, b in same)}


def knobs(facts: Facts, verdict: Verdict) -> tuple[str, str] | None:
    """`not-recovered` says that the knobs were tried."""
    if verdict.kind != "not-recovered":
        return None
    ignored, attached = ignored_knobs(facts), facts.problem.attached  # the process proves those itself
    nothing_changed = set(ignored) >= set(facts.problem.space)
    for knob, (a, b) in ignored.items():
        is_exact = knob == recipe.LOSS_SCALE and a.plan.recipe.get(recipe.AMP_LEVEL) in _NEED_NO_SCALE
        # A forward pass that overflows does so at the same step under any scale.
        is_early = knob == recipe.LOSS_SCALE and a.outcome.ending is not Ending.FINISHED
        if knob not in attached and (nothing_changed or not (knob in _MAY_CHANGE_NOTHING or is_exact or is_early)):
            values = " and ".join(f"{recipe.show_value(run.plan.recipe.get(knob))} in {run.name}" for run in (a, b))
            return (
                f"changing {knob} had no effect ({values} gave the same curve to the last digit), so it may never "
                "have been tried",
                f"Point trial.knobs.{knob} at the setting that the trainer really reads. If {knob} cannot matter to "
                "this job, take it out of search and run again.",
            )
    return None


def reached(facts: Facts, verdict: Verdict) -> tuple[str, str] | None:
    """Noisy runs differ whether or not a knob reached the trainer, so this check asks its log and its code."""
    scores = [run.outcome.metric for run in facts.ours]
    known = [score for score in scores if score is not None]
    # A library may read a flag that the job's own code never names, and then the runs would differ.
    is_level = not known or (len(known) == len(scores) and max(known) - min(known) <= facts.problem.reference.tolerance)
    doubted = {**(facts.doubted if is_level and not verdict.has_answer else {}), **facts.unreached}
    changed = [change.knob for change in verdict.changes] + [recipe.SEED] * (not facts.problem.same_seed)
    for knob in changed if verdict.has_answer else facts.problem.space:
        if knob in doubted:
            return (
                f"changing {knob} had no effect that was seen ({doubted[knob]}), so it may never have been tried",
                f"Point trial.knobs.{knob} at the setting that the trainer really reads. A launch script must pass on "
                'its arguments, as "$@" does.',
            )
    return None


def hidden_rate(facts: Facts) -> str | None:
    """A loss scale that is multiplied in and not divided out, or the reverse, is another learning rate."""
    logged = (run for run in facts.runs[:_COMPARED] if run.loss_range)
    for a, b in combinations((run for run in logged if not any(n for _, n in run.outcome.curve.overflows)), 2):
        scales = [run.plan.recipe.get(recipe.LOSS_SCALE) for run in (a, b)]
        numbers = sorted(scale for scale in scales if isinstance(scale, int | float) and scale > 0)
        if list(a.plan.recipe.changes_from(b.plan.recipe)) != [recipe.LOSS_SCALE] or len(numbers) < 2:
            continue
        ratio, speed_ups = numbers[1] / numbers[0], _speed_ups(a.outcome.curve, b.outcome.curve)
        if ratio >= 2 and speed_ups and all(abs(math.log(each / ratio)) < math.log(ratio) / 4 for each in speed_ups):
            return (
                f"A loss scale must not change the size of an update, but with scales of {scales[0]:g} in {a.name} and "
                f"{scales[1]:g} in {b.name}, one loss fell {median(speed_ups):.2g} times as fast as the other. The "
                "trainer probably keeps the scale in a second place too, so the knob acts as a learning rate. Make "
                "both places read one setting, and start again with another --out."
            )
    return None


def _speed_ups(a: Curve, b: Curve) -> list[float]:
    """How many times sooner one run reached the losses that the other had half-way and at its end."""
    steps = min(a.loss[-1][0], b.loss[-1][0])
    fast, slow = sorted((a.loss, b.loss), key=lambda points: _loss_at(points, steps / 2))
    speed_ups = []
    for step in (slow[-1][0] / 2, slow[-1][0]):
        level = _loss_at(slow, step)
        sooner = next((at for at, _ in fast if _loss_at(fast, at) <= level), None)
        if not sooner or sooner == fast[0][0] or not level < 0.9 * slow[0][1]:
            return []
        speed_ups.append(step / sooner)
    return speed_ups


def _loss_at(points: Points, step: float) -> float:
    nearest = min(bisect_left(points, (step,)), len(points) - 1)
    return median(value for _, value in points[max(0, nearest - 2) : nearest + 3])


def own_job(facts: Facts, verdict: Verdict) -> tuple[str, str] | None:
    """Fresh seeds cannot clear a config that breaks on the seed that its owner uses."""
    for run in facts.ours if verdict.kind == "recovered" else ():
        if run.plan.seed is None and run.plan.recipe == verdict.recipe and run.outcome.broke:
            return (
                f"it fails on your own seed ({run.name}: {run.outcome.reason.rstrip('.')})",
                "Raise budget.trials or widen search, and run again, for a recipe that also holds on your seed.",
            )
    return None
