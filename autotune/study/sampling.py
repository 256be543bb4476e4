"""Recipes as Optuna's parameters, and a sampler's choice as a recipe."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from autotune.core.decisions import Explore
from autotune.core.problem import Problem
from autotune.core.recipe import Recipe, Scalar, Value, show_value
from autotune.core.space import Choices, Range, Space, Subset, names_in
from autotune.core.trial import Ending, History, Outcome

Params = dict[str, Any]
Distributions = dict[str, BaseDistribution]

_MOST_SWITCHES = 32  # a longer op list is shown in the study as a count
_RANDOM_START = 10  # Optuna's own default, for `sampler: tpe`
_DRAWS = 8  # to find a recipe that is new and allowed
_SWITCH = CategoricalDistribution([False, True])


def _label(value: Value) -> Scalar:
    return show_value(value) if isinstance(value, tuple) else value


def _numeric(dimension: Range, *also: Value) -> BaseDistribution:
    ends = [dimension.low, dimension.high, *(v for v in also if isinstance(v, int | float) and math.isfinite(v))]
    ends = [end for end in ends if end > 0 or not dimension.log]
    if dimension.integer:
        return IntDistribution(math.ceil(min(ends)), math.floor(max(ends)), log=dimension.log)
    return FloatDistribution(min(ends), max(ends), log=dimension.log)


def _distributions(space: Space, start: Recipe, *, widen: bool) -> Distributions:
    """The user's own value is always one of the choices; a range takes it in only if `widen`."""
    found: Distributions = {}
    for knob, dimension in space.items():
        if isinstance(dimension, Choices):
            labels = dict.fromkeys(map(_label, (*dimension.choices, start.get(knob))))
            found[knob] = CategoricalDistribution(list(labels))
        elif isinstance(dimension, Range):
            found[knob] = _numeric(dimension, start.get(knob) if widen else None)
        else:
            found |= {f"{knob}.{name}": _SWITCH for name in dimension.subset_of}
    return found


def _holds(distribution: BaseDistribution, value: Scalar) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    if not isinstance(value, int | float) or not distribution.low <= value <= distribution.high:
        return False
    return isinstance(distribution, FloatDistribution) or value == int(value)


def _view(recipe: Recipe, space: Space, distributions: Distributions) -> tuple[Params, Distributions]:
    params: Params = {}
    for knob, dimension in space.items():
        value = recipe.get(knob)
        if isinstance(dimension, Subset):
            pins = set(names_in(value))
            params |= {f"{knob}.{name}": name in pins for name in dimension.subset_of}
        elif _holds(distributions[knob], _label(value)):
            params[knob] = _label(value)
    return params, {name: distributions[name] for name in params}


def params_of(recipe: Recipe, problem: Problem) -> tuple[Params, Distributions]:
    """A view for the dashboard. A value that its distribution cannot hold, such as an unset number, is left out."""
    counted = [
        k for k, d in problem.space.items() if isinstance(d, Subset) and not 0 < len(d.subset_of) <= _MOST_SWITCHES
    ]
    unseen = [knob for knob in problem.attached if problem.awaits_start and recipe.get(knob) is None]
    space = {knob: dimension for knob, dimension in problem.space.items() if knob not in (*counted, *unseen)}
    params, distributions = _view(recipe, space, _distributions(space, problem.start, widen=True))
    for knob in counted:
        count = len(names_in(recipe.get(knob)))
        params[f"{knob}.count"], distributions[f"{knob}.count"] = count, IntDistribution(0, max(count, 1))
    return params, distributions


def _recipe(params: Mapping[str, Any], explore: Explore, start: Recipe) -> Recipe:
    values: dict[str, Value] = {}
    for knob, dimension in explore.space.items():
        if isinstance(dimension, Subset):
            chosen = (name for name in dimension.subset_of if params[f"{knob}.{name}"])
            values[knob] = dimension.added_to(start.get(knob), chosen)
        elif isinstance(dimension, Choices):
            values[knob] = next(v for v in (*dimension.choices, start.get(knob)) if _label(v) == params[knob])
        elif dimension.integer:
            values[knob] = params[knob]
        else:  # someone will commit this number, so it gets three digits
            rounded = float(f"{params[knob]:.3g}")
            values[knob] = rounded if dimension.low <= rounded <= dimension.high else params[knob]
    return explore.plan.recipe | values


def _penalty(outcome: Outcome, problem: Problem) -> float | None:
    """TPE reads only the order: finished runs by their shortfall, then the others by how soon they ended."""
    if outcome.ending not in (Ending.FINISHED, Ending.DIVERGED, Ending.INVALID):
        return None
    miss = problem.reference.shortfall(outcome.metric) / problem.reference.tolerance
    return min(miss, 1e6) if math.isfinite(miss) else 1e6 * (2 + 1 / (1 + outcome.curve.last_step))


def sample(explore: Explore, problem: Problem, history: History) -> Recipe:
    """A recipe that is new and allowed; else the plan's own, which the search drew at random.

    The sampler's study is rebuilt from the history, so it judges by today's tolerance and space.
    """
    distributions = _distributions(explore.space, problem.start, widen=False)
    seen = {t.plan.recipe for t in history if not t.outcome or t.outcome.ending is not Ending.INFRASTRUCTURE}
    seed = (problem.seed * 1_000_003 + len(seen)) % 2**32
    startup = _RANDOM_START if problem.sampler == "tpe" else 1
    tpe = optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed) if problem.sampler == "random" else tpe)
    optuna.logging.set_verbosity(verbosity)
    for trial in history:
        if trial.outcome and (value := _penalty(trial.outcome, problem)) is not None:
            params, held = _view(trial.plan.recipe, explore.space, distributions)
            study.add_trial(optuna.trial.create_trial(params=params, distributions=held, value=value))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        recipes = (_recipe(study.ask(distributions).params, explore, problem.start) for _ in range(_DRAWS))
        return next((r for r in recipes if r not in seen and explore.allows(r)), explore.plan.recipe)
