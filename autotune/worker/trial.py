"""One trial on one node, from its folder and leases to its outcome."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from autotune.core.errors import BrokenSetupError
from autotune.core.files import write_atomically
from autotune.core.layout import TrialFolder
from autotune.core.placeholders import fill
from autotune.core.secrets import redact, secrets_in
from autotune.core.serialize import to_json
from autotune.core.spec import Progress, TrialSpec
from autotune.core.trial import Ending, Fault, Outcome, Purpose
from autotune.worker import environment, placement, probing, protection
from autotune.worker.evaluation import checkpoints, evaluate, take_over
from autotune.worker.failures import Cause
from autotune.worker.folder import NodeFolder, clean_up, free_gb, prepare, write_script
from autotune.worker.outcomes import failed, scored, with_attach_checked
from autotune.worker.placement import Placement, PortLease
from autotune.worker.resumption import continued
from autotune.worker.shared_files import FileWatcher, saved_checkpoints
from autotune.worker.supervised import Invocation
from autotune.worker.tails import last_lines
from autotune.worker.training import TrainingWatch, cause_of, poll_seconds

T = TypeVar("T")

_TAIL_LINES = 30
_TAIL_BYTES = 6000


def run_trial(
    spec: TrialSpec,
    emit: Callable[[Progress], None],
    cancelled: Callable[[], bool],
    place: Placement = Placement(),  # noqa: B008 (it is frozen)
) -> Outcome:
    """Returns when the trial's last process on this node has gone. A trial's faults are outcomes, not exceptions.

    A trial of several nodes is unscored until `combine` has every node's outcome; `clean_up` is then the caller's.
    """
    trial = _Trial(spec, emit, cancelled, place)
    try:
        outcome = trial.run()
    except OSError as error:
        outcome = failed(cause_of(error))
    except BrokenSetupError as error:
        outcome = failed(Cause(Fault.BUSY, str(error)))
    alone = spec.launch.request.nodes == 1
    outcome = trial.labelled(scored(spec, with_attach_checked(spec, outcome)) if alone else outcome)
    shutil.rmtree(trial.folder.cache, ignore_errors=True)
    if alone:
        # The caller gets the outcome either way, and on a full disk the clean-up makes room for the record.
        with contextlib.suppress(OSError):
            clean_up(spec, outcome)
        with contextlib.suppress(OSError):
            write_atomically(TrialFolder(spec.launch.folder).outcome, to_json(outcome))
    return outcome


class _Trial:
    def __init__(
        self, spec: TrialSpec, emit: Callable[[Progress], None], cancelled: Callable[[], bool], place: Placement
    ) -> None:
        self._spec, self._emit, self._cancelled, self._place = spec, emit, cancelled, place
        self.folder = NodeFolder(spec.launch.folder, place.node_rank)
        self._inherited = environment.inherited(place)
        self._last_log = self.folder.log

    def run(self) -> Outcome:
        spec, place = self._spec, self._place
        floor = spec.launch.min_free_gb
        if floor and not self._await(
            lambda: free_gb(spec.launch.folder) >= floor, f"paused until {floor:g} GB of disk are free"
        ):
            return Outcome(Ending.CANCELLED)
        prepare(spec.launch, self.folder)
        shares_a_card = spec.launch.request.resources.get(spec.launch.request.device, 0) < 1
        locked = replace(place, cards=()) if shares_a_card else place
        cards = self._await(lambda: placement.lease_cards(locked, spec.launch.request.device), "waiting for cards")
        if not cards:
            return Outcome(Ending.CANCELLED)
        with contextlib.closing(cards):
            ports = self._ports()
            if not ports:
                return failed(Cause(Fault.BUSY, f"another trial on {place.node} has port {place.port}"))
            with contextlib.closing(ports), protection.holding(spec.launch.backups, spec.launch.inputs) as backups:
                outcome = self._train_and_evaluate(ports.port, [*cards.descriptors, *ports.descriptors, backups])
        if outcome.ending is Ending.FINISHED and spec.plan.purpose is Purpose.CONFIRM:
            outcome = replace(outcome, saved=saved_checkpoints(spec, outcome.files))
        if spec.launch.driver_host not in (None, os.uname().nodename):  # the driver cannot reach this node's files
            restored = tuple(protection.restore(spec.launch.backups))
            outcome = replace(outcome, files=replace(outcome.files, restored=restored))
        return outcome

    def labelled(self, outcome: Outcome) -> Outcome:
        """With its node, its devices and, if there is something to explain, the end of its log. No secret is left."""
        secrets = {**self._spec.launch.secrets, **secrets_in(self._place.environ or {}, self._spec.launch.env)}
        unscored = outcome.ending is Ending.FINISHED and outcome.metric is None
        stopped = outcome.ending in (Ending.DIVERGED, Ending.CANCELLED)
        explain = outcome.fault or outcome.unmatched or unscored or stopped
        tail = last_lines(self._last_log, _TAIL_LINES) if explain else []
        return replace(
            outcome,
            cost=replace(outcome.cost, devices=self._spec.launch.request.devices),
            detail=redact(outcome.detail, secrets),
            findings=tuple(replace(found, evidence=redact(found.evidence, secrets)) for found in outcome.findings),
            log_tail=redact("\n".join(tail), secrets)[-_TAIL_BYTES:],
            files=replace(outcome.files, skipped=outcome.files.skipped and redact(outcome.files.skipped, secrets)),
            nodes=(self._place.node,),
        )

    def _await(self, attempt: Callable[[], T], note: str) -> T | None:
        began = time.monotonic()
        while not self._cancelled():
            if result := attempt():
                return result
            if note:
                self._emit(Progress(self._spec.number, steps=self._spec.steps, note=note))
                note = ""
            time.sleep(poll_seconds(time.monotonic() - began))
        return None

    def _ports(self) -> PortLease | None:
        place = self._place
        if place.port is None:
            return placement.lease_ports(place.node)
        return placement.join_ports(place.node, place.port) if place.node_rank else PortLease(port=place.port)

    def _train_and_evaluate(self, port: int, leases: list[int]) -> Outcome:
        spec, folder = self._spec, self.folder
        values = environment.placeholders(spec.launch, self._place, port)
        stale = checkpoints(spec, values)

        def command(spec: TrialSpec, argv: list[str], script: Path, log: Path) -> Invocation:
            ours = environment.variables(spec.launch, self._place, port, self._inherited)
            env = {**self._inherited, **ours, "PWD": str(spec.launch.workdir)}
            secrets = {**spec.launch.secrets, **secrets_in(os.environ, env)}
            write_script(script, argv, spec.launch.workdir, ours, secrets, folder.cache)
            self._last_log = log
            return Invocation(argv, spec.launch.workdir, env, log, spec.launch.backups, leases, spec.launch.secrets)

        outcome = take_over(spec, values)
        earlier = None if outcome else continued(spec, folder, values)
        job = earlier.spec if earlier else spec
        if earlier:
            self._emit(Progress(spec.number, steps=spec.steps, note="goes on from its checkpoint"))
        training = command(job, [fill(word, values) for word in job.launch.argv], folder.command, folder.log)
        with contextlib.closing(FileWatcher(spec, folder.log)) as watcher:
            if outcome is None:
                trainer = TrainingWatch(job, folder, training, values, self._emit, earlier.curve if earlier else None)
                outcome = trainer.run(watcher, self._cancelled)
                outcome = earlier.with_earlier(outcome) if earlier else outcome
            is_scored_here = outcome.ending is Ending.FINISHED and not (folder.node_rank or spec.plan.from_checkpoint)
            if spec.launch.evaluation and is_scored_here:
                self._emit(
                    Progress(spec.number, outcome.cost.steps, outcome.curve.steps or spec.steps, note="evaluating")
                )
                evaluation = partial(command, spec, script=folder.evaluation_command, log=folder.evaluation_log)
                began = time.monotonic()
                outcome = evaluate(spec, outcome, values, stale, evaluation, self._cancelled)
                outcome = replace(
                    outcome, cost=replace(outcome.cost, seconds=outcome.cost.seconds + time.monotonic() - began)
                )
            outcome = replace(outcome, files=watcher.file_use())
        return probing.with_fix(spec.launch, outcome, training, self._cancelled) if spec.plan.probe else outcome
