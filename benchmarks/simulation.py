"""The driver's loop in simulated time: the real search, sampler and stopping rule, with no process or file."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from autotune import divergence, scoring, search
from autotune.core.curve import CurveRecorder
from autotune.core.decisions import Explore, Verdict, Wait
from autotune.core.events import Event
from autotune.core.problem import Problem
from autotune.core.trial import Cost, Ending, History, Outcome, Plan, Trial

Trainer = Callable[[Plan], Outcome]  # a step takes one second


def watched(events: Iterable[Event], problem: Problem, until: int | None, *, stop_if_behind: bool) -> Outcome:
    """What a worker would make of a run that reports these events."""
    detector = divergence.Detector(problem.reference, steps=problem.steps, stop_if_behind=stop_if_behind)
    recorder, ending, step = CurveRecorder(problem.reference.metric), Ending.FINISHED, 0
    for event in events:
        at = getattr(event, "step", step)
        if until and step >= until and at > step:
            ending = Ending.CUT_SHORT
            break
        step = at
        recorder.feed(event)
        if detector.feed(event):
            ending = Ending.DIVERGED
            break
    curve = recorder.curve()
    score = scoring.score(curve, problem.reference) if ending is Ending.FINISHED else None
    return Outcome(ending, score, detector.findings, Cost(step, step, problem.devices), curve)


@dataclass(frozen=True)
class Study:
    verdict: Verdict
    history: History
    seconds: float  # from the first start to the verdict


def simulate(problem: Problem, train: Trainer, history: History = ()) -> Study:
    trials, now = {trial.number: trial for trial in history}, 0.0
    running: list[tuple[float, int, Outcome]] = []  # by the time at which each will end

    def cancel(numbers: tuple[int, ...]) -> None:
        for end, number, outcome in running:
            if number in numbers:
                seconds = outcome.cost.seconds - (end - now)
                cost = replace(outcome.cost, steps=round(seconds), seconds=seconds)
                trials[number] = replace(trials[number], outcome=Outcome(Ending.CANCELLED, cost=cost))
        running[:] = sorted(entry for entry in running if entry[1] not in numbers)

    while True:
        history = tuple(trials.values())
        move = search.next_move(problem, history) if len(running) < problem.parallel else Wait()
        if isinstance(move, Verdict):
            return Study(move, history, now)
        if not isinstance(move, Wait):
            plan, number = move.plan, max([-1, *trials]) + 1
            if isinstance(move, Explore):
                from autotune.study.sampling import sample

                plan = replace(plan, recipe=sample(move, problem, history))
            trials[number], outcome = Trial(number, plan), train(plan)
            heapq.heappush(running, (now + outcome.cost.seconds, number, outcome))
        elif move.cancel:
            cancel(move.cancel)
        else:
            now, number, outcome = heapq.heappop(running)
            trials[number] = replace(trials[number], outcome=outcome)
            if running:
                cancel(search.answered(problem, tuple(trials.values())))
