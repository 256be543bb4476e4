"""Seeds and knobs take effect, and the user's own job was run."""

from __future__ import annotations

from collections import defaultdict
from itertools import combinations

from autotune.audit.facts import Facts, TrainedRun
from autotune.core import recipe
from autotune.core.curve import are_identical
from autotune.core.decisions import Verdict
from autotune.core.reference import SAME_SEED
from autotune.core.trial import Ending, Outcome

_COMPARED = 60  # trials; the first ones vary one knob at a time
# An op may be in fp32 already, and the others act only on an overflow.
_MAY_CHANGE_NOTHING = (recipe.FP32_OPS, recipe.DROP_OVERFLOW, recipe.LOSS_SCALE_START, recipe.LOSS_SCALE_WINDOW)
_NEED_NO_SCALE = (*recipe.FULL_PRECISION, "bf16", "bfloat16")

Pair = tuple[TrainedRun, TrainedRun]


def _are_identical(a: Outcome, b: Outcome) -> bool:
    """An equal score alone can be an accident."""
    return len({a.metric, b.metric} - {None}) < 2 and are_identical(a.curve, b.curve)


def ignored_seed(facts: Facts) -> Pair | None:
    """Two full runs of one recipe that are the same run, though their seeds differ."""
    seeded = defaultdict(list)
    for run in facts.finished:
        if run.plan.seed is not None and run.number >= 0:
            seeded[run.plan.recipe].append(run)
    pairs = (pair for runs in seeded.values() for pair in combinations(runs, 2))
    return next(((a, b) for a, b in pairs if a.plan.seed != b.plan.seed and _are_identical(a.outcome, b.outcome)), None)


def seed(facts: Facts, verdict: Verdict) -> tuple[str, str] | None:
    if not verdict.has_answer or facts.problem.same_seed or not (pair := ignored_seed(facts)):
        return None
    a, b = pair
    restored = f" If the checkpoint restores the random state, add `accept: [{SAME_SEED}]` to confirm by repeats."
    return (
        f"the seed had no effect: {a.name} (seed {a.plan.seed}) and {b.name} (seed {b.plan.seed}) gave the same curve "
        "to the last digit, so they are one run",
        "Point trial.knobs.seed at the setting that the trainer really reads, or set trial.attach: true, which shifts "
        "the seeds that a script fixes itself." + restored * bool(facts.problem.reference.window),
    )


def ignored_knobs(facts: Facts) -> dict[str, Pair]:
    """Knobs that never changed a curve, each with two runs that differ in it alone."""
    runs = [run for run in facts.runs[:_COMPARED] if _shows_its_recipe(run.outcome)]
    pairs: dict[str, list[Pair]] = defaultdict(list)
    for a, b in combinations(runs, 2):
        differing = set(a.plan.recipe.changes_from(b.plan.recipe))
        if recipe.AMP_LEVEL in differing:  # the control changes the scale too, and any level should show in the digits
            differing.discard(recipe.LOSS_SCALE)
        if len(differing) == 1 and a.plan.seed == b.plan.seed:
            pairs[differing.pop()].append((a, b))
    return {knob: same[0] for knob, same in pairs.items() if all(_are_identical(a.outcome, b.outcome) for a, b in same)}


def _shows_its_recipe(outcome: Outcome) -> bool:
    """A run that we ended may have been about to differ."""
    return outcome.ending is Ending.FINISHED or outcome.broke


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


def own_job(facts: Facts, verdict: Verdict) -> tuple[str, str] | None:
    """Fresh seeds cannot clear a config that breaks on the seed that its owner uses."""
    for run in facts.runs if verdict.kind == "recovered" else ():
        is_own = run.plan.seed is None and run.plan.recipe == verdict.recipe and run.number >= 0
        if is_own and run.outcome.broke:
            return (
                f"it fails on your own seed ({run.name}: {run.outcome.reason.rstrip('.')})",
                "Raise budget.trials or widen search, and run again, for a recipe that also holds on your seed.",
            )
    return None
