"""Keep the engine's slots filled with what the search asks for, until it gives a verdict."""

from __future__ import annotations

import time
from dataclasses import replace

from autotune import search, worker
from autotune.driver import machines, resume
from autotune.driver.health import Health, blameless_crashes
from autotune.driver.session import Session
from autotune.engines import Engine
from autotune.report.live import View
from autotune.study.sampling import sample
from autotune.target import render_trial
from autotune.values.findings import STOCK_PRUNER, Finding
from autotune.values.moves import Explore, Verdict, Wait
from autotune.values.spec import Ended, Progress
from autotune.values.trial import Cost, Ending, Outcome, Plan, Purpose

_POLL_SECONDS = 1.0  # also how often we look for trials that were failed in the dashboard


class Loop:
    def __init__(self, session: Session, engine: Engine, view: View, parallel: int | None) -> None:
        self._session, self._engine, self._view = session, engine, view
        self._ledger, self._parallel = session.ledger, parallel
        self._health = Health(session.target, session.folder)
        self._configs: dict[int, str | None] = {}  # of the running trials
        self._cancelled: set[int] = set()
        self._pruned: dict[int, Finding] = {}
        self._looked_outside = time.monotonic()

    def run(self) -> Verdict:
        while True:
            verdict = self._fill_slots()
            if verdict and not self._configs:
                self._require_working_command(at_the_end=True)
                return verdict
            self._await_an_ending()

    def _fill_slots(self) -> Verdict | None:
        session = self._session
        self._cancel(*search.answered(session.problem, session.history))
        slots = machines.fit_parallel(session, self._engine, self._parallel)
        while len(self._configs) < slots:
            move = search.next_move(session.problem, session.history)
            if isinstance(move, Verdict):
                self._cancel(*self._configs)  # the search is asked again once they have ended
                return move
            if isinstance(move, Wait):
                assert self._configs, "the search waits, but nothing is running"
                self._cancel(*move.cancel)
                break
            if isinstance(move, Explore):
                self._start(replace(move.plan, recipe=sample(move, session.problem, session.history)))
            else:
                self._start(move.plan)
        return None

    def _start(self, plan: Plan) -> None:
        session = self._session
        plan = plan if session.comparable else replace(plan, stop_if_behind=False)
        number = self._ledger.begin(plan).number
        spec = render_trial(session.target, number, plan, session.folder.trial(number))
        earlier = resume.unevaluated(plan, self._ledger.trials)
        if earlier and earlier.outcome:
            spec = replace(spec, unevaluated=(session.folder.trial(earlier.number).path, earlier.outcome))
        self._engine.start(spec)
        self._configs[number] = worker.redact(spec.files[spec.config_name]) if spec.config_name else None
        self._ledger.annotate_trial(number, self._configs[number])
        self._view.update(session.snapshot())

    def _cancel(self, *numbers: int) -> None:
        for number in numbers:
            if number in self._configs and number not in self._cancelled:
                self._cancelled.add(number)
                self._engine.cancel(number)

    def _await_an_ending(self) -> None:
        ended: list[Ended] = []
        while not ended:
            for news in self._engine.poll(_POLL_SECONDS):
                if isinstance(news, Ended):
                    ended.append(news)
                elif news.number in self._configs:
                    self._note(news)
            if time.monotonic() - self._looked_outside >= _POLL_SECONDS:
                self._cancel(*filter(self._ledger.was_ended_outside, self._configs))
                self._looked_outside = time.monotonic()
        for news in ended:  # all are stored before any can end the study
            self._record(news.number, news.outcome)
        self._session.publish()
        self._ledger.annotate_study(self._session.snapshot())
        for news in ended:
            self._check(news.number)

    def _note(self, progress: Progress) -> None:
        self._view.progress(progress)
        number, moved_on = progress.number, self._ledger.report(progress)
        if not (moved_on and self._session.target.pruner) or number in self._cancelled:
            return
        if self._ledger[number].plan.purpose is not Purpose.CONFIRM and self._ledger.is_below_median(number):
            evidence = "Optuna's median pruner: its best loss so far is worse than the finished trials' median"
            self._pruned[number] = Finding(STOCK_PRUNER, progress.step, evidence)
            self._cancel(number)

    def _record(self, number: int, outcome: Outcome) -> None:
        if number in self._pruned and outcome.ending is Ending.CANCELLED:
            findings = (self._pruned.pop(number), *outcome.findings)
            outcome = replace(outcome, ending=Ending.DIVERGED, findings=findings, fault=None, detail="")
        outcome = self._health.sorted_outcome(self._ledger[number].plan, outcome, self._ledger.trials)
        earlier = resume.unevaluated(self._ledger[number].plan, self._ledger.trials) if outcome.inherited else None
        self._ledger.end(number, outcome)
        if earlier and earlier.outcome:
            handed_on = resume.not_counted(earlier.outcome, f"it was not evaluated, and trial {number} took it over")
            self._session.correct(earlier.number, replace(handed_on, cost=Cost()))
        self._ledger.annotate_trial(number, self._configs.pop(number))

    def _check(self, number: int) -> None:
        trial, session = self._ledger[number], self._session
        assert trial.outcome is not None
        self._health.require_working_machines(trial, trial.outcome)
        self._health.require_readable_log(trial, trial.outcome, self._ledger.trials)
        self._require_working_command(at_the_end=False)
        session.warn(*self._health.idle_patterns(self._ledger.trials))

    def _require_working_command(self, *, at_the_end: bool) -> None:
        crashes = blameless_crashes(self._ledger.trials, at_the_end=at_the_end)
        for trial in crashes:
            assert trial.outcome is not None
            self._session.correct(trial.number, resume.not_counted(trial.outcome, trial.outcome.detail))
        if crashes:
            raise self._health.broken("the training command fails whatever the recipe", crashes[-1])
