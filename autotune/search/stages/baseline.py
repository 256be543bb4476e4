"""The first run: the user's config, to see how it fails."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from autotune.core.trial import Plan, Purpose
from autotune.search.assessment import Status
from autotune.search.noninferiority import spread
from autotune.search.observations import NEAR
from autotune.search.short_runs import trial
from autotune.search.state import State


def baseline(state: State) -> Iterator[Plan]:
    problem, start, runs = state.problem, state.start, state.runs.of(state.start)
    has_failed = state.assessment.status(start) is Status.FAILED
    is_close = len(runs) == 1 and runs[0].shortfall < min(NEAR, 1 + spread(problem.reference))
    if state.assessment.is_open(start):
        why = "your config as it is, to see how it fails"
    elif (problem.awaits_start or (has_failed and state.space.wants_probe)) and all(run.number < 0 for run in runs):
        why = "your config as it is, for the probe to look at"
    elif has_failed and is_close and problem.can_confirm:
        why = "your config again: it missed by less than seeds differ"
    else:
        return
    plan = trial(state, start, Purpose.BASELINE, why)
    yield plan if is_close else replace(plan, seed=None)
