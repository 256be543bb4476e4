"""One driver's hold on a run folder: the store, the manifest and the files that users read."""

from __future__ import annotations

import filecmp
import hashlib
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune import audit, search
from autotune.core.comparison import with_comparison
from autotune.core.decisions import Verdict
from autotune.core.errors import BadInputError
from autotune.core.files import write_atomically
from autotune.core.layout import FORMAT, RunFolder
from autotune.core.problem import Problem
from autotune.core.recipe import Recipe
from autotune.core.secrets import redact
from autotune.core.snapshot import Snapshot
from autotune.core.trial import TRAINED, Ending, History, Outcome
from autotune.driver import resume, settings_seen
from autotune.driver.options import Options
from autotune.export import best_text, build_export
from autotune.report.html import page
from autotune.report.live import View
from autotune.report.result import result_of
from autotune.study import storage
from autotune.study.manifest import Manifest, load_manifest, sole_driver
from autotune.study.trial_store import TrialStore, create_study
from autotune.target import Target, load_target, with_observed
from autotune.target.fingerprint import fingerprint
from autotune.target.source_files import code_digests
from autotune.target.spaces import on_nodes
from autotune.worker import sweep
from autotune.worker.protection import restore


@contextmanager
def open_session(target: Target, options: Options, view: View, *, comparable: bool) -> Iterator[StudySession]:
    """Takes the folder's lock. A study that exists is changed only once it is known that it can go on."""
    folder = options.folder(target)
    if not folder.manifest.exists():  # a mistake must leave no folder behind
        audit.require_premises(resume.facts_of(target, new_manifest(target, options), (), {}), target.path)
    with storage.storage_faults(folder), sole_driver(folder), ExitStack() as stack:
        _make_private(target, folder)
        if folder.manifest.exists():
            before = load_manifest(folder)
            opened = storage.storage_for(folder, before, options.storage)
            stack.callback(storage.close, opened)
        else:
            _claim(folder)
            opened = storage.open_storage(folder, options.storage)
            stack.callback(storage.close, opened)
            before = replace(new_manifest(target, options), study_name=storage.unused_name(opened, target.name))
            before.save(folder)
        if not folder.trials.exists():  # the first driver may have died before making the study
            create_study(opened, before.study_name)
        store = TrialStore(opened, folder, before)
        sweep(folder.path)
        if restored := restore(folder.backups):  # the last driver was killed along with its trials
            target = replace(resume.with_cards(load_target(target.path), options), cures=target.cures)
        _keep_reference_logs(target, folder, store.trials)
        resumed = resume.reconcile(before, store.trials, target, options, folder)
        session = StudySession(resumed.target, folder, resumed.manifest, store, view, comparable)
        session.take_up(resumed.corrections)
        session.warn(*restored)
        yield session


