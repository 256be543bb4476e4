"""A study from start to verdict, or the plan of one."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from dataclasses import replace

from autotune import audit, check, engines, search, worker
from autotune.core.decisions import Verdict
from autotune.core.errors import AutotuneError, BrokenSetupError
from autotune.core.findings import GLOBAL_BATCH, Mismatch
from autotune.core.problem import Problem
from autotune.core.secrets import redact
from autotune.core.snapshot import Snapshot
from autotune.core.trial import TRAINED, History
from autotune.driver import cost, machines, port_comparison, resume
from autotune.driver.loop import Loop
from autotune.driver.options import Options
from autotune.driver.session import StudySession, new_manifest, open_session, searched_problem
from autotune.report import wording
from autotune.report.live import View
from autotune.study import read_snapshot
from autotune.study.manifest import load_manifest
from autotune.study.storage import storage_faults
from autotune.target import Target


def run_study(target: Target, options: Options, view: View) -> Snapshot:
    target = replace(target, cures=check.cures(target))
    mismatches, recording = check.compare(target), port_comparison.recording_of(target)
    with open_session(target, options, view, comparable=_is_comparable(mismatches)) as session:
        for notice in cost.long_study_notice(target, session.problem, session.history):
            view.say(notice)
        done = len(session.store.trials)
        resumed = f", resuming after {wording.count(done, 'trial')}" if done else ""
        view.say(f"{target.name}: looking for {wording.goal(target.reference)}{resumed}")
        session.warn(*_warnings(target, mismatches, session.problem, session.facts()))
        port_comparison.forget_other_than(recording, session)
        session.publish()
        move = search.next_move(session.problem, session.history)
        if isinstance(move, Verdict) and _has_trained(session.store.trials) and not port_comparison.is_due(session):
            return session.finish(move)  # judged from the history alone, so no engine starts
        try:
            return session.finish(_search(session, options, view))
        except (KeyboardInterrupt, AutotuneError):
            # The engine has closed. If the disk or the database is what failed, the next driver does this.
            with suppress(BrokenSetupError), storage_faults(session.folder):
                session.settle_unended()
                session.publish()
                session.write_report()
            raise


def _search(session: StudySession, options: Options, view: View) -> Verdict:
    resources = options.declared_resources(session.target)
    with ExitStack() as stack:
        stack.callback(lambda: session.warn(*worker.restore(session.folder.backups)))  # once every trial has ended
        engine = stack.enter_context(engines.open_engine(options.engine, address=options.address, resources=resources))
        slots = machines.fit_parallel(session, engine, options.parallel)
        if slots < (options.parallel or 0) and not session.target.shared_outputs:
            view.say(f"--parallel {options.parallel}: the machines have room for {slots} at once")
        machines.require_usable(session, machines.inspect_nodes(session, engine))
        session.observe()
        if port_comparison.is_due(session):
            port_comparison.run(session, engine)
        verdict = Loop(session, engine, view, options.parallel).run()
        with suppress(BrokenSetupError):  # a cluster that has gone by now must not cost the verdict
            machines.inspect_nodes(session, engine)
        return verdict


def _is_comparable(mismatches: tuple[Mismatch, ...]) -> bool:
    return all(mismatch.kind != GLOBAL_BATCH for mismatch in mismatches)


def _has_trained(history: History) -> bool:
    return any(trial.outcome and trial.outcome.ending in TRAINED for trial in history)


def _warnings(target: Target, mismatches: tuple[Mismatch, ...], problem: Problem, facts: audit.Facts) -> list[str]:
    evidence = (mismatch.evidence for mismatch in mismatches)
    return [
        *target.notes,
        *evidence,
        *check.cautions(target),
        *audit.warnings(facts),
        *search.warnings(problem, facts.history),
    ]


def outline_study(target: Target, options: Options) -> dict[str, list[str]]:
    """The plan and the warnings. Writes nothing and starts nothing."""
    target = replace(target, cures=check.cures(target))
    folder, mismatches = options.folder(target), check.compare(target)
    port_comparison.recording_of(target)
    before = new_manifest(target, options)
    stored: History = ()
    if folder.manifest.exists():
        before = load_manifest(folder)
        stored = tuple(trial for trial in read_snapshot(folder.path, options.storage).history if trial.number >= 0)
    facts = resume.reconcile(before, stored, target, options, folder).facts
    problem = searched_problem(facts, comparable=_is_comparable(mismatches))
    return {
        "plan": [
            *cost.long_study_notice(target, problem, facts.history),
            *search.outline(problem, facts.history, run_hours=cost.logged_run_hours(target)),
        ],
        "warnings": [redact(text, target.secrets) for text in _warnings(target, mismatches, problem, facts)],
    }
