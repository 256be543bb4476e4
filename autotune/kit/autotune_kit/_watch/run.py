"""One attached process: its patches, and the events that it writes. The hooks of each framework build on this."""

from __future__ import annotations

import hashlib
import math
import os
import sys
import traceback
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Iterable, Iterator, Mapping, NoReturn, Sequence

from autotune_kit import _events
from autotune_kit._nested import replaced
from autotune_kit._recipe import PinError, RecipeError
from autotune_kit._settings import is_probed_step
from autotune_kit._watch.imports import ImportWatcher
from autotune_kit._watch.request import Knobs, Request
from autotune_kit._watch.seeds import Seeds

STEPS_AFTER_NAN = 100  # that are probed at most, until one of them fails too


def digest(arrays: Iterable[Any]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def exit_at_once() -> NoReturn:
    """So that no `finally` of the script saves a checkpoint over the user's."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


class Run:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.active = True
        self.steps = 0
        self._imports = ImportWatcher()
        self._seeds = Seeds(request.knobs.seed)
        self._undo = ExitStack()
        self._start: dict[str, Any] = {}
        self._unsupported: dict[str, str] = {}
        self._file: int | None = None
        self._is_only_rank = False
        self._probed_steps: set[int] = set()
        self._probes_until: int | None = None  # once a loss has not been finite

    @contextmanager
    def guard(self) -> Iterator[None]:
        """For our own code, whose failure must not end a training. A recipe that cannot be applied does end it."""
        try:
            yield
        except RecipeError as error:
            knob = "fp32_ops" if isinstance(error, PinError) else None
            _events.announce({"error": {"knob": knob, "message": str(error)}})
            raise
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            reason = f"{error!r} at {Path(place.filename).name}:{place.lineno}"
            print(f"autotune: detached, so training goes on without the recipe: {reason}", file=sys.stderr)
            _events.announce({"detached": {"reason": reason}})
            self.remove_hooks()

    def on_import(self, name: str, callback: Callable[[Any], None]) -> None:
        def guarded(module: Any) -> None:
            if self.active:
                with self.guard():
                    callback(module)

        self._imports.add(name, guarded)

    def patch(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
        """Calls go to `wrapper(original, ...)` until the function that is returned undoes it.

        Where the script may pass keywords of any name, a wrapper's own parameters begin with `__`, since Python 3.7 has
        no positional-only ones.
        """
        original, own = getattr(owner, name), vars(owner).get(name)
        is_live = True

        @wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if is_live else original(*args, **kwargs)

        def undo() -> None:
            nonlocal is_live
            is_live = False  # the script may hold the function, or have wrapped it in turn
            if vars(owner).get(name) is patched:
                delattr(owner, name) if own is None else setattr(owner, name, own)

        if isinstance(owner, ModuleType):  # so that pickle finds it, as for `worker_init_fn=numpy.random.seed`
            patched.__module__, patched.__qualname__ = owner.__name__, name
        setattr(owner, name, patched)
        self.on_detach(undo)
        return undo

    def replace(self, holder: dict[str, Any], name: str, value: Any) -> None:
        """Until the hooks are removed."""
        self._undo.enter_context(replaced(holder, name, value))

    def on_detach(self, undo: Callable[[], Any]) -> None:
        self._undo.callback(undo)

    def remove_hooks(self) -> None:
        self.active = False
        self._undo.close()

    def shift_seed(self, owner: Any, name: str) -> None:
        if self.request.knobs.seed:
            self.patch(owner, name, self._seeds.call)

    def wants_probe(self, step: int) -> bool:
        is_due = is_probed_step(step) or step <= (self._probes_until or 0)
        if self.request.mode == "probe" or (self.request.probes and is_due):
            self._probed_steps.add(step)
        return step in self._probed_steps

    def _note_non_finite_loss(self) -> None:
        """An overflow may strike one batch in many, and only that batch shows its cause.

        With several ranks, one that probed alone could wait for the others in a collective operation.
        """
        if self.steps in self._probed_steps:
            self._probes_until = 0
        elif self._probes_until is None and self._is_only_rank:
            self._probes_until = self.steps + STEPS_AFTER_NAN

    def observed(self, *, amp_level: str, loss_scale: float | str, **facts: Any) -> None:
        """The script's own values, whatever the recipe has put in their place."""
        if not self._start:
            self._is_only_rank = facts.get("ranks") == 1
            self._start = {
                "amp_level": amp_level,
                "fp32_ops": [],
                "loss_scale": loss_scale,
                "lr_factor": 1,
                "warmup": 0,
            }
            _events.write({"observed": {**facts, "start": self._start}})

    def unsupported(self, knobs: Sequence[str], reason: str) -> None:
        new = [knob for knob in knobs if knob not in self._unsupported]
        if not new:
            return
        self._unsupported.update(dict.fromkeys(new, reason))
        _events.write({"unsupported": {"knobs": new, "reason": reason}})
        for knob in filter(self._is_changed, new):
            print(f"autotune: {knob} cannot be applied: {reason}", file=sys.stderr)

    def in_force(self, *, not_applied: Mapping[str, str] | None = None, **facts: Any) -> None:
        """Of the update that is about to be reported."""
        refused = {knob: why for knob, why in self._unsupported.items() if knob != "seed" and self._is_changed(knob)}
        proof = {"step": self.steps + 1, "seed_calls": self._seeds.shifted_calls, **facts}
        _events.write({"in_force": {**proof, "not_applied": {**(not_applied or {}), **refused}}})

    def step(self, *, step: int | None = None, time: float | None = None, **values: Any) -> None:
        """`values` are loss, overflows, loss_scale and lr. Reading one that is on a device waits for it."""
        if not self.steps:
            self._file = _events.descriptor()  # once: finding the rank costs more than writing a line
        self.steps = self.steps + 1 if step is None else step
        if self._file is not None:
            numbers = {name: _events.number(value) for name, value in values.items() if value is not None}
            _events.write_to(self._file, {"step": self.steps, **numbers, "time": time or _events.clock.now()})
            if not math.isfinite(numbers.get("loss", 0.0)):
                self._note_non_finite_loss()
        if self.request.updates and self.steps >= self.request.updates:
            self.end()

    def end(self) -> None:
        _events.write({"ended": {"updates": self.steps}})
        exit_at_once()

    def _is_changed(self, knob: str) -> bool:
        return getattr(self.request.knobs, knob) not in (getattr(Knobs, knob), self._start.get(knob))
