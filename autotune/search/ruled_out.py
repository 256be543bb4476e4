"""When no recipe has met the reference: what the trials rule out, what they do not, and what to do next."""

from __future__ import annotations

from collections.abc import Iterator

from autotune import audit
from autotune.audit.facts import TrainedRun
from autotune.core.comparison import COMPARE_ADVICE
from autotune.core.decisions import RecipeResult, RecipeStatus, Verdict
from autotune.core.findings import CHANCE_LOSS, FLAT_LOSS, FROZEN_METRIC
from autotune.core.recipe import AMP_LEVEL, FP32_OPS, FULL_PRECISION, Recipe, show_changes, show_value
from autotune.search.confirmation import Confirmation
from autotune.search.observations import NEAR, Grade
from autotune.search.space import SCALING
from autotune.search.stages.coordinate_search import penalty
from autotune.search.stages.find import changed_nothing, control, find
from autotune.search.stages.last_resorts import near_misses, untried_recipes
from autotune.search.state import State, Status

_SHOWN = 8
_IF_READ = " The curve did not change, so this holds only if the trainer reads the setting."


def ignored_knobs(state: State) -> dict[str, tuple[TrainedRun, TrainedRun]]:
    """The knobs that had no effect, each with two runs that differ in it alone and have the same curve."""

    def may_be_exact(knob: str, run: TrainedRun) -> bool:
        """Scaling by a power of two is exact, and so is pinning an op that is in fp32 already."""
        is_sound = state.problem.reference.is_met_by(run.outcome.metric)
        return knob in (*SCALING, FP32_OPS) and (is_sound or run.plan.recipe.get(AMP_LEVEL) in FULL_PRECISION)

    ignored = audit.ignored_knobs(audit.Facts(state.problem, state.history))
    return {knob: pair for knob, pair in ignored.items() if not may_be_exact(knob, pair[0])}


def no_effect(state: State, recipe: Recipe) -> Iterator[str]:
    ignored = ignored_knobs(state)
    if state.candidates:  # The recipe's own changes did have an effect.
        ignored = {knob: pair for knob, pair in ignored.items() if recipe.get(knob) == state.start.get(knob)}
    pairs = [
        f"{knob} ({show_value(a.plan.recipe.get(knob))} in {a.name}, {show_value(b.plan.recipe.get(knob))} in {b.name})"
        for knob, (a, b) in ignored.items()
    ]
    if pairs:
        yield (
            f"Changing {', '.join(pairs)} had no effect: the curve stayed the same. "
            f"Check that the trainer reads {'it' if len(pairs) == 1 else 'them'}."
        )


def diagnosed(state: State) -> Iterator[str]:
    """What each setting that only points at a cause has shown."""
    for recipe, diagnostic in state.space.diagnostics.items():
        for run in (run for run in state.runs.of(recipe)[-1:] if run.grade is not Grade.INVALID):
            seen = f"With {diagnostic.setting} your config {run.describe(state.problem.reference)}"
            yield f"{seen}, so it is {'unlikely' if run.failed else 'possible'} that {diagnostic.cause}."


def unjudged(state: State) -> Iterator[tuple[Recipe, str, str]]:
    """Each recipe whose trial gave no result, with the words for that and how to retry it."""
    for recipe, number in state.runs.cancelled_by_user.items():
        if state.status(recipe) is Status.UNKNOWN:
            yield recipe, f"was cancelled by hand (trial {number})", "Run the same command again to retry it."
    for (recipe, _), trial in state.runs.crashed_once.items():
        if state.is_open(recipe):
            yield recipe, f"crashed once (trial {trial.number})", "Raise the budget and run again to repeat it."


def _closest(state: State) -> Recipe:
    def distance(recipe: Recipe) -> tuple[bool, float]:
        return not any(run.is_full_run for run in state.runs.of(recipe)), penalty(state.runs, recipe)

    return min(filter(state.space.offers, state.runs.by_recipe), key=distance, default=state.start)


