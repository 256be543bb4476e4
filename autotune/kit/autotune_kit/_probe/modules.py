"""The ranking that the probed batches add up to."""

from __future__ import annotations

import math
import random
import warnings
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, Iterable, Iterator

import numpy as np

from autotune_kit import _events
from autotune_kit._blame import FAULT, REMARK, Suspect, blame, gradient_error, suggest_scale
from autotune_kit._settings import DYNAMIC_START, Half, Scaling
from autotune_kit._trace import MENDED, Subject, Trace

HARMFUL_GRADIENT_ERROR = 0.05


@contextmanager
def host_random_state_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Probe:
    def __init__(self, subject: Subject, half: Half, scaling: Scaling) -> None:
        self._subject, self._half, self._scaling = subject, half, scaling
        self._ranked: dict[str, Suspect] = {}
        self._despite_scale: dict[str, Suspect] = {}  # what a better loss scale would not cure
        self._called: set[str] = set()
        self._scale = math.inf
        self._scale_evidence: str | None = None
        self._is_scale_too_large = False
        self._step = 0  # the latest that was compared
        self._failure: str | None = None

    def examine(self, step: int, batch: Any) -> None:
        if self._failure:
            return
        try:
            with _events.clock.stopped():
                self._compare_what_fits(step, batch)
        except Exception as error:  # it must not cost the user a trial
            self._failure = repr(error)
        _events.write({"probe": self.result()})
        if self._failure:
            warnings.warn(f"autotune_kit: the probe stops, and training goes on: {self._failure}", stacklevel=2)

    def result(self) -> dict[str, Any]:
        # A module that is never called, such as a list of layers, is no candidate.
        paths = [path for path in self._subject.paths if path in self._called or not self._called]
        nothing = "nothing wrong was seen" if self._called else "it could not be probed"
        ranking = _worst_first(self._ranked.get(path, Suspect(path, 0.0, nothing)) for path in paths)
        found = _worst_first(self._despite_scale[path] for path in paths if path in self._despite_scale)
        scale = self._scale if self._half.name == "fp16" and math.isfinite(self._scale) else None
        remarks = [{"module": each.name, "evidence": each.evidence} for each in found if REMARK <= each.score < FAULT]
        return {
            "ranking": [asdict(suspect) for suspect in ranking],
            "loss_scale": scale,
            "step": self._step,
            "suspects": [{"module": each.name, "evidence": each.evidence} for each in found if each.score >= FAULT],
            "remarks": remarks + [{"module": None, "evidence": note} for note in self._subject.notes],
            "needed_scale": int(scale) if scale and self._scale_evidence else None,
            "scale_evidence": self._scale_evidence,
            "modules": {path: self._subject.classes[path] for path in paths if path in self._subject.classes},
            "failure": self._failure,
        }

    def _compare_what_fits(self, step: int, batch: Any) -> None:
        first = None  # a later error may come of the slicing itself
        while True:
            try:
                return self._compare(step, batch)
            except Exception as error:
                first = first or error.with_traceback(None)  # its frames hold the memory that ran out
                if not self._subject.shrink(batch):
                    raise first from None

    def _compare(self, step: int, batch: Any) -> None:
        kind, scaling = self._half, self._scaling
        exact = Trace(self._subject, kind)
        self._subject.run(batch, exact, half=False, scale=1.0)
        self._called.update(path for path, _ in exact.calls)
        if exact.is_all_nan:
            return  # the weights are already ruined
        suggested = suggest_scale(exact, kind, self._subject.largest_scale)
        if not self._is_scale_too_large:  # or the weights may be half ruined, and no guide to the right scale
            self._scale = min(self._scale, suggested)
        # A dynamic scale soon comes down to its level, but from an unusually low start it takes long to rise.
        scale = suggested if scaling.window and scaling.start >= min(suggested, DYNAMIC_START) else scaling.start
        half = self._half_pass(batch, exact, scale)
        found = blame(half, exact, kind)
        _keep_worst(self._ranked, found, step)
        wrong = gradient_error(half, exact)
        is_harmful = wrong > HARMFUL_GRADIENT_ERROR
        if kind.name == "fp16" and scale != suggested and (is_harmful or (wrong and _faults(found))):
            rescaled = self._half_pass(batch, exact, suggested)
            left, remaining = gradient_error(rescaled, exact), blame(rescaled, exact, kind)
            if (is_harmful and left < wrong / MENDED) or _faults(remaining) < _faults(found):
                found = remaining
                _keep_worst(self._ranked, found, step)
                self._is_scale_too_large |= suggested < scale
                fault = _scale_fault(scale, wrong, suggested, left)
                self._scale_evidence = self._scale_evidence or f"at step {step}, {fault}"
        _keep_worst(self._despite_scale, found, step)
        self._step = step

    def _half_pass(self, batch: Any, exact: Trace, scale: float) -> Trace:
        half = Trace(self._subject, self._half, exact, scale)
        self._subject.run(batch, half, half=True, scale=scale)
        return half


def _scale_fault(scale: float, error: float, better: float, error_left: float) -> str:
    """The two passes differ in nothing but the scale, so its direction tells the fault. A NaN may come of either."""
    fault = "overflow" if better < scale else "underflow"
    off = f"the weights' are off by {error:.1%}, and by {error_left:.2%} at {better:.0f}"
    return f"the gradients {fault} at a loss scale of {scale:.0f}: {off}"


def _faults(found: Iterable[Suspect]) -> set[str]:
    return {suspect.name for suspect in found if suspect.score >= FAULT}


def _keep_worst(known: dict[str, Suspect], found: Iterable[Suspect], step: int) -> None:
    for suspect in found:
        name, score = suspect.name, round(suspect.score, 3)
        if name not in known or score > known[name].score:
            known[name] = Suspect(name, score, f"at step {step}, {suspect.evidence}")


def _worst_first(suspects: Iterable[Suspect]) -> list[Suspect]:
    return sorted(suspects, key=lambda suspect: -suspect.score)
