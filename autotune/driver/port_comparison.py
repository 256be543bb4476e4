"""`reference.record`: the comparison before the first trial, on a node and cards such as a trial would get."""

from __future__ import annotations

import shutil
from dataclasses import replace

from autotune import compare
from autotune.core.spec import Ended
from autotune.core.trial import Outcome
from autotune.driver.session import StudySession
from autotune.engines import Engine
from autotune.target import Target, render_baseline

_NUMBER = -1  # of no trial


def recording_of(target: Target) -> str | None:
    """Its digest. A bad file is refused."""
    path = target.reference_setup.record
    return None if path is None else compare.digest_of(path)


def forget_other_than(recording: str | None, session: StudySession) -> None:
    if recording != session.manifest.recording:
        session.amend(recording=recording, comparison=None)


def is_due(session: StudySession) -> bool:
    return session.manifest.recording is not None and session.manifest.comparison is None


def run(session: StudySession, engine: Engine) -> None:
    """A comparison that fails is a warning: the study does not need it."""
    recording, folder = session.target.reference_setup.record, session.folder.comparison
    assert recording
    shutil.rmtree(folder.path, ignore_errors=True)
    session.view.say(f"comparing the port with {recording.name}")
    spec = render_baseline(session.target, _NUMBER, folder)
    request = compare.replay_request(recording, folder.replay.absolute()) | {"exits": True}
    no_curves = replace(spec.reference, curves=())  # no update is applied, so the loss would trail any
    launch = replace(spec.launch, replay=request, attach=None, evaluation=None)
    engine.start(replace(spec, launch=launch, reference=no_curves))
    outcome = _outcome(engine)
    if folder.replay.exists():
        found = compare.findings_of(compare.read_recording(recording), folder.replay)
        session.amend(comparison=found)
        for line in found.lines():
            session.view.say(line)
    else:
        why = outcome.detail if outcome.fault else "its first training step was not replayed"
        session.warn(f"the port was not compared with reference.record: {why}. See {folder.log}")


def _outcome(engine: Engine) -> Outcome:
    while True:
        for message in engine.poll(1.0):
            if isinstance(message, Ended):
                return message.outcome