@dataclass
class StudySession:
    target: Target
    folder: RunFolder
    manifest: Manifest
    store: TrialStore
    view: View
    comparable: bool  # whether a step here means what it does on the reference's curves

    @property
    def problem(self) -> Problem:
        return searched_problem(self.facts(), comparable=self.comparable)

    def facts(self) -> audit.Facts:
        """The audit's facts, with the job's code as it was at the start, so that an edit cancels no running trial."""
        return resume.facts_of(self.target, self.manifest, self.store.trials, self.manifest.code)

    def require_premises(self, facts: audit.Facts) -> None:
        try:
            audit.require_premises(facts, self.target.path)
        except BadInputError as error:
            self.amend(broken_premise=redact(str(error), self.target.secrets))
            raise

    def audited(self, verdict: Verdict) -> Verdict:
        facts = resume.facts_of(self.target, self.manifest, self.store.trials, code_digests(self.target))
        unreached, doubted = settings_seen.unreached_and_doubted(self.target, self.folder, self.store.trials)
        facts = replace(facts, unreached=unreached, doubted=doubted)
        self.warn(*audit.warnings(facts))
        return audit.audited(facts, verdict)

    @property
    def history(self) -> History:
        return self.manifest.tried + self.store.trials

    @property
    def has_own_result(self) -> bool:
        return any(t.outcome and t.outcome.ending in (*TRAINED, Ending.INVALID) for t in self.store.trials)

    def snapshot(self, *, live: bool = True) -> Snapshot:
        return self.manifest.snapshot(self.folder, self.store.trials, live=live, progress=())

    def amend(self, **changes: Any) -> None:
        self.manifest = replace(self.manifest, **changes)
        self.manifest.save(self.folder)

    def warn(self, *warnings: str) -> None:
        masked = (redact(warning, self.target.secrets) for warning in warnings)
        new = tuple(dict.fromkeys(warning for warning in masked if warning not in self.manifest.warnings))
        for warning in new:
            self.view.say(f"warning: {warning}")
        if new:
            self.amend(warnings=self.manifest.warnings + new)

    def observe(self) -> None:
        """Takes up what attach has seen of the script."""
        target = on_nodes(with_observed(self.target, self.store.trials), self.manifest.nodes)
        before = self.manifest.problem
        if target != self.target:
            self.target, problem = target, target.problem(before.seed, before.parallel)
            self.store.adopt(problem)
            self.amend(problem=problem, tried=tuple(map(problem.normalized, target.tried)))
            self.warn_of_unsupported(target.unsupported)

    def warn_of_unsupported(self, reasons: Mapping[str, str]) -> None:
        for reason in dict.fromkeys(reasons.values()):
            if knobs := [knob for knob in self.target.wiring.in_process if reasons.get(knob) == reason]:
                self.warn(f"attach cannot apply {', '.join(knobs)}, so the search goes on without: {reason}")

    def correct(self, number: int, outcome: Outcome) -> None:
        self.store.correct(number, outcome)
        self.amend(corrections={**self.manifest.corrections, number: outcome})

    def end(self, number: int, outcome: Outcome) -> None:
        if taken_over := self._end(number, outcome):
            self.amend(corrections={**self.manifest.corrections, **taken_over})

    def _end(self, number: int, outcome: Outcome) -> dict[int, Outcome]:
        """Returns the corrections that the manifest must store: the attempts whose cost this trial now includes."""
        earlier = resume.earlier_attempts(self.store[number].plan, self.store.trials)
        self.store.end(number, outcome)
        taken_over = dict(resume.taken_over(number, outcome, earlier))
        for attempt in taken_over.items():
            self.store.correct(*attempt)
        return taken_over

    def settle_unended(self) -> None:
        """Stores an outcome for each trial whose processes are gone, but whose ending no driver heard."""
        for trial in self.store.trials:
            if trial.outcome is None:
                self.end(trial.number, resume.left_by_last_driver(self.folder.trial(trial.number), self.target))

    def take_up(self, corrections: Mapping[int, Outcome]) -> None:
        """Stores what `reconcile` decided. The corrections and the target that they follow from are one write."""
        self.folder.result.unlink(missing_ok=True)
        self.folder.report.unlink(missing_ok=True)
        self.store.adopt(self.manifest.problem)
        ended = {number: outcome for number, outcome in corrections.items() if self.store[number].outcome}
        for number, outcome in ended.items():
            self.store.correct(number, outcome)
        for number in sorted(corrections.keys() - ended.keys()):
            ended |= self._end(number, corrections[number])
        self.amend(corrections={**self.manifest.corrections, **ended}, broken_premise=None)
        self.warn_of_unsupported(self.target.unsupported)

    def publish(self) -> None:
        """Bring best.yaml and the view up to date with the history."""
        self._export(None if self.manifest.broken_premise else search.leader(self.problem, self.history))
        self.view.update(snapshot := self.snapshot())
        self.store.annotate_study(snapshot)

    def _export(self, recipe: Recipe | None) -> None:
        exported = None if recipe is None else build_export(self.target, recipe, self.folder.path)
        if exported is None:
            self.folder.best.unlink(missing_ok=True)
        elif exported != self.manifest.export or not self.folder.best.exists():
            config = self.target.config
            write_atomically(self.folder.best, best_text(exported, config.text if config else None))
        if exported != self.manifest.export:
            self.amend(export=exported)

    def finish(self, verdict: Verdict) -> Snapshot:
        self._export(verdict.recipe if verdict.has_answer else None)
        verdict = with_comparison(self.audited(verdict), self.manifest.comparison)
        if chip := self.target.file.trial.emulate:
            verdict = replace(verdict, summary=f"{verdict.summary} This was emulated {chip} arithmetic, not a card.")
        self.amend(verdict=verdict)
        snapshot = self.write_report()
        write_atomically(self.folder.result, result_of(snapshot, verdict).to_json())
        return snapshot

    def write_report(self) -> Snapshot:
        snapshot = self.snapshot(live=False)
        self.store.annotate_study(snapshot)
        write_atomically(self.folder.report, page(snapshot))
        return snapshot


