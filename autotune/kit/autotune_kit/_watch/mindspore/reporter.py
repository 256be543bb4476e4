"""Reads the counters between the script's calls, and writes the curve, the proof and the probe's findings."""

from __future__ import annotations

import atexit
import math
import time
from functools import partial
from itertools import islice
from typing import Any, Callable

import mindspore as ms

from autotune_kit import _events
from autotune_kit._apply.knobs import DYNAMIC
from autotune_kit._apply.mindspore.cells import cells_of, half_dtype, level_of, unwrapped
from autotune_kit._apply.mindspore.cpu import multiplies_in_fp16
from autotune_kit._apply.mindspore.hooks import is_optimizer
from autotune_kit._apply.mindspore.precision import DTYPES, LEVELS, bound_call, patch_converters
from autotune_kit._events import clock, number
from autotune_kit._frameworks import world_size
from autotune_kit._nested import leaves_of, loss_in, replaced
from autotune_kit._probe.mindspore.probe import MindSporeProbe
from autotune_kit._probe.schedule import FIRST_UPDATES, ProbeSchedule
from autotune_kit._watch.mindspore.steps import TrainingCalls
from autotune_kit._watch.mindspore.training import Objective, TrainingWatcher
from autotune_kit._watch.run import AttachedProcess, digest

READ_EVERY = 2.0  # seconds, on a device, for which a reading makes the host wait
DIGESTED_WEIGHTS = 4


