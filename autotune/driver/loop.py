"""Keep the engine's slots filled with what the search asks for, until it gives a verdict."""

from __future__ import annotations

import time
from dataclasses import replace

from autotune import audit, check, search
from autotune.core.decisions import Explore, Verdict, Wait
from autotune.core.findings import STOCK_PRUNER, Finding
from autotune.core.secrets import redact
from autotune.core.spec import Ended, Progress
from autotune.core.trial import Ending, Fault, Outcome, Plan, Purpose
from autotune.driver import cost, health, resume
from autotune.driver.session import StudySession, closed_to
from autotune.engines import Engine
from autotune.report.live import View
from autotune.study.sampling import sample
from autotune.target import render_trial

_POLL_SECONDS = 1.0  # also how often we look for trials that were failed in the dashboard
_MOST_WATCHED = 1000  # files


class Loop:
    def __init__(self, session: StudySession, engine: Engine, view: View, parallel: int | None) -> None:
        self._session, self._engine, self._view = session, engine, view
        self._store, self._parallel = session.store, parallel
        self._configs: dict[int, str | None] = {}  # of the running trials
        self._accompanied: set[int] = set()  # the trials that ran beside another at some time
        self._cancelled: set[int] = set()
        self._pruned: dict[int, Finding] = {}
        self._looked_outside = time.monotonic()
        self._has_said_reading = False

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
        slots = fit_parallel(session, self._engine, self._parallel)
        while len(self._configs) < slots:
            move = search.next_move(session.problem, session.history)
            if isinstance(move, Verdict) and not self._configs and not session.has_own_result:
                # The user's `tried` runs cannot show that the command works, so the search is asked without them.
                move = search.next_move(session.problem, self._store.trials)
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
        number = self._store.begin(plan).number
        spec = render_trial(session.target, number, plan, session.folder.trial(number))
        spec = resume.taking_over(spec, resume.earlier_attempts(plan, self._store.trials), session.folder)
        written = (path for t in reversed(self._store.trials) if t.outcome for path in t.outcome.files.written)
        watched = tuple(dict.fromkeys(written))[:_MOST_WATCHED]
        runs_alone = session.manifest.problem.parallel == 1 and not self._configs
        launch = replace(spec.launch, closed_to=closed_to(session.target, session.folder))
        self._engine.start(replace(spec, launch=launch, written_before=watched, runs_alone=runs_alone))
        if self._configs:
            self._accompanied.update((number, *self._configs))
        self._configs[number] = redact(launch.files[launch.config_name], launch.secrets) if launch.config_name else None
        self._store.annotate_trial(number, self._configs[number])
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
                self._cancel(*filter(self._store.was_ended_outside, self._configs))
                self._looked_outside = time.monotonic()
        for news in ended:  # all are stored before any can end the study
            self._record(news.number, news.outcome)
        self._session.observe()
        self._session.publish()
        for news in ended:
            self._check(news.number)

    def _note(self, progress: Progress) -> None:
        self._view.progress(progress)
        if self._session.target.awaits_start:
            self._session.warn_of_unsupported(progress.unsupported)
        number, moved_on = progress.number, self._store.report(progress)
        if not (moved_on and self._session.target.pruner) or number in self._cancelled:
            return
        if self._store[number].plan.purpose is not Purpose.CONFIRM and self._store.is_below_median(number):
            evidence = "Optuna's median pruner: its best loss so far is worse than the finished trials' median"
            self._pruned[number] = Finding(STOCK_PRUNER, progress.step, evidence)
            self._cancel(number)

    def _record(self, number: int, outcome: Outcome) -> None:
        if number in self._pruned and outcome.ending is Ending.CANCELLED:
            findings = (self._pruned.pop(number), *outcome.findings)
            outcome = replace(outcome, ending=Ending.DIVERGED, findings=findings, fault=None, detail="")
        if number in self._accompanied and outcome.files.shared and outcome.ending is not Ending.CANCELLED:
            why = f"it shared {outcome.files.shared[0]} with a trial that ran beside it, so it runs again alone"
            outcome = replace(resume.not_counted(outcome, why), fault=Fault.SHARED_FILE, saved=())
        self._session.warn(*outcome.files.restored)
        outcome = health.attributed(self._store[number].plan, outcome, self._store.trials)
        self._session.end(number, outcome)
        self._store.annotate_trial(number, self._configs.pop(number))

    def _check(self, number: int) -> None:
        trial, session = self._store[number], self._session
        health.require_working_machines(trial, self._store.trials, session.target, session.folder)
        health.require_readable_log(trial, self._store.trials, session.target, session.folder)
        self._require_working_command(at_the_end=False)
        if number == 0 and cost.logged_run_hours(session.target) is None:  # only now is a run's pace known
            for notice in cost.long_study_notice(session.target, session.problem, session.history):
                self._view.say(notice)
        if trial.outcome and trial.outcome.ending is Ending.FINISHED and not self._has_said_reading:
            self._has_said_reading = True  # a run that was ended early may not have shown its metric
            if trial.outcome.reading:
                self._view.say(trial.outcome.reading)
        facts = session.facts()
        session.require_premises(facts)
        session.warn(*health.unused_patterns(self._store.trials, session.target), *audit.warnings(facts))

    def _require_working_command(self, *, at_the_end: bool) -> None:
        failures = health.failures_of_the_setup(self._store.trials, at_the_end=at_the_end)
        for trial in failures:
            assert trial.outcome is not None
            self._session.correct(trial.number, resume.not_counted(trial.outcome, trial.outcome.detail))
        if failures:
            raise health.broken("the training command fails whatever the recipe", failures[-1], self._session.folder)


def fit_parallel(session: StudySession, engine: Engine, wanted: int | None) -> int:
    """The trials to run at once. Nodes come and go, so it is asked before each start."""
    room = engine.capacity(session.target.request)
    slots = 1 if check.fixed_cards(session.target) else min(wanted or room, room)
    if slots > 1 and (shared := _shared_file(session)):
        session.warn(f"trials run one at a time, since they share a file: {shared}. Send it to {{out}} to lift that.")
        slots = 1
    if slots != session.manifest.problem.parallel:
        session.amend(problem=replace(session.manifest.problem, parallel=slots))
    return slots


def _shared_file(session: StudySession) -> str | None:
    if keys := session.target.shared_outputs:
        return f"{keys[0]} lies outside {{out}}"
    path = audit.checkpoint_read_back(session.facts())
    return path and f"the trainer writes and reads {path}"