def searched_problem(facts: audit.Facts, *, comparable: bool) -> Problem:
    """The problem as the search sees it. Seeds that change nothing are not worth more runs."""
    problem = facts.problem
    reference = problem.reference if comparable else replace(problem.reference, curves=())
    return replace(problem, reference=reference, has_seed_knob=problem.has_seed_knob and not audit.ignored_seed(facts))


def _claim(folder: RunFolder) -> None:
    if any(path.exists() for path in (folder.trials, folder.best, folder.result, folder.report)):
        raise BadInputError(
            f"{folder.path} holds files that a study would overwrite, but no {folder.manifest.name}. "
            "Choose another --out, or restore that file to resume."
        )
    if list(folder.path.iterdir()) == [folder.lock]:  # it is ours alone, and often inside the user's repo
        write_atomically(folder.gitignore, "*\n")


def new_manifest(target: Target, options: Options) -> Manifest:
    return Manifest(
        format=FORMAT,
        name=target.name,
        study_name=target.name,
        storage=storage.without_password(options.storage) if options.storage else None,
        identity=fingerprint(target),
        problem=target.problem(options.seed or 0, 1),
        tried=target.tried,
    )


def _keep_reference_logs(target: Target, folder: RunFolder, trials: History) -> None:
    """Copies them into the folder. A run of the port, outside any study, may replace one that the trainer writes."""
    written = {path for trial in trials if trial.outcome for path in trial.outcome.files.written}
    for log in filter(Path.is_file, target.reference_logs):
        copy = folder.reference_logs / f"{hashlib.sha256(bytes(log)).hexdigest()[:8]}-{log.name}"
        if copy.exists() and filecmp.cmp(log, copy):
            continue
        if copy.exists() and str(log.resolve()) in written:
            raise BadInputError(
                f"{target.path}: reference.log: {log} has changed since the study began, and the trainer itself "
                f"writes that file. The study's copy is {copy}. Put that back, or name it as reference.log."
            )
        copy.parent.mkdir(exist_ok=True)
        shutil.copy2(log, copy)


def closed_to(target: Target, folder: RunFolder) -> int:
    """The permission bits that the run folder must lack: those of people who cannot read the config or the target."""
    bits, group = 0, folder.path.stat().st_gid
    for file in (target.path.resolve(), *([target.config.path.resolve()] if target.config else [])):
        for path in (file, *(parent for parent in file.parents if not folder.path.is_relative_to(parent))):
            status, needed = path.stat(), stat.S_IROTH if path == file else stat.S_IXOTH
            if not status.st_mode & needed:
                is_open_to_group = status.st_mode & needed << 3 and status.st_gid == group
                bits |= stat.S_IRWXO if is_open_to_group else stat.S_IRWXO | stat.S_IRWXG
    return bits


def _make_private(target: Target, folder: RunFolder) -> None:
    mode, bits = stat.S_IMODE(folder.path.stat().st_mode), closed_to(target, folder)
    if not mode & bits:
        return
    if not (folder.manifest.exists() or list(folder.path.iterdir()) == [folder.lock]):
        raise BadInputError(
            f"--out {folder.path} holds other files, and more people can read it than can read your config or target "
            "file. Choose a new folder."
        )
    folder.path.chmod(mode & ~bits)
