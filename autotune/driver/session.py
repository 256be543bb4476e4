"""One driver's hold on a run folder: the ledger, the manifest and the files that users read."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from autotune import search, worker
from autotune.driver import resume
from autotune.driver.options import Options
from autotune.report.export import export
from autotune.report.html import page
from autotune.report.live import View
from autotune.report.result import result_of
from autotune.study import storage
from autotune.study.ledger import Ledger, create_study
from autotune.study.manifest import Manifest, load_manifest
from autotune.target import Target
from autotune.values.errors import BadInputError
from autotune.values.layout import FORMAT, RunFolder
from autotune.values.moves import Verdict
from autotune.values.problem import Problem
from autotune.values.recipe import Recipe
from autotune.values.snapshot import Snapshot
from autotune.values.stored import write_atomically
from autotune.values.trial import Ending, Fault, History, Outcome


class Session:
    """Opening one needs the folder's lock."""

    def __init__(self, target: Target, folder: RunFolder, options: Options, view: View, *, comparable: bool) -> None:
        """`comparable`: whether a step here means what it does on the reference's curves."""
        self.target, self.folder, self._view, self.comparable = target, folder, view, comparable
        if folder.manifest.exists():
            before = load_manifest(folder)
            opened = storage.storage_for(folder, before, options.storage)
        else:
            _require_no_other_study(folder)
            if list(folder.path.iterdir()) == [folder.lock]:  # it is ours alone, and often inside the user's repo
                write_atomically(folder.gitignore, "*\n")
            opened = storage.open_storage(folder, options.storage)
            before = _new_manifest(target, options, storage.unused_name(opened, target.name))
            before.save(folder)
        if not folder.trial(0).path.parent.exists():  # the first driver may have died before making the study
            create_study(opened, before.study_name)
        seed = before.problem.seed if options.seed is None else options.seed
        problem = target.problem(seed, options.parallel or before.problem.parallel)
        self.manifest = replace(before, name=target.name, problem=problem, tried=target.tried, verdict=None)
        self.ledger = Ledger(opened, folder, self.manifest)
        worker.sweep(folder.path)
        resume.require_same_job(target, before.identity, self.ledger.trials, folder)
        folder.result.unlink(missing_ok=True)
        self.settle_unended()
        self._carry_over(edited=bool(resume.edits_to_training(target, before.identity)))
        self.amend(identity=resume.identity_of(target), warnings=())

    @property
    def problem(self) -> Problem:
        """As the search sees it."""
        problem = self.manifest.problem
        return problem if self.comparable else replace(problem, reference=replace(problem.reference, curves=()))

    @property
    def history(self) -> History:
        return self.manifest.tried + self.ledger.trials

    def snapshot(self, *, live: bool = True) -> Snapshot:
        return self.manifest.snapshot(self.folder, self.ledger.trials, live=live, progress=())

    def amend(self, **changes: Any) -> None:
        self.manifest = replace(self.manifest, **changes)
        self.manifest.save(self.folder)

    def warn(self, *warnings: str) -> None:
        new = tuple(dict.fromkeys(warning for warning in warnings if warning not in self.manifest.warnings))
        for warning in new:
            self._view.say(f"warning: {warning}")
        if new:
            self.amend(warnings=self.manifest.warnings + new)

    def correct(self, number: int, outcome: Outcome) -> None:
        self.ledger.correct(number, outcome)
        self.amend(corrections={**self.manifest.corrections, number: outcome})

    def settle_unended(self) -> None:
        """For trials whose processes are gone but whose ending no driver heard."""
        for trial in self.ledger.trials:
            if trial.outcome is None:
                self.ledger.end(trial.number, resume.left_by_last_driver(self.folder.trial(trial.number), self.target))

    def _carry_over(self, *, edited: bool) -> None:
        ended = [(trial.number, trial.outcome) for trial in self.ledger.trials if trial.outcome]
        scored = any(outcome.metric is not None for _, outcome in ended)
        for number, outcome in ended:
            if outcome.is_unread and not scored:
                self.correct(number, resume.rescored(outcome, self.folder.trial(number), self.target))
            elif edited and (outcome.ending is Ending.INVALID or outcome.fault is Fault.EVALUATION):
                self.correct(number, resume.not_counted(outcome, "it failed before the target was edited"))

    def publish(self) -> None:
        """Bring best.yaml and the view up to date with the history."""
        self._export(search.leader(self.problem, self.history))
        self._view.update(self.snapshot())

    def _export(self, recipe: Recipe | None) -> None:
        exported = None if recipe is None else export(self.target, recipe)
        if exported is None:
            self.folder.best.unlink(missing_ok=True)
        elif exported != self.manifest.export or not self.folder.best.exists():
            write_atomically(self.folder.best, exported.best)
        if exported != self.manifest.export:
            self.amend(export=exported)

    def finish(self, verdict: Verdict) -> Snapshot:
        self._export(None if verdict.kind == "not-recovered" else verdict.recipe)
        self.amend(verdict=verdict)
        snapshot = self.write_report()
        write_atomically(self.folder.result, result_of(snapshot, verdict).to_json())
        return snapshot

    def write_report(self) -> Snapshot:
        snapshot = self.snapshot(live=False)
        self.ledger.annotate_study(snapshot)
        write_atomically(self.folder.report, page(snapshot))
        return snapshot


def _require_no_other_study(folder: RunFolder) -> None:
    if any(path.exists() for path in (folder.trial(0).path.parent, folder.best, folder.result, folder.report)):
        raise BadInputError(
            f"{folder.path} holds files that a study would overwrite, but no {folder.manifest.name}. "
            "Choose another --out, or restore that file to resume."
        )


def _new_manifest(target: Target, options: Options, study_name: str) -> Manifest:
    return Manifest(
        format=FORMAT,
        name=target.name,
        study_name=study_name,
        storage=storage.without_password(options.storage) if options.storage else None,
        identity=resume.identity_of(target),
        problem=target.problem(options.seed or 0, 1),
    )
