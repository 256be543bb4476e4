"""One attached process: its patches, and the events that it writes. The hooks of each framework build on this."""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import sys
import traceback
from contextlib import contextmanager, suppress
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, NoReturn, Sequence

from autotune_kit import _events
from autotune_kit._apply.imports import on_import
from autotune_kit._apply.knobs import PinError, RecipeError
from autotune_kit._apply.patcher import Outermost, Patcher
from autotune_kit._watch.request import KNOBS, AttachRequest

SEED_STRIDE = 1_000_003  # Scripts add their rank or epoch to a seed, so a shift of 1 would repeat another's numbers.


def digest(arrays: Iterable[Any]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def exit_at_once() -> NoReturn:
    """Ends the process without running the script's `finally` blocks, which may save a checkpoint."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


class _Original:
    """Stands for a patched function in one call, and records how the function's own part of that call ended."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function
        self.results: list[Any] = []
        self.error: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(*args: Any, **kwargs: Any) -> Any:
        self = args[0]  # The script may pass a keyword named `self`.
        try:
            self.results = [self.__wrapped__(*args[1:], **kwargs)]
        except Exception as error:
            self.error = error
            raise
        return self.results[0]


class AttachedProcess(Patcher):
    def __init__(self, request: AttachRequest) -> None:
        super().__init__()
        self.request = request
        self.active = True
        self.steps = 0
        self.last_update = request.updates  # after which the process is ended
        self._seeding = Outermost(self._seed)  # `torch.manual_seed` goes on to seed each device.
        self._seed_calls = 0
        self._listeners: dict[str, list[Callable[..., None]]] = {"found": [_announce_site], "acted": [self._see_pin]}
        self._acted: dict[str, str] = {}  # the pins of lines and functions that have run in this process
        self._unsupported: dict[str, str] = {}  # why each of these knobs cannot be applied
        self._warned: set[str] = set()
        self._start: dict[str, Any] = {}  # the script's own knobs, once its first update has been seen
        self._file: int | None = None

    @contextmanager
    def guard(self) -> Iterator[None]:
        """If our own code fails within it, attach detaches and training goes on. A bad recipe still ends it."""
        try:
            yield
        except RecipeError as error:
            announce_error(error)
            raise
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            reason = f"{error!r} at {Path(place.filename).name}:{place.lineno}"
            print(f"autotune: detached, so training goes on without the recipe: {reason}", file=sys.stderr)
            _events.announce({"detached": {"reason": reason}})
            self.remove_hooks()

    def on_import(self, name: str, callback: Callable[[Any], None]) -> None:
        if self.active:
            on_import(self, name, callback)

    def patch(self, owner: Any, name: str, wrapper: Callable[..., Any], guarded: bool = True) -> Callable[[], None]:
        """If a guarded wrapper fails, attach detaches and the call goes on as if it had never been patched.

        An error of the patched function itself is the script's, and passes, as does any that is no `Exception`.
        `record` and `compare` must never let training go on, so nothing is guarded for them.
        """
        is_guarded = guarded and self.request.mode in ("train", "probe")
        return super().patch(owner, name, partial(self._guarded, wrapper) if is_guarded else wrapper)

    def _guarded(__self, __wrapper: Callable[..., Any], __function: Any, *args: Any, **kwargs: Any) -> Any:
        original = _Original(__function)
        try:
            return __wrapper(original, *args, **kwargs)
        except Exception as error:
            if error is original.error:
                raise
            with __self.guard():
                raise
        finally:
            results, original.results, original.error = original.results, [], None
        return results[0] if results else __function(*args, **kwargs)

    def listen(self, fact: str, listener: Callable[..., None]) -> None:
        """`listener` gets the values of each `note` of this fact, by which the code in `_apply` says what it did."""
        self._listeners.setdefault(fact, []).append(listener)

    def note(self, fact: str, *values: Any) -> None:
        for listener in self._listeners.get(fact, ()):
            listener(*values)

    def remove_hooks(self) -> None:
        self.active = False
        self.undo.close()

    def shift_seed(self, owner: Any, name: str) -> None:
        if self.request.knobs.seed:
            self.patch(owner, name, self._seeding)

    def _seed(self, __seed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def shifted(value: Any) -> Any:
            if not isinstance(value, Integral):
                return value
            self._seed_calls += 1
            return (int(value) + SEED_STRIDE * self.request.knobs.seed) % 2**31

        keywords = {name: shifted(value) if name in ("seed", "a") else value for name, value in kwargs.items()}
        return __seed(*map(shifted, args[:1]), *args[1:], **keywords)

    def observed(
        self, *, amp_level: str, loss_scale: float | str, drop_overflow: bool | None = None, **facts: Any
    ) -> None:
        """Writes the script's own values, whatever the recipe has put in their place. Only the first call counts."""
        if self._start:
            return
        self._start = {"amp_level": amp_level, "fp32_ops": [], "loss_scale": loss_scale, "lr_factor": 1, "warmup": 0}
        optional = {"amp_dtype": facts.get("amp_dtype"), "drop_overflow": drop_overflow}
        optional["optimizer_scale"] = facts.pop("optimizer_scale", None)
        self._start.update((knob, value) for knob, value in optional.items() if value is not None)
        write = _events.announce if os.environ.get("AUTOTUNE_REPORTING_RANK") == "none" else _events.write
        write({"observed": {**facts, "start": self._start}})
        for knob in self._unsupported:
            self._write_unsupported([knob])
        atexit.register(self._report_idle_pins)
        self.undo.callback(atexit.unregister, self._report_idle_pins)

    def unsupported(self, knobs: Sequence[str], reason: str) -> None:
        """Nothing is written before the first update, as a launcher must not become the process that reports."""
        new = [knob for knob in knobs if knob not in self._unsupported]
        self._unsupported.update(dict.fromkeys(new, reason))
        if new and self._start:
            self._write_unsupported(new)

    def _write_unsupported(self, knobs: list[str]) -> None:
        reason = self._unsupported[knobs[0]]
        _events.write({"unsupported": {"knobs": knobs, "reason": reason}})
        self._warn(dict.fromkeys(filter(self._is_changed, knobs), reason))

    def stand_down(self, reason: str) -> None:
        _events.write({"unsupported": {"knobs": KNOBS, "reason": reason}})
        self._unsupported = dict.fromkeys(KNOBS, reason)
        self.in_force()
        self.remove_hooks()

    def in_force(self, *, not_applied: Mapping[str, str] | None = None, **facts: Any) -> None:
        """Writes which settings were really applied in the update that is about to be reported."""
        refused = {knob: why for knob, why in self._unsupported.items() if knob != "seed" and self._is_changed(knob)}
        proof = {"step": self.steps + 1, "seed_calls": self._seed_calls, **facts}
        proof["pins"] = {**self._acted, **facts.get("pins", {})}
        _events.write({"in_force": {**proof, "not_applied": {**(not_applied or {}), **refused}}})
        if proof["step"] > 1:  # A pinned module may have its first turn after the first update.
            self._warn(not_applied or {})

    def _warn(self, reasons: Mapping[str, str]) -> None:
        for knob in reasons.keys() - self._warned:
            self._warned.add(knob)
            print(f"autotune: {knob} cannot be applied: {reasons[knob]}", file=sys.stderr)

    def _see_pin(self, pin: str) -> None:
        """A line may run at start-up, in the last evaluation or in a loader's worker, so every process reports it."""
        if pin not in self._acted:
            self._acted[pin] = "float32"
            _events.announce({"acted": pin})

    def _report_idle_pins(self) -> None:
        idle = set(self.request.knobs.source_pins) - set(self._acted)
        with suppress(OSError, KeyError, ValueError):
            lines = Path(os.environ["AUTOTUNE_EVENTS"]).read_text().splitlines() if idle else ()
            idle -= {json.loads(line)["acted"] for line in lines if line.startswith('{"acted"')}
        if idle:
            _events.write({"idle": sorted(idle)})
            print(f"autotune: {', '.join(sorted(idle))} never ran, so it had no effect", file=sys.stderr)

    def step(self, *, step: int | None = None, time: float | None = None, **values: Any) -> None:
        """Writes an update's loss, overflows, loss_scale and lr. Reading a value that is on a device waits for it."""
        if not self.steps:
            self._file = _events.descriptor()  # Finding the rank costs more than writing a line.
        self.steps = self.steps + 1 if step is None else step
        if self._file is not None:
            numbers = {name: _events.number(value) for name, value in values.items() if value is not None}
            _events.write_to(self._file, {"step": self.steps, **numbers, "time": time or _events.clock.now()})
            if "loss" in numbers:
                self.note("loss", self.steps, numbers["loss"])
        if self.last_update and self.steps >= self.last_update:
            self.end()

    def end(self) -> None:
        _events.write({"ended": {"updates": self.steps}})
        exit_at_once()

    def _is_changed(self, knob: str) -> bool:
        return self.request.knobs.is_set(knob) and getattr(self.request.knobs, knob) != self._start.get(knob)


def announce_error(error: RecipeError) -> None:
    _events.announce({"error": {"knob": "fp32_ops" if isinstance(error, PinError) else None, "message": str(error)}})


def _announce_site(pin: str, path: str, anchor: str) -> None:
    _events.announce({"site": {"pin": pin, "path": os.path.realpath(path), "anchor": anchor}})
