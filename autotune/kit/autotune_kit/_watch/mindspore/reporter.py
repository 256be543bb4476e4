"""Reads the counters between the script's calls, and writes the curve, the proof and the probe's findings."""

from __future__ import annotations

import atexit
import math
import time
from functools import partial
from inspect import signature
from itertools import islice
from typing import Any, Callable

import mindspore as ms

from autotune_kit import _events
from autotune_kit._apply.knobs import DYNAMIC
from autotune_kit._apply.mindspore.cells import cells_of, half_dtype, level_of, unwrapped
from autotune_kit._apply.mindspore.gradients import is_optimizer
from autotune_kit._apply.mindspore.precision import DTYPES, LEVELS, level_argument, patch_converters
from autotune_kit._events import clock, number
from autotune_kit._frameworks import world_size
from autotune_kit._nested import leaves_of, loss_in, replaced
from autotune_kit._probe.mindspore.probe import MindSporeProbe
from autotune_kit._probe.schedule import Schedule
from autotune_kit._settings import FIRST_STEPS
from autotune_kit._watch.mindspore.gradients import Gradients, Objective
from autotune_kit._watch.mindspore.optimizers import Optimizers
from autotune_kit._watch.mindspore.steps import Steps
from autotune_kit._watch.run import Run, digest

READ_EVERY = 2.0  # seconds, on a device, for which a reading makes the host wait
DIGESTED_WEIGHTS = 4


