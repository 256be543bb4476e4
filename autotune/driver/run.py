"""A study from start to verdict, or the plan of one."""

from __future__ import annotations

from contextlib import suppress

from autotune import engines, preflight, search
from autotune.driver import machines, resume
from autotune.driver.loop import Loop
from autotune.driver.options import Options
from autotune.driver.session import Session
from autotune.report import wording
from autotune.report.live import View
from autotune.study import read_snapshot
from autotune.study.lock import sole_driver
from autotune.study.manifest import load_manifest
from autotune.study.storage import storage_faults
from autotune.target import Target
from autotune.values.errors import AutotuneError, BrokenSetupError
from autotune.values.findings import GLOBAL_BATCH, Mismatch
from autotune.values.moves import Verdict
from autotune.values.problem import Problem
from autotune.values.snapshot import Snapshot
from autotune.values.trial import TRAINED, History


def run_study(target: Target, options: Options, view: View) -> Snapshot:
    mismatches, folder = preflight.compare(target), options.folder(target)
    with storage_faults(folder), sole_driver(folder):
        comparable = all(mismatch.kind != GLOBAL_BATCH for mismatch in mismatches)
        session = Session(target, folder, options, view, comparable=comparable)
        done = len(session.ledger.trials)
        resumed = f", resuming after {wording.count(done, 'trial')}" if done else ""
        view.say(f"{target.name}: looking for {wording.goal(target.reference)}{resumed}")
        session.warn(*_warnings(target, mismatches, session.problem, session.history))
        session.publish()
        move = search.next_move(session.problem, session.history)
        if isinstance(move, Verdict) and _has_trained(session.history):
            return session.finish(move)  # judged from the history alone, so no engine starts
        try:
            return session.finish(_search(session, options, view))
        except (KeyboardInterrupt, AutotuneError):
            # The engine has closed. If the disk or the database is what failed, the next driver does this.
            with suppress(BrokenSetupError), storage_faults(folder):
                session.settle_unended()
                session.publish()
                session.write_report()
            raise


def _search(session: Session, options: Options, view: View) -> Verdict:
    resources = options.declared_resources(session.target)
    with engines.open_engine(options.engine, address=options.address, resources=resources) as engine:
        slots = machines.fit_parallel(session, engine, options.parallel)
        if slots < (options.parallel or 0):
            view.say(f"--parallel {options.parallel}: the machines have room for {slots} at once")
        machines.require_usable(session, machines.inspect_nodes(session, engine))
        verdict = Loop(session, engine, view, options.parallel).run()
        with suppress(BrokenSetupError):  # a cluster that has gone by now must not cost the verdict
            machines.inspect_nodes(session, engine)
        return verdict


def _has_trained(history: History) -> bool:
    return any(trial.outcome and trial.outcome.ending in TRAINED for trial in history)


def _warnings(target: Target, mismatches: tuple[Mismatch, ...], problem: Problem, history: History) -> list[str]:
    evidence = (mismatch.evidence for mismatch in mismatches)
    return [*target.notes, *evidence, *preflight.cautions(target), *search.warnings(problem, history)]


def _logged_run_hours(target: Target) -> float | None:
    """A full run's wall time by the user's own logs: the port's if there is one, else the reference's."""
    curves = [*(trial.outcome.curve for trial in target.tried if trial.outcome), *target.reference.curves]
    pace = next((curve.step_seconds for curve in curves if curve.step_seconds), None)
    lengths = (target.steps, *(curve.steps for curve in curves), *(c.last_step for c in target.reference.curves))
    steps = next(filter(None, lengths), None)
    return pace * steps / 3600 if pace and steps else None


def outline_study(target: Target, options: Options) -> dict[str, list[str]]:
    """The plan and the warnings. Writes nothing and starts nothing."""
    folder, history = options.folder(target), target.tried
    if folder.manifest.exists():
        trials = tuple(trial for trial in read_snapshot(folder.path, options.storage).history if trial.number >= 0)
        resume.require_same_job(target, load_manifest(folder).identity, trials, folder)
        history += tuple(trial for trial in trials if trial.outcome)
    problem = target.problem(options.seed or 0, options.parallel or 1)
    return {
        "plan": list(search.outline(problem, history, run_hours=_logged_run_hours(target))),
        "warnings": _warnings(target, preflight.compare(target), problem, history),
    }