def _by_seed(state: State, recipe: Recipe) -> str:
    reference, runs = state.problem.reference, state.runs.of(recipe)
    return "; ".join(f"{f'seed {r.seed}' if r.seed else 'your own seed'} {r.describe(reference)}" for r in runs)


def _mixed_result(state: State, recipe: Recipe) -> str:
    """Empty unless the recipe has both passed and failed. The words follow the recipe as their subject."""
    passed = {run.seed for run in state.runs.of(recipe) if run.grade is Grade.PASSED}
    failed = {run.seed for run in state.runs.of(recipe) if run.failed} - passed
    if not (passed and failed):
        return ""
    how = "your own seed and fails on fresh ones" if None in passed else "some seeds and fails on others"
    return f"passes on {how}: {_by_seed(state, recipe)}"


def recipe_results(state: State) -> Iterator[RecipeResult]:
    unsure = near_misses(state)
    for recipe in dict.fromkeys(t.plan.recipe for t in state.history if t.plan.recipe not in state.space.diagnostics):
        trials = tuple(trial.number for trial in state.history if trial.plan.recipe == recipe)
        is_confirmed = state.confirmation(recipe) is Confirmation.CONFIRMED
        mixed = "" if is_confirmed else _mixed_result(state, recipe)
        evidence = f"It {mixed}." if mixed else f"Its runs: {_by_seed(state, recipe) or 'none gave a result'}."
        is_out = state.failure(recipe) and recipe not in unsure
        status: RecipeStatus = "confirmed" if is_confirmed else "ruled-out" if is_out else "not-ruled-out"
        yield RecipeResult(recipe, status, evidence, trials)


def ruled_out(state: State) -> Iterator[str]:
    """The control, and then the other recipes that have failed, the closest first."""
    safest, unsure, ignored = control(state), near_misses(state), ignored_knobs(state)
    others = (r for r in state.runs.by_recipe if r not in (state.start, *unsure, *state.space.diagnostics))
    recipes = sorted(filter(state.failure, others), key=lambda recipe: (recipe != safest, penalty(state.runs, recipe)))
    for recipe in recipes[:_SHOWN]:
        subject, run = show_changes(recipe, state.start), state.failure(recipe)
        if recipe == safest:
            what = "full fp32" if recipe.get(AMP_LEVEL) in FULL_PRECISION else "the safest precision on offer"
            subject = f"Precision alone: {what} ({subject})"
        result = _mixed_result(state, recipe) or (run and run.describe(state.problem.reference))
        is_unread = changed_nothing(state, recipe) or bool(ignored.keys() & recipe.changes_from(state.start))
        yield f"{subject} {result}." + _IF_READ * is_unread
    if len(recipes) > _SHOWN:
        yield f"{len(recipes) - _SHOWN} more recipes did no better."


def _on_full_precision(state: State) -> Iterator[str]:
    runs = [run for run in state.runs.all if run.recipe.get(AMP_LEVEL) in FULL_PRECISION]
    if any(run.failed for run in runs):
        yield COMPARE_ADVICE
        yield "A first-generation Ascend 910 multiplies matrices in fp16 even at O0: compare a few steps on CPU or GPU."
    elif refused := next((run for run in runs if state.failure(run.recipe)), None):
        yield f"Full fp32 could not run ({refused.name}), so precision is not ruled out."
    elif not runs and not any(level in FULL_PRECISION for level in state.space.levels):
        yield "Full fp32 was not run. Offer it in search.amp_level, to tell whether precision is the fault at all."