class StepReporter:
    def __init__(self, run: Run) -> None:
        self._run, self._steps = run, Steps(run, self._before, self._after)
        self._gradients = Gradients(run, self._steps)
        self._optimizers = Optimizers(run, self._steps, self._gradients)
        self._digests: dict[str, str | None] = {"weights": None, "batch": None}
        self._has_begun = self._is_divided_twice = False
        self._first_step: int | None = None  # the optimizer's own count, which a checkpoint restores
        self._probe: MindSporeProbe | None = None
        self._schedule = Schedule(run.request.options.get("first", 1) if run.request.mode == "probe" else None)
        self._probed = self._overflows = 0
        self._read_at = 0.0
        self._own_level: str | None = None  # that the script names, if it names one
        self._level: str | None = None  # that the recipe has put in its place
        self._stored_types: set[Any] = set()  # of the first weights and the first batch
        self._pinned: dict[str, Any] = {}
        run.listen("level", partial(setattr, self, "_level"))
        run.listen("pinned", self._pinned.update)
        run.listen("ran", self._see_pin)
        run.listen("loss", self._see_loss)
        run.patch(ms.train.Model, "_train", self._train)
        patch_converters(run, self._convert)

    def _see_pin(self, pin: str) -> None:
        """A line counts wherever it runs, as it may be part of the set-up or of an evaluation."""
        if pin in self._run.request.knobs.source_pins and not self._steps.is_probing:
            self._run.note("acted", pin)

    def _see_loss(self, step: int, loss: float) -> None:
        if world_size(ms) == 1:  # A rank that probed alone could wait for the others in a collective operation.
            self._schedule.see_loss(step, loss)

    def _convert(self, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = signature(convert).bind(*args, **kwargs)
        network, level = call.arguments["network"], call.arguments.get(level_argument(call), "O0")
        is_fresh = not isinstance(network, ms.nn.Cell) or level_of({"": network}) == "O0"
        self._own_level = self._own_level or (level if is_fresh else None)
        return convert(*args, **kwargs)

    def _before(self, args: Any, uncompiled: Callable[[], Any], is_compiled: bool) -> None:
        """Until the first step, this also comes before compiled calls that turn out not to train."""
        objective = self._gradients.objective
        if not self._has_begun:
            self._note_start(args)
        elif self._gradients.failed_checks is not None:
            self._read_if_due()  # The script may have skipped an update since our last call.
        step = self._run.steps + 1
        is_due = self._run.request.probes and self._schedule.is_due(step)
        has_batch = args or not is_compiled  # In sink mode the graph fetches its own.
        if objective and objective.networks and has_batch and self._probed < step and is_due:
            self._examine(objective, step, uncompiled, is_compiled)

    def _after(self, cell: Any, outputs: Any) -> None:
        objective = self._gradients.objective
        if not self._has_begun:
            self._has_begun = True
            atexit.register(self._read_last)
        # A cell that also updates returns its loss, and so does the cell around it in sink mode.
        if objective and objective.cell is not None and cell is not None and not is_optimizer(cell):
            holds_optimizer = id(cell) not in self._gradients.training_cells or any(map(is_optimizer, cell.cells()))
            objective.loss = loss_in(outputs) if holds_optimizer else None
        self._read_if_due()

    def _train(
        self, train: Callable[..., Any], model: Any, epoch: int, dataset: Any, *args: Any, **options: Any
    ) -> Any:
        """In sink mode no batch passes the host, and one call may run a whole epoch."""
        sinks = ms.get_context("mode") == ms.GRAPH_MODE and ms.get_context("device_target") != "CPU"
        objective = self._gradients.objective
        sinks = sinks and options.get("dataset_sink_mode")
        if sinks and self._run.request.mode == "probe":
            options["dataset_sink_mode"] = False
        elif sinks and self._run.request.probes and objective and objective.networks and not self._probed:
            self._steps.finish_setup()
            for step, batch in enumerate(islice(dataset.create_tuple_iterator(num_epochs=1), FIRST_STEPS), start=1):
                self._examine(objective, step, partial(model.train_network.construct, *batch), is_compiled=True)
        return train(model, epoch, dataset, *args, **options)

    def _note_start(self, args: Any) -> None:
        optimizer = self._optimizers.first
        if optimizer is None:
            return
        # Biases begin alike for every seed. Reading a weight that is not yet made would draw its numbers too early.
        weights = sorted((each for each in optimizer.parameters if not each.has_init), key=lambda each: each.ndim < 2)
        tensors = [leaf for leaf in leaves_of(args) if isinstance(leaf, ms.Tensor)]
        self._stored_types = {each.dtype for each in (*optimizer.parameters, *tensors)}
        for name, values in (("weights", weights[:DIGESTED_WEIGHTS]), ("batch", tensors)):
            self._digests[name] = digest(each.asnumpy() for each in values) if values else None
        if isinstance(optimizer, ms.nn.Optimizer):
            self._first_step = int(number(optimizer.global_step))

    def _examine(self, objective: Objective, step: int, uncompiled: Callable[[], Any], is_compiled: bool) -> None:
        with replaced(vars(self._steps), "is_probing", True):
            with clock.stopped():
                batch = self._gradients.batch_of(uncompiled)
            if batch:
                is_dynamic = (self._run.request.knobs.loss_scale or objective.own_policy) == DYNAMIC
                predicts = self._run.request.mode == "probe"
                self._probe = self._probe or MindSporeProbe(
                    objective.networks,
                    objective.unscaled_loss,
                    lambda: number(self._scale()),
                    is_dynamic,
                    is_compiled,
                    predicts,
                )
                self._probed = step
                self._probe.examine(step, batch)
                self._schedule.end_step(True, self._probe.has_certain_fault)

    def _scale(self) -> Any:
        scaler, objective = self._gradients.scaler, self._gradients.objective
        return scaler.scale if scaler and not scaler.is_own else objective and objective.own_scale

    def _half(self) -> str | None:
        """The half type in force. Casts inside the script's own code show only to the probe."""
        networks = self._gradients.objective.networks if self._gradients.objective else {}
        dtypes = self._stored_types | {half_dtype(unwrapped(cell)) for cell in cells_of(networks).values()}
        seen = self._probe.own_half.name if self._probe and self._probe.own_half else None
        is_listing = level_of(networks) != "O0" or (self._level or self._own_level or "O0") != "O0"
        listed = (self._run.request.knobs.amp_dtype or "fp16") if is_listing else None
        return next((name for name, dtype in DTYPES.items() if dtype in dtypes), seen or listed)

    def _levels(self) -> tuple[str, str, list[str]]:
        """The script's own level, the one in force, and those that it can take. Casts by hand can only be removed."""
        named = self._level or self._own_level or "O0"
        if named == "O0" and self._half():
            shown = level_of(self._gradients.objective.networks) if self._gradients.objective else "O0"
            level = "O1" if shown == "O0" else shown
            return level, level, ["O0", level]
        return self._own_level or "O0", named, list(LEVELS) if self._own_level else ["O0"]

    def _read_if_due(self) -> None:
        is_free = ms.get_context("device_target") == "CPU"
        is_needed = self._run.steps < FIRST_STEPS or self._run.request.probes or self._run.request.updates
        if is_free or is_needed or time.monotonic() - self._read_at > READ_EVERY:
            self._read_at = time.monotonic()
            self._read()

    def _read_last(self) -> None:
        if self._run.active:
            with self._run.guard():
                self._read()

    def _read(self) -> None:
        objective, scaler, failed = self._gradients.objective, self._gradients.scaler, self._gradients.failed_checks
        step = _count(self._optimizers.calls) + _count(failed)
        if step <= self._run.steps:
            return
        if not self._run.steps:
            self._introduce(objective)
        if step.bit_length() > self._run.steps.bit_length():
            self._prove(objective, step)
            self._check_divisions(objective)
        earlier, self._overflows = self._overflows, _count(failed) + _count(scaler and scaler.overflows)
        is_checked = failed is not None or (scaler is not None and scaler.drops)
        loss = objective.loss if objective and isinstance(objective.loss, ms.Tensor) else None
        self._run.step(
            step=step,
            loss=None if loss is None else loss.asnumpy().astype("float64").mean(),
            overflows=self._overflows - earlier if is_checked else None,
            loss_scale=self._scale(),
            lr=_finite(self._optimizers.rate),
        )

    def _introduce(self, objective: Objective | None) -> None:
        if objective is None:
            reason = "no gradient function was made outside a compiled graph, by value_and_grad or in a cell"
            self._run.unsupported(["fp32_ops", "loss_scale", "drop_overflow"], reason)
        (own_level, _, levels), first = self._levels(), self._optimizers.first
        rate = _finite(self._optimizers.script_rate)
        if rate is None and isinstance(first, ms.nn.Optimizer):  # The first update was skipped.
            rate = number(leaves_of(first.get_lr())[0])
        self._run.observed(
            framework="mindspore",
            version=ms.__version__,
            device=ms.get_context("device_target").lower(),
            ranks=world_size(ms),
            amp_level=own_level,
            amp_dtype=self._half(),
            levels=levels,
            loss_scale=objective.own_policy if objective else 1,
            drop_overflow=self._gradients.checks_overflows,
            optimizer_scale=self._optimizers.own_divisor,
            lr=rate,
            resumed=bool(self._first_step),
            optimizer_step=self._first_step,
        )

    def _check_divisions(self, objective: Objective | None) -> None:
        """An optimizer divides by its `loss_scale` even if the step has already taken the scale out."""
        divisor, shrinkage = getattr(self._optimizers.first, "loss_scale", 1.0), _finite(self._optimizers.shrinkage)
        if not (objective and shrinkage and divisor > 1) or self._is_divided_twice:
            return
        scale = number(objective.own_scale)
        if shrinkage > max(2.0, (scale if scale > 1 else divisor) / 4):  # A dynamic scale may just have moved.
            self._is_divided_twice = True
            how = f"by {shrinkage:.0f} in the step, and by the optimizer's loss_scale of {divisor:g}"
            message = f"the gradients are divided twice: {how}"
            _events.write({"pitfall": {"message": message, "recipe": {"optimizer_scale": 1}}})

    def _prove(self, objective: Objective | None, step: int) -> None:
        ran, scale = self._steps.pins, self._scale()
        pins = {path: _dtype(cell) for path, cell in self._pinned.items() if path in ran or not path}
        pins.update((pin, "float32") for pin in self._run.request.knobs.operator_pins if pin in ran)
        self._run.in_force(
            step=step,
            amp_level=self._levels()[1],
            pins=pins,
            loss_scale=None if scale is None else number(scale),
            lr=_finite(self._optimizers.rate),
            script_lr=_finite(self._optimizers.script_rate),
            not_applied={**self._unapplied_precision(pins), **self._unapplied_updates(objective, step)},
            **self._digests,
        )

    def _unapplied_precision(self, pins: dict[str, str]) -> dict[str, str]:
        knobs, (_, level, choices), reasons = self._run.request.knobs, self._levels(), {}
        if knobs.amp_level == "O0" != level:
            reasons["amp_level"] = f"the weights, the batch or a cell are still in {self._half()}"
        elif knobs.amp_level not in (None, level):
            reasons["amp_level"] = f"the script sets no amp level; it can run at {' or '.join(choices)}"
        if knobs.amp_dtype and knobs.amp_level != "O0" and self._half() not in (None, knobs.amp_dtype):
            reasons["amp_dtype"] = f"the script still computes in {self._half()}"
        unused = [*([] if pins.keys() & self._pinned.keys() else self._pinned), *knobs.operator_pins]
        for pin in (pin for pin in unused if pin not in pins):
            reasons["fp32_ops"] = f"no training step called {pin} where a pin can reach it"
        for path in (path for path, dtype in pins.items() if dtype != "float32"):
            reasons["fp32_ops"] = f"the script cast {path} to {pins[path]} again after it was pinned"
        return reasons

    def _unapplied_updates(self, objective: Objective | None, step: int) -> dict[str, str]:
        knobs, optimizer, reasons = self._run.request.knobs, self._optimizers.first, {}
        if knobs.drop_overflow is False and objective and objective.cell is None and self._gradients.checks_overflows:
            reasons["drop_overflow"] = "the script's own code decides whether to skip an update"
        if step > self._overflows + FIRST_STEPS and isinstance(optimizer, ms.nn.Optimizer):
            if knobs.warmup and not number(optimizer.global_step):
                reasons["warmup"] = f"{type(optimizer).__name__} does not advance its global_step"
            if (knobs.lr_factor != 1 or knobs.warmup) and _finite(self._optimizers.rate) is None:
                reasons["warmup" if knobs.warmup else "lr_factor"] = f"{type(optimizer).__name__} never calls get_lr"
        return reasons


def _count(counter: Any) -> int:
    return 0 if counter is None else int(number(counter))


def _finite(noted: Any) -> float | None:
    value = math.nan if noted is None else number(noted)
    return value if math.isfinite(value) else None


def _dtype(cell: Any) -> str:
    halves = (half_dtype(inner) for _, inner in cell.cells_and_names())
    return str(next((dtype for dtype in halves if dtype), ms.float32)).split(".")[-1].lower()
