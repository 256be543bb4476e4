"""When to probe, and the ranking that the probed batches add up to."""

from __future__ import annotations

import math
import os
import random
import warnings
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, Iterator

import numpy as np

from autotune_kit import _events
from autotune_kit._blame import Suspect, blame, suggest_scale
from autotune_kit._settings import Settings
from autotune_kit._trace import Subject, Trace

FIRST_STEPS = 4


def is_asked_for() -> bool:
    """On every rank alike, since a forward pass may hold collective operations."""
    return os.environ.get("AUTOTUNE_PROBE") == "1"


@contextmanager
def host_random_state_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Probe:
    def __init__(self, subject: Subject, settings: Settings) -> None:
        self._subject, self._settings = subject, settings
        self._suspects: dict[str, Suspect] = {}
        self._called: set[str] = set()
        self._scale = math.inf
        self._broken = False

    def before(self, step: int, batch: Any) -> None:
        """The first steps, then each power of two: some faults appear only as the weights grow."""
        if step <= FIRST_STEPS or step & (step - 1) == 0:
            self.examine(step, batch)

    def examine(self, step: int, batch: Any) -> None:
        if self._broken:
            return
        try:
            with _events.clock.stopped():
                self._compare(step, batch)
        except Exception as error:  # such as no memory for an fp32 pass, which must not cost the user a trial
            self._broken = True
            warnings.warn(f"autotune_kit: the probe stops, and training goes on: {error!r}", stacklevel=2)
        _events.write({"probe": self.result()})

    def result(self) -> dict[str, Any]:
        # A module that is never called, such as a list of layers, is no candidate.
        paths = [path for path in self._subject.paths if path in self._called or not self._called]
        nothing = "nothing wrong was seen" if self._called else "it could not be probed"
        suspects = [self._suspects.get(path, Suspect(path, 0.0, nothing)) for path in paths]
        ranking = [asdict(suspect) for suspect in sorted(suspects, key=lambda suspect: -suspect.score)]
        needs_scale = self._settings.half.name == "fp16" and math.isfinite(self._scale)
        return {"ranking": ranking, "loss_scale": self._scale if needs_scale else None}

    def _compare(self, step: int, batch: Any) -> None:
        kind, scaling = self._settings.half, self._settings.scaling
        exact = Trace(self._subject, kind)
        self._subject.run(batch, exact, half=False, scale=1.0)
        self._called.update(path for path, _ in exact.calls)
        if not math.isfinite(exact.loss):
            return  # the weights are already ruined
        suggested = suggest_scale(exact, kind)
        self._scale = min(self._scale, suggested)
        scale = suggested if scaling.window else scaling.start  # a dynamic scale finds its own level
        half = Trace(self._subject, kind, exact, scale)
        self._subject.run(batch, half, half=True, scale=scale)
        for found in blame(half, exact, kind):
            known, score = self._suspects.get(found.name), round(found.score, 3)
            if known is None or score > known.score:
                self._suspects[found.name] = Suspect(found.name, score, f"at step {step}, {found.evidence}")