def _next_steps(state: State, recipe: Recipe, *, has_more: bool) -> Iterator[str]:
    for fix in [fix for fix in state.space.fixes if not state.space.offers(fix)][:1]:
        yield f"The probe's fix, {show_changes(fix, Recipe({}))}, lies outside the search space: add it, and run again."
    if has_more:
        yield "Raise the budget and run again: the study continues, and has untried ideas."
    elif (untried := untried_recipes(state)) is None:
        yield "The space is too large to try in full, so knobs that cure only together are not ruled out."
    elif untried:
        needed = state.problem.budget.trials - state.budget.trials + len(untried)
        yield f"{len(untried)} recipes in the space were not run. A budget of {needed} trials would try them all."
    if penalty(state.runs, recipe) < NEAR:
        yield "The closest recipe misses narrowly. Check the tolerance against the spread of the reference's own seeds."
    knob = state.space.lr
    lrs = state.space.numbers(knob, above=0)
    if len(lrs) > 1 and recipe.get(knob) != state.start.get(knob) and recipe.get(knob) in (lrs[0], lrs[-1]):
        yield f"The best {knob}, {show_value(recipe[knob])}, is at the edge of the search space: widen it."
    if state.space.idle:
        yield f"{', '.join(state.space.idle)} cannot help a job in {state.space.dtype}, and was not tried."
    changed = {knob for other in state.runs.by_recipe for knob in other.changes_from(state.start)}
    if masking := sorted(state.space.masking & state.space.dimensions.keys() - changed):
        yield f"{', '.join(masking)} could only mask the fault that the probe found, and was not tried."
    yield from _on_full_precision(state)
    yield "Set reference.config and run `autotune check`, to compare the global batch, effective LR, decay and EMA."
    yield "Compare what no knob reaches: the data pipeline, the initialisation and the evaluation."


def _doubts(state: State, *, has_more: bool) -> Iterator[tuple[Recipe, str, str]]:
    """Each recipe that may yet recover, with why it is not ruled out and what would settle it."""
    problem, raise_budget = state.problem, "Raise the budget and run again: the study continues."
    yield from unjudged(state)
    stops = {r.outcome.findings[0].kind if r.grade is Grade.BROKE and r.kinds else None for r in state.runs.all}
    if stops and stops <= {FLAT_LOSS, CHANCE_LOSS, FROZEN_METRIC} and not problem.reference.curves:
        why = "was stopped before it had learnt anything, as was every other run, so the job may only be slow to start"
        yield state.start, why, "Give reference.log, so that a slow start is recognised, and run again."
    for recipe in [r for r in state.candidates if state.status(r) is Status.SURVIVED][:1]:
        yield recipe, "got through a short run, and the budget ran out before a full one", raise_budget
    for recipe in near_misses(state)[:1]:
        scores = ", ".join(f"{run.outcome.metric:.5g}" for run in state.runs.of(recipe) if run.is_full_run)
        if not problem.has_seed_knob:
            step = "Bind `seed` under trial.knobs, or put {seed} in the command, and run again."
        else:
            step = raise_budget if has_more else "Raise confirm.runs and run again, for more seeds."
        yield recipe, f"reached {scores}, which is too near the tolerance for so few seeds to tell", step


def unmet(state: State) -> Verdict:
    has_more = next(find(state), None) is not None
    doubts = list(_doubts(state, has_more=has_more))
    recipe = doubts[0][0] if doubts else _closest(state)
    mixed = [(other, words) for other in state.runs.by_recipe if (words := _mixed_result(state, other))]
    summary = "No recipe met the reference" + " on every seed" * bool(mixed) + " before the budget ran out" * has_more
    summary += "." + "".join(f" The run with {show_changes(other, state.start)} {words}." for other, words in mixed[:2])
    for doubted, why, _ in doubts:
        summary += f" Not ruled out: {show_changes(doubted, state.start)} {why}."
    if not (doubts or mixed) and (runs := state.runs.of(recipe)):
        run = state.failure(recipe) or runs[-1]
        summary += f" The closest, {show_changes(recipe, state.start)}, {run.describe(state.problem.reference)}."
    steps = [step for _, _, step in doubts]
    steps += _next_steps(state, recipe, has_more=has_more and not any("budget" in step for step in steps))
    return Verdict(
        "inconclusive" if doubts else "not-recovered",
        recipe,
        " ".join([summary, *diagnosed(state)]),
        cautions=tuple(no_effect(state, recipe)),
        ruled_out=tuple(ruled_out(state)),
        next_steps=tuple(dict.fromkeys(steps)),
        is_unmet=bool(doubts),
    )
