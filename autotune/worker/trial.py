"""One job on one node, from its folder and leases to its outcome."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from autotune.core.errors import BrokenSetupError
from autotune.core.files import write_atomically
from autotune.core.layout import TrialFolder
from autotune.core.secrets import redact, secrets_in
from autotune.core.serialize import to_json
from autotune.core.spec import JobSpec, LaunchSpec, Progress, ReplaySpec, TrialSpec
from autotune.core.trial import Ending, Fault, Outcome, Purpose
from autotune.worker import one_off, probing, protection, resumption
from autotune.worker.environment import NodeLaunch
from autotune.worker.evaluation import checkpoints, evaluate
from autotune.worker.failures import Cause, cause_of
from autotune.worker.folder import clean_up, free_gb, prepare
from autotune.worker.outcomes import failed, scored, with_attach_checked
from autotune.worker.placement import Placement, lease_cards, ports_for
from autotune.worker.shared_files import FileWatcher
from autotune.worker.supervised import poll_seconds
from autotune.worker.tails import last_lines
from autotune.worker.training import TrainingWatch

T = TypeVar("T")

_TAIL_LINES = 30
_TAIL_BYTES = 6000


def run_trial(
    spec: JobSpec,
    emit: Callable[[Progress], None],
    cancelled: Callable[[], bool],
    place: Placement = Placement(),  # noqa: B008 (it is frozen)
) -> Outcome:
    """Returns when the trial's last process on this node has gone. A trial's faults are outcomes, not exceptions.

    A trial of several nodes is unscored until `combine` has every node's outcome; `clean_up` is then the caller's.
    """
    folder, alone = TrialFolder(spec.launch.folder, place.node_rank), spec.launch.request.nodes == 1
    try:
        outcome = _NodeJob(spec, emit, cancelled, place).run(folder)
    except OSError as error:
        outcome = failed(cause_of(error))
    except BrokenSetupError as error:
        outcome = failed(Cause(Fault.BUSY, str(error)))
    if alone and isinstance(spec, TrialSpec):
        outcome = scored(spec, with_attach_checked(spec, outcome))
    outcome = _labelled(outcome, spec.launch, folder, place)
    shutil.rmtree(folder.cache, ignore_errors=True)
    if alone:
        # The caller gets the outcome either way, and on a full disk the clean-up makes room for the record.
        with suppress(OSError):
            clean_up(spec, outcome)
        with suppress(OSError):
            write_atomically(folder.outcome, to_json(outcome))
    return outcome


def _labelled(outcome: Outcome, launch: LaunchSpec, folder: TrialFolder, place: Placement) -> Outcome:
    """Adds the node, the devices and, if there is something to explain, the end of the log. No secret is left."""
    secrets = {**launch.secrets, **secrets_in(place.environ or {}, launch.env)}
    unscored = outcome.ending is Ending.FINISHED and outcome.metric is None
    explain = outcome.fault or outcome.unmatched or unscored or outcome.ending in (Ending.DIVERGED, Ending.CANCELLED)
    log = folder.evaluation_log if os.access(folder.evaluation_log, os.F_OK) else folder.log
    return replace(
        outcome,
        cost=replace(outcome.cost, devices=launch.request.devices),
        detail=redact(outcome.detail, secrets),
        findings=tuple(replace(found, evidence=redact(found.evidence, secrets)) for found in outcome.findings),
        log_tail=redact("\n".join(last_lines(log, _TAIL_LINES) if explain else []), secrets)[-_TAIL_BYTES:],
        files=replace(outcome.files, skipped=outcome.files.skipped and redact(outcome.files.skipped, secrets)),
        nodes=(place.node,),
    )


@dataclass(frozen=True)
class _NodeJob:
    spec: JobSpec
    emit: Callable[[Progress], None]
    cancelled: Callable[[], bool]
    place: Placement

    def run(self, folder: TrialFolder) -> Outcome:
        spec, launch, place = self.spec, self.spec.launch, self.place
        floor, device = launch.min_free_gb or 0, launch.request.device
        pause = f"paused until {floor:g} GB of disk are free"
        if floor and not self._await(lambda: free_gb(folder.path) >= floor, pause):
            return Outcome(Ending.CANCELLED)
        prepare(launch, folder)
        shares_a_card = launch.request.resources.get(device, 0) < 1
        locked = replace(place, cards=()) if shares_a_card else place
        cards = self._await(lambda: lease_cards(locked, device), "waiting for cards")
        if not cards:
            return Outcome(Ending.CANCELLED)
        with (
            closing(cards),
            closing(ports_for(place)) as ports,
            protection.holding(launch.backups, launch.inputs) as lock,
        ):
            node = NodeLaunch(launch, place, ports.port, [*cards.descriptors, *ports.descriptors, lock])
            if isinstance(spec, ReplaySpec):
                outcome = one_off.replay(replace(node, attach_request=spec.attach_request), spec.stop, self.cancelled)
            else:
                outcome = self._train_and_evaluate(spec, node)
        if launch.driver_host not in (None, os.uname().nodename):  # the driver cannot reach this node's files
            outcome = replace(outcome, files=replace(outcome.files, restored=tuple(protection.restore(launch.backups))))
        return outcome

    def _await(self, attempt: Callable[[], T], note: str) -> T | None:
        began = time.monotonic()
        while not self.cancelled():
            if result := attempt():
                return result
            if note:
                self.emit(Progress(self.spec.number, note=note))
                note = ""
            time.sleep(poll_seconds(time.monotonic() - began))
        return None

    def _train_and_evaluate(self, spec: TrialSpec, node: NodeLaunch) -> Outcome:
        stale, outcome = checkpoints(node), resumption.take_over(spec, node)
        earlier = None if outcome else resumption.continued(spec, node.folder, node.placeholders)
        if earlier:
            self.emit(Progress(spec.number, steps=spec.steps, note="goes on from its checkpoint"))
        training = replace(node, launch=earlier.launch if earlier else spec.launch).training_command()
        with closing(FileWatcher(spec, training.log)) as watcher:
            if outcome is None:
                watch = TrainingWatch(spec, node, training, watcher, self.emit, earlier.curve if earlier else None)
                outcome = watch.run(self.cancelled)
                outcome = earlier.with_earlier(outcome) if earlier else outcome
            is_scored_here = outcome.ending is Ending.FINISHED and not (
                self.place.node_rank or spec.plan.from_checkpoint
            )
            if spec.launch.evaluation and is_scored_here:
                steps, began = outcome.curve.steps or spec.steps, time.monotonic()
                self.emit(Progress(spec.number, outcome.cost.steps, steps, note="evaluating"))
                outcome = evaluate(node, spec.stop, outcome, stale, self.cancelled)
                seconds = outcome.cost.seconds + time.monotonic() - began
                outcome = replace(outcome, cost=replace(outcome.cost, seconds=seconds))
            outcome = replace(outcome, files=watcher.file_use())
            if outcome.ending is Ending.FINISHED and spec.plan.purpose is Purpose.CONFIRM:
                outcome = replace(outcome, saved=watcher.save_checkpoints(outcome.files.written))
        return probing.with_fix(spec.launch, outcome, training, self.cancelled) if spec.plan.probe else outcome
