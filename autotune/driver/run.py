"""A study from start to verdict, or the plan of one."""

from __future__ import annotations

import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace

from autotune import audit, check, compare, engines, search
from autotune.core.decisions import Verdict
from autotune.core.errors import AutotuneError, BrokenSetupError
from autotune.core.findings import GLOBAL_BATCH, Mismatch
from autotune.core.problem import Problem
from autotune.core.secrets import redact
from autotune.core.snapshot import Snapshot
from autotune.core.spec import MASKS, Ended, NodeFacts, ReplaySpec
from autotune.core.trial import TRAINED, History
from autotune.driver import cost, resume
from autotune.driver.loop import Loop, fit_parallel
from autotune.driver.options import Options, chooses_cards
from autotune.driver.session import StudySession, closed_to, new_manifest, open_session, searched_problem
from autotune.engines import Engine
from autotune.engines.devices import this_machine
from autotune.report import wording
from autotune.report.live import View
from autotune.study import read_snapshot
from autotune.study.manifest import load_manifest
from autotune.study.storage import storage_faults
from autotune.target import Target, render_baseline
from autotune.worker.protection import restore


def run_study(target: Target, options: Options, view: View) -> Snapshot:
    target = resume.with_cards(target, options)
    target = replace(target, cures=check.cures(target))
    mismatches, recording = check.compare(target), _recording_of(target)
    with open_session(target, options, view, comparable=_is_comparable(mismatches)) as session:
        for notice in _notices(target, session.problem, session.history):
            view.say(notice)
        done = len(session.store.trials)
        resumed = f", resuming after {wording.count(done, 'trial')}" if done else ""
        view.say(f"{target.name}: looking for {wording.goal(target.reference)}{resumed}")
        session.warn(*_warnings(target, mismatches, session.problem, session.facts()))
        if recording != session.manifest.recording:
            session.amend(recording=recording, comparison=None)
        session.publish()
        move = search.next_move(session.problem, session.history)
        has_trained = any(trial.outcome and trial.outcome.ending in TRAINED for trial in session.store.trials)
        if isinstance(move, Verdict) and has_trained and not session.manifest.is_comparison_due:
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
        stack.callback(lambda: session.warn(*restore(session.folder.backups)))  # once every trial has ended
        engine = stack.enter_context(engines.open_engine(options.engine, address=options.address, resources=resources))
        slots = fit_parallel(session, engine, options.parallel)
        if slots < (options.parallel or 0) and not session.target.shared_outputs:
            view.say(f"--parallel {options.parallel}: the machines have room for {slots} at once")
        _require_usable(session, _inspect_nodes(session, engine))
        session.observe()
        if session.manifest.is_comparison_due:
            _compare_port(session, engine)
        verdict = Loop(session, engine, view, options.parallel).run()
        with suppress(BrokenSetupError):  # a cluster that has gone by now must not cost the verdict
            _inspect_nodes(session, engine)
        return verdict


def _is_comparable(mismatches: tuple[Mismatch, ...]) -> bool:
    return all(mismatch.kind != GLOBAL_BATCH for mismatch in mismatches)


def _notices(target: Target, problem: Problem, history: History) -> list[str]:
    notices, request = cost.long_study_notice(target, problem, history), target.request
    if not chooses_cards(target) and (request.device in MASKS or this_machine().resources.keys() & MASKS):
        notices.append(f"trial.resources is not given, so each trial gets {request.devices:g} {request.device}.")
    return notices


def _warnings(target: Target, mismatches: tuple[Mismatch, ...], problem: Problem, facts: audit.Facts) -> list[str]:
    of_target = [*target.notes, *(mismatch.evidence for mismatch in mismatches), *check.cautions(target)]
    return [*of_target, *audit.warnings(facts), *search.warnings(problem, facts.history)]


def outline_study(target: Target, options: Options) -> dict[str, list[str]]:
    """The plan and the warnings. Writes nothing and starts nothing."""
    target = resume.with_cards(target, replace(options, address=None))  # This machine stands in for a cluster.
    target = replace(target, cures=check.cures(target))
    folder, mismatches = options.folder(target), check.compare(target)
    _recording_of(target)
    before = new_manifest(target, options)
    stored: History = ()
    if folder.manifest.exists():
        before = load_manifest(folder)
        stored = tuple(trial for trial in read_snapshot(folder.path, options.storage).history if trial.number >= 0)
    facts = resume.reconcile(before, stored, target, options, folder).facts
    problem = searched_problem(facts, comparable=_is_comparable(mismatches))
    outline = search.outline(problem, facts.history, run_hours=cost.logged_run_hours(target))
    return {
        "plan": [*_notices(target, problem, facts.history), *outline],
        "warnings": [redact(text, target.secrets) for text in _warnings(target, mismatches, problem, facts)],
    }


def _inspect_nodes(session: StudySession, engine: Engine) -> tuple[NodeFacts, ...]:
    """Asks each node what it has. It records their versions, and warns of any that change during the study."""
    nodes = engine.inspect(render_baseline(session.target, 0, session.folder.trial(0)).launch)
    first = {node.name: node for node in session.manifest.nodes}
    for node in nodes:
        before = first.setdefault(node.name, node).versions
        session.warn(
            *(
                f"{what} on {node.name} changed during the study, from {before[what]} to {version}"
                for what, version in node.versions.items()
                # An uncommitted edit may be to the target file. The audit notices one to the job's code.
                if before.get(what, version).removesuffix("-dirty") != version.removesuffix("-dirty")
            )
        )
    session.amend(nodes=tuple(first.values()))
    return nodes


def _require_usable(session: StudySession, nodes: tuple[NodeFacts, ...]) -> None:
    needs = session.target.request.resources
    large_enough = [node for node in nodes if all(node.resources.get(kind, 0) >= n for kind, n in needs.items())]
    problems = [f"{node.name}: {problem}" for node in large_enough for problem in node.problems]
    if large_enough and all(node.problems for node in large_enough):
        raise BrokenSetupError("\n  ".join([f"{session.target.path}: no node can run the trial.", *problems]))
    session.warn(*problems, *(f"{node.name}: {warning}" for node in large_enough for warning in node.warnings))


def _recording_of(target: Target) -> str | None:
    """The digest of `reference.record`. A bad file is refused."""
    return compare.digest_of(target.record) if target.record else None


def _compare_port(session: StudySession, engine: Engine) -> None:
    """Runs on a node and cards such as a trial would get. A failure is a warning, as the study does not need it."""
    target, folder = session.target, session.folder.comparison
    assert target.record
    shutil.rmtree(folder.path, ignore_errors=True)
    session.view.say(f"comparing the port with {target.record.name}")
    baseline = render_baseline(target, 0, folder)
    launch = replace(baseline.launch, closed_to=closed_to(target, session.folder))
    request = compare.replay_request(target.record, folder.replay.absolute()) | {"exits": True}
    engine.start(ReplaySpec(launch, baseline.stop, request))
    while not (endings := [news.outcome for news in engine.poll(1.0) if isinstance(news, Ended)]):
        pass
    if folder.replay.exists():
        found = compare.findings_of(compare.read_recording(target.record), folder.replay)
        session.amend(comparison=found)
        for line in found.lines():
            session.view.say(line)
    else:
        why = endings[0].detail or "its first training step was not replayed"
        session.warn(f"the port was not compared with reference.record: {why}. See {folder.log}")