class StepReporter:
    def __init__(self, run: AttachedProcess) -> None:
        self._run, self._knobs, self._calls = run, run.request.knobs, TrainingCalls(run, self._before, self._after)
        self._training = TrainingWatcher(run, self._calls)
        self._digests: dict[str, str | None] = {"weights": None, "batch": None}
        self._has_begun = False
        self._first_step: int | None = None  # the optimizer's own count, which a checkpoint restores
        self._probe: MindSporeProbe | None = None
        self._schedule = ProbeSchedule(run.request.options.get("first", 1) if run.request.mode == "probe" else None)
        self._probed = self._overflows = 0
        self._read_at = 0.0
        self._own_level: str | None = None  # that the script names, if it names one
        self._level: str | None = None  # that the recipe has put in its place
        self._stored_types: set[Any] = set()  # of the first weights and the first batch
        self._pinned: dict[str, Any] = {}  # the pinned cells, by path
        self._moved = set(self._knobs.cpu_ops)  # and the paths of the cells that those entries name
        run.listen("level", partial(setattr, self, "_level"))
        run.listen("pinned", self._pinned.update)
        run.listen("moved", self._moved.update)
        run.listen("ran", self._see_pin)
        run.listen("loss", self._see_loss)
        run.patch(ms.train.Model, "_train", self._train)
        patch_converters(run, self._convert)

    def _see_pin(self, pin: str) -> None:
        """A line counts wherever it runs, as it may be part of the set-up or of an evaluation."""
        if pin in self._knobs.source_pins and pin not in self._calls.pins and not self._calls.is_probing:
            self._calls.pins.add(pin)
            self._run.note("acted", pin)

    def _see_loss(self, step: int, loss: float) -> None:
        if world_size(ms) == 1:  # A rank that probed alone could wait for the others in a collective operation.
            self._schedule.see_loss(step, loss)

    def _convert(self, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _, _, network, level = bound_call(convert, args, kwargs)
        if not isinstance(network, ms.nn.Cell) or level_of({"": network}) == "O0":
            self._own_level = self._own_level or level
        return convert(*args, **kwargs)

    def _before(self, args: Any, uncompiled: Callable[[], Any], is_compiled: bool) -> None:
        """Until the first step, this also comes before compiled calls that turn out not to train."""
        if not self._has_begun:
            self._note_start(args)
        elif self._training.checks_overflows:
            self._read_if_due()  # The script may have skipped an update since our last call.
        step, has_batch = self._run.steps + 1, args or not is_compiled  # In sink mode the graph fetches its own.
        if has_batch and self._run.request.probes and self._schedule.is_due(step):
            self._examine(step, uncompiled, is_compiled)

    def _after(self, callee: Any, outputs: Any) -> None:
        objective = self._training.objective
        if not self._has_begun:
            self._has_begun = True
            atexit.register(self._read_last)
        # A cell that also updates returns its loss, and so does the cell around it in sink mode.
        if objective and objective.cell is not None and isinstance(callee, ms.nn.Cell) and not is_optimizer(callee):
            updates = id(callee) not in self._training.training_cells or any(map(is_optimizer, callee.cells()))
            objective.loss = loss_in(outputs) if updates else None
        self._read_if_due()

    def _train(self, train: Any, model: Any, epoch: int, dataset: Any, *args: Any, **options: Any) -> Any:
        """In sink mode no batch passes the host, and one call may run a whole epoch."""
        can_sink = ms.get_context("mode") == ms.GRAPH_MODE and ms.get_context("device_target") != "CPU"
        if can_sink and self._run.request.mode == "probe":
            options["dataset_sink_mode"] = False
        elif can_sink and options.get("dataset_sink_mode") and self._run.request.probes and not self._probed:
            self._calls.finish_setup()
            for step, batch in enumerate(islice(dataset.create_tuple_iterator(num_epochs=1), FIRST_UPDATES), start=1):
                self._examine(step, partial(model.train_network.construct, *batch), is_compiled=True)
        return train(model, epoch, dataset, *args, **options)

    def _note_start(self, args: Any) -> None:
        optimizer = self._training.optimizer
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

    def _examine(self, step: int, uncompiled: Callable[[], Any], is_compiled: bool) -> None:
        objective = self._training.objective
        if not (objective and objective.networks and self._probed < step):
            return
        with replaced(vars(self._calls), "is_probing", True):
            with clock.stopped():
                batch = objective.batch_of(uncompiled)
            if batch:
                options = {"as_graph": is_compiled, "predicts": self._run.request.mode == "probe"}
                self._probe = self._probe or MindSporeProbe(objective.networks, objective.unscaled_loss, **options)
                is_dynamic = (self._knobs.loss_scale or objective.own_policy) == DYNAMIC
                self._probe.examine(step, batch, number(self._scale()), is_dynamic)
                self._schedule.end_step(True, self._probe.has_certain_fault)
                self._probed = step

    def _scale(self) -> Any:
        scaler, objective = self._training.scaler, self._training.objective
        return scaler.scale if scaler and not scaler.is_own else objective and objective.own_scale

    def _precision(self) -> tuple[str | None, str, str, list[str]]:
        """Returns the half type in force, the script's own level, the one in force, and those that it can take."""
        networks = self._training.objective.networks if self._training.objective else {}
        shown, named = level_of(networks), self._level or self._own_level or "O0"
        dtypes = self._stored_types | {half_dtype(unwrapped(cell)) for cell in cells_of(networks).values()}
        seen = self._probe.own_half.name if self._probe and self._probe.own_half else None  # casts inside the code
        listed = None if shown == named == "O0" else self._knobs.amp_dtype or "fp16"
        half = next((name for name, dtype in DTYPES.items() if dtype in dtypes), seen or listed)
        if named == "O0" and half:  # Casts by hand can only be removed.
            level = "O1" if shown == "O0" else shown
            return half, level, level, ["O0", level]
        return half, self._own_level or "O0", named, list(LEVELS) if self._own_level else ["O0"]

    def _read_if_due(self) -> None:
        is_needed = self._run.steps < FIRST_UPDATES or self._run.request.probes or self._run.request.updates
        if is_needed or ms.get_context("device_target") == "CPU" or time.monotonic() - self._read_at > READ_EVERY:
            self._read_at = time.monotonic()
            self._read()

    def _read_last(self) -> None:
        if self._run.active:
            with self._run.guard():
                self._read()

    def _read(self) -> None:
        objective, scaler, counters = self._training.objective, self._training.scaler, self._training.counters
        step = int(number(counters.steps))
        if step <= self._run.steps:
            return
        if not self._run.steps:
            self._introduce(objective)
        if step.bit_length() > self._run.steps.bit_length():
            self._prove(objective, step)
            self._check_divisions(objective)
        earlier, is_checked = self._overflows, self._training.checks_overflows or (scaler and scaler.drops)
        self._overflows = int(number(counters.failed_checks) + (number(scaler.overflows) if scaler else 0))
        loss = objective.loss if objective and isinstance(objective.loss, ms.Tensor) else None
        self._run.step(
            step=step,
            loss=None if loss is None else loss.asnumpy().astype("float64").mean(),
            overflows=self._overflows - earlier if is_checked else None,
            loss_scale=self._scale(),
            lr=_finite(counters.rate),
        )

    def _introduce(self, objective: Objective | None) -> None:
        if objective is None:
            reason = "no gradient function was made outside a compiled graph, by value_and_grad or in a cell"
            self._run.unsupported(["fp32_ops", "cpu_ops", "loss_scale", "drop_overflow"], reason)
        (half, own_level, _, levels), rate = self._precision(), _finite(self._training.counters.script_rate)
        if rate is None and isinstance(self._training.optimizer, ms.nn.Optimizer):  # The first update was skipped.
            rate = number(leaves_of(self._training.optimizer.get_lr())[0])
        self._run.observed(
            framework="mindspore",
            version=ms.__version__,
            device=ms.get_context("device_target").lower(),
            ranks=world_size(ms),
            amp_level=own_level,
            amp_dtype=half,
            levels=levels,
            loss_scale=objective.own_policy if objective else 1,
            drop_overflow=self._training.checks_overflows,
            optimizer_scale=self._training.own_divisor,
            lr=rate,
            resumed=bool(self._first_step),
            optimizer_step=self._first_step,
        )

    def _check_divisions(self, objective: Objective | None) -> None:
        """An optimizer divides by its `loss_scale` even if the step has already taken the scale out."""
        divisor = getattr(self._training.optimizer, "loss_scale", 1.0)
        shrinkage, scale = number(self._training.counters.shrinkage), number(objective.own_scale if objective else 1)
        least = max(2.0, (scale if scale > 1 else divisor) / 4)  # A dynamic scale may just have moved.
        if divisor > 1 and least < shrinkage < math.inf and self._run.is_first("warning of two divisions"):
            how = f"by {shrinkage:.0f} in the step, and by the optimizer's loss_scale of {divisor:g}"
            message = f"the gradients are divided twice: {how}"
            _events.write({"pitfall": {"message": message, "recipe": {"optimizer_scale": 1}}})

    def _prove(self, objective: Objective | None, step: int) -> None:
        knobs, scale, (half, _, level, levels) = self._knobs, self._scale(), self._precision()
        pins, reasons = self._pins_in_force()
        if knobs.amp_level == "O0" != level:
            reasons["amp_level"] = f"the weights, the batch or a cell are still in {half}"
        elif knobs.amp_level not in (None, level):
            reasons["amp_level"] = f"the script sets no amp level; it can run at {' or '.join(levels)}"
        if knobs.amp_dtype and knobs.amp_level != "O0" and half not in (None, knobs.amp_dtype):
            reasons["amp_dtype"] = f"the script still computes in {half}"
        if knobs.drop_overflow is False and objective and objective.cell is None and self._training.checks_overflows:
            reasons["drop_overflow"] = "the script's own code decides whether to skip an update"
        optimizer, rate = self._training.optimizer, _finite(self._training.counters.rate)
        if step > self._overflows + FIRST_UPDATES and isinstance(optimizer, ms.nn.Optimizer):
            if knobs.warmup and not number(optimizer.global_step):
                reasons["warmup"] = f"{type(optimizer).__name__} does not advance its global_step"
            if (knobs.lr_factor != 1 or knobs.warmup) and rate is None:
                reasons["warmup" if knobs.warmup else "lr_factor"] = f"{type(optimizer).__name__} never calls get_lr"
        self._run.in_force(
            step=step,
            amp_level=level,
            pins=pins,
            loss_scale=None if scale is None else number(scale),
            lr=rate,
            script_lr=_finite(self._training.counters.script_rate),
            not_applied=reasons,
            **self._digests,
        )

    def _pins_in_force(self) -> tuple[dict[str, str], dict[str, str]]:
        """Returns the type in which each pin has computed, and the reason for each knob with a pin that has not."""
        ran, pins, reasons = self._calls.pins | ({""} & self._pinned.keys()), {}, {}
        wide = "float32 with float16 products" if ran and multiplies_in_fp16() else "float32"
        idle_cells = () if ran & self._pinned.keys() else self._pinned  # A pattern may also name cells that are idle.
        for pin in sorted({*ran, *idle_cells, *self._knobs.operator_pins}):
            knob = "cpu_ops" if pin in self._moved else "fp32_ops"
            cells = self._pinned[pin].cells_and_names() if pin in self._pinned else ()
            half = next((half_dtype(cell) for _, cell in cells if half_dtype(cell)), None)
            if pin not in ran:
                reasons[knob] = f"no training step called {pin} where a pin can reach it"
            elif half:
                pins[pin] = str(half).lower()
                reasons[knob] = f"the script cast {pin} to {pins[pin]} again after it was pinned"
            else:
                pins[pin] = "float32" if pin in self._moved else wide
        return pins, reasons


def _finite(noted: Any) -> float | None:
    value = number(noted)
    return value if math.isfinite(value) else None
