"""Reads the counters between the script's calls, and writes the curve, the proof and the probe's findings."""

from __future__ import annotations

import atexit
import math
import time
from functools import partial
from itertools import islice
from typing import Any, Callable

import mindspore as ms

from autotune_kit._events import clock, number
from autotune_kit._frameworks import world_size
from autotune_kit._nested import leaves_of, loss_in, replaced
from autotune_kit._probe import Probe
from autotune_kit._settings import FIRST_STEPS, HALVES
from autotune_kit._watch.mindspore.gradients import Gradients, Source
from autotune_kit._watch.mindspore.levels import Levels
from autotune_kit._watch.mindspore.optimizers import Optimizers
from autotune_kit._watch.mindspore.references import is_optimizer
from autotune_kit._watch.mindspore.steps import Steps
from autotune_kit._watch.request import scaling_of
from autotune_kit._watch.run import Run, digest
from autotune_kit.mindspore._cells import cells_of, half_dtype, unwrapped
from autotune_kit.mindspore._precision import DTYPES, called_pins
from autotune_kit.mindspore._subject import Twin

READ_EVERY = 2.0  # seconds, on a device, for which a reading makes the host wait
DIGESTED_WEIGHTS = 4


class Reporter:
    def __init__(self, run: Run, steps: Steps, levels: Levels, gradients: Gradients, optimizers: Optimizers) -> None:
        self._run, self._steps, self._levels = run, steps, levels
        self._gradients, self._optimizers = gradients, optimizers
        self._digests: dict[str, str | None] = {"weights": None, "batch": None}
        self._has_begun = False
        self._first_step: int | None = None  # the optimizer's own count, which a checkpoint restores
        self._probe: Probe | None = None
        self._probed = self._overflows = 0
        self._read_at = 0.0
        run.patch(ms.train.Model, "_train", self._train)

    def before(self, args: Any, uncompiled: Callable[[], Any]) -> None:
        """Until the first step, this also comes before compiled calls that turn out not to train."""
        source = self._gradients.source
        if not self._has_begun:
            self._note_start(args)
        elif self._gradients.skipped is not None:
            self._read_if_due()  # the script may have skipped an update since our last call
        step = self._run.steps + 1
        if source and source.networks and args and self._probed < step and self._run.wants_probe(step):
            self._examine(source, step, uncompiled)

    def after(self, target: Any, outputs: Any) -> None:
        source = self._gradients.source
        if not self._has_begun:
            self._has_begun = True
            atexit.register(self._read_last)
        # A cell that also updates returns its loss, and so does the cell around it in sink mode.
        if source and source.cell is not None and target is not None and not is_optimizer(target):
            holds_optimizer = id(target) not in self._gradients.train_cells or any(map(is_optimizer, target.cells()))
            source.loss = loss_in(outputs) if holds_optimizer else None
        self._read_if_due()

    def _train(
        self, train: Callable[..., Any], model: Any, epoch: int, dataset: Any, *args: Any, **options: Any
    ) -> Any:
        """In sink mode no batch passes the host, and one call may run a whole epoch."""
        sinks = ms.get_context("mode") == ms.GRAPH_MODE and ms.get_context("device_target") != "CPU"
        source = self._gradients.source
        sinks = sinks and options.get("dataset_sink_mode")
        if sinks and self._run.request.mode == "probe":
            options["dataset_sink_mode"] = False
        elif sinks and self._run.request.probes and source and not self._probed:
            with self._run.guard():
                batches = islice(dataset.create_tuple_iterator(num_epochs=1), FIRST_STEPS if source.networks else 0)
                for step, batch in enumerate(batches, start=1):
                    self._examine(source, step, partial(model.train_network.construct, *batch))
        return train(model, epoch, dataset, *args, **options)

    def _note_start(self, args: Any) -> None:
        optimizer = self._optimizers.first
        if optimizer is None:
            return
        # Biases begin alike for every seed. Reading a weight that is not yet made would draw its numbers too early.
        weights = sorted((each for each in optimizer.parameters if not each.has_init), key=lambda each: each.ndim < 2)
        tensors = [leaf for leaf in leaves_of(args) if isinstance(leaf, ms.Tensor)]
        for name, values in (("weights", weights[:DIGESTED_WEIGHTS]), ("batch", tensors)):
            self._digests[name] = digest(each.asnumpy() for each in values) if values else None
        if isinstance(optimizer, ms.nn.Optimizer):
            self._first_step = int(number(optimizer.global_step))

    def _examine(self, source: Source, step: int, uncompiled: Callable[[], Any]) -> None:
        with replaced(vars(self._steps), "is_probing", True):
            with clock.stopped():
                batch = self._gradients.batch_of(uncompiled)
            if batch:
                self._probed = step
                self._probe = self._probe or self._new_probe(source)
                self._probe.examine(step, batch)

    def _new_probe(self, source: Source) -> Probe:
        half, scaler = self._half(source) or "fp16", self._gradients.scaler
        policy = self._run.request.knobs.loss_scale or source.own_policy
        scaling = scaling_of(policy, number(scaler.scale if scaler else source.own_scale))
        return Probe(Twin(source.networks, source.unscaled_loss, DTYPES[half]), HALVES[half], scaling)

    def _half(self, source: Source | None) -> str | None:
        dtypes = {half_dtype(unwrapped(cell)) for cell in cells_of(source.networks).values()} if source else set()
        return "bf16" if ms.bfloat16 in dtypes else None if self._levels.own == "O0" else "fp16"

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
        source, scaler, skipped = self._gradients.source, self._gradients.scaler, self._gradients.skipped
        skips = _count(skipped)
        step = _count(self._optimizers.calls) + skips
        if step <= self._run.steps:
            return
        scale = scaler.scale if scaler else source.own_scale if source else None
        if step.bit_length() > self._run.steps.bit_length():
            self._prove(source, step, scale)
        earlier, self._overflows = self._overflows, skips + _count(scaler and scaler.overflows)
        is_checked = skipped is not None or (scaler is not None and scaler.drops)
        loss = source.loss if source and isinstance(source.loss, ms.Tensor) else None
        self._run.step(
            step=step,
            loss=None if loss is None else loss.asnumpy().mean(),
            overflows=self._overflows - earlier if is_checked else None,
            loss_scale=scale,
            lr=_rate(self._optimizers.rate),
        )

    def _prove(self, source: Source | None, step: int, scale: Any) -> None:
        optimizer, knobs, levels = self._optimizers.first, self._run.request.knobs, self._levels
        if not self._run.steps:
            self._introduce(source)
        pinned = source.pinned if source else {}
        pins = {path: _dtype(cell) for path, cell in pinned.items() if path in called_pins}
        not_applied = {}
        if knobs.amp_level not in (None, levels.in_force):
            not_applied["amp_level"] = f"the script sets no amp level; it can run at {' or '.join(levels.choices)}"
        if source and knobs.loss_scale not in (None, source.own_policy) and not self._gradients.scaler:
            not_applied["loss_scale"] = "the script takes its gradients where no scale can be put in"
        if pinned and not pins:
            not_applied["fp32_ops"] = f"{', '.join(pinned)} was never called through its parent"
        for path in (path for path, dtype in pins.items() if dtype != "float32"):
            not_applied["fp32_ops"] = f"the script cast {path} to {pins[path]} again after it was pinned"
        has_updated = step > self._overflows + FIRST_STEPS
        if knobs.warmup and has_updated and self._first_step is not None and not number(optimizer.global_step):
            not_applied["warmup"] = f"{type(optimizer).__name__} does not advance its global_step"
        if (knobs.lr_factor != 1 or knobs.warmup) and has_updated and _rate(self._optimizers.rate) is None:
            not_applied["warmup" if knobs.warmup else "lr_factor"] = f"{type(optimizer).__name__} never calls get_lr"
        self._run.in_force(
            step=step,
            amp_level=levels.in_force,
            pins=pins,
            loss_scale=None if scale is None else number(scale),
            lr=_rate(self._optimizers.rate),
            script_lr=_rate(self._optimizers.script_rate),
            not_applied=not_applied,
            **self._digests,
        )

    def _introduce(self, source: Source | None) -> None:
        if source is None:
            reason = "no gradient function was made outside a compiled graph, by value_and_grad or in a cell"
            self._run.unsupported(["fp32_ops", "loss_scale"], reason)
        if self._optimizers.rate is not None and _rate(self._optimizers.rate) is None and self._is_first_skipped():
            self._optimizers.first.get_lr()  # notes the rate that the skipped update would have had
        base = "nn" if isinstance(self._optimizers.first, ms.nn.Optimizer) else "experimental.optim"
        self._run.observed(
            framework="mindspore",
            version=ms.__version__,
            device=ms.get_context("device_target").lower(),
            ranks=world_size(ms),
            places={**self._gradients.places, "converter": self._levels.converter, "optimizer": base},
            amp_level=self._levels.own,
            amp_dtype=self._half(source),
            levels=self._levels.choices,
            loss_scale=source.own_policy if source else 1,
            lr=_rate(self._optimizers.script_rate),
            resumed=bool(self._first_step),
            optimizer_step=self._first_step,
        )

    def _is_first_skipped(self) -> bool:
        scaler = self._gradients.scaler
        return bool(_count(self._gradients.skipped) or _count(scaler and scaler.overflows))


def _count(counter: Any) -> int:
    return 0 if counter is None else int(number(counter))


def _rate(noted: Any) -> float | None:
    rate = math.nan if noted is None else number(noted)
    return None if math.isnan(rate) else rate


def _dtype(cell: Any) -> str:
    halves = (half_dtype(inner) for _, inner in cell.cells_and_names())
    return str(next((dtype for dtype in halves if dtype), ms.float32)).split(".")[-1].lower()
