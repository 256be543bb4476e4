"""The one call, and what it returns."""

from __future__ import annotations

from itertools import islice
from typing import Any, Sequence

import mindspore as ms
from mindspore import nn

from autotune_kit._apply.knobs import RecipeError
from autotune_kit._apply.mindspore.cells import CellWrapper, half_dtype
from autotune_kit._apply.mindspore.module_pins import matching_cells, pin_cells
from autotune_kit._apply.mindspore.operator_pins import apply_operator_pins, pin_held_operators
from autotune_kit._apply.mindspore.precision import DTYPES, LEVELS
from autotune_kit._apply.mindspore.rate import adjust_rate
from autotune_kit._apply.mindspore.source_pins import apply_source_pins
from autotune_kit._apply.patcher import Patcher
from autotune_kit._events import number, report
from autotune_kit._probe.mindspore.probe import MindSporeProbe
from autotune_kit._progress import Progress
from autotune_kit._settings import FIRST_STEPS, kit_knobs, wants_probe
from autotune_kit.mindspore._precision import convert
from autotune_kit.mindspore._step import TrainStep, WithLoss

MANAGERS_START = 2.0**24  # as in DynamicLossScaleManager


def prepare(
    network: Any,
    optimizer: Any,
    loss_fn: Any = None,
    *,
    amp_level: str = "O0",
    amp_dtype: str = "fp16",
    fp32_ops: Sequence[str | type] = (),
    loss_scale: float | str | None = None,
    loss_scale_start: float | None = None,
    loss_scale_window: int | None = None,
    drop_overflow: bool | None = None,
    warmup: int = 0,
    clip_norm: float | None = None,
    steps: int | None = None,
    report_every: int = 10,
) -> Training:
    """Apply the recipe to an unconverted network and its optimizer. The arguments hold where it sets nothing.

    With no `loss_fn` the network returns its own loss. Otherwise the last item of a batch is the label.
    """
    script = {
        "amp_level": amp_level,
        "amp_dtype": amp_dtype,
        "fp32_ops": fp32_ops,
        "loss_scale": loss_scale,
        "loss_scale_start": loss_scale_start,
        "loss_scale_window": loss_scale_window,
        "drop_overflow": drop_overflow,
        "warmup": warmup,
    }
    knobs, patcher = kit_knobs(script, LEVELS), Patcher()
    if _is_converted(network):
        raise RecipeError("This network is already converted. Give its amp level to prepare(), and only there")
    if knobs.source_pins:
        apply_source_pins(patcher, knobs).check_files()
    if knobs.operator_pins:
        apply_operator_pins(patcher, knobs)
        pin_held_operators(patcher, knobs, {"": network})
    pinned = matching_cells({"": network}, knobs.module_pins)  # This comes first, as O1 makes cells of bare operators.
    dtype, scaling = DTYPES[str(knobs.amp_dtype)], knobs.scaling(MANAGERS_START)
    converted = convert(network, "O0" if "" in pinned else str(knobs.amp_level), dtype)
    pin_cells({"": converted}, pinned)
    adjust_rate(patcher, optimizer, knobs)
    cell = TrainStep(WithLoss(converted, loss_fn), optimizer, scaling, clip_norm).set_train()
    scaler, is_compiled, probe = cell.scaler, ms.get_context("mode") == ms.GRAPH_MODE, None
    if wants_probe():
        probe = MindSporeProbe(
            {"": converted},
            lambda batch: cell.network(*batch),
            lambda: number(scaler.scale),
            scaler.is_dynamic,
            is_compiled,
        )
    progress = Progress(report_every, steps, lambda: (scaler.overflows, scaler.scale), probe, scaler.has_peers)
    return Training(converted, loss_fn, cell, progress)


def _is_converted(network: Any) -> bool:
    return bool(half_dtype(network)) or any(
        isinstance(cell, CellWrapper) or getattr(cell, "_amp_level", None) in LEVELS[1:]
        for _, cell in network.cells_and_names()
    )


class Training:
    """A network under its recipe. Train it with `step`, or with `model` and `callback`."""

    def __init__(self, network: Any, loss_fn: Any, cell: Any, progress: Progress) -> None:
        self.network = network  # converted; it shares the weights of the one given
        self._loss_fn, self._cell, self._progress = loss_fn, cell, progress

    def step(self, *batch: Any) -> Any:
        """Train on one batch, report, and return the unscaled loss."""
        self._progress.begin(batch)
        loss = self._cell(*batch)[0]
        self._progress.end(_mean(loss), batch)
        return loss

    def model(self, metrics: Any = None, **options: Any) -> Any:
        """A `mindspore.train.Model`. `options` are its own, such as `eval_network`."""
        if metrics is not None and self._loss_fn is not None and "eval_network" not in options:
            options.update(eval_network=nn.WithEvalCell(self.network, self._loss_fn), eval_indexes=[0, 1, 2])
        model = ms.train.Model(self._cell, metrics=metrics, **options)
        model._predict_network = self.network  # or else `predict` would train
        return model

    def callback(self, metric: str | None = None) -> Any:
        """For `Model.train` or `fit`. `metric` names the one of `fit`'s evaluations that is to be reported."""
        return Reporter(self._progress, metric)


class Reporter(ms.train.Callback):  # type: ignore[misc]
    def __init__(self, progress: Progress, metric: str | None) -> None:
        super().__init__()
        self._progress, self._metric = progress, metric
        self._earlier_steps = 0

    def on_train_begin(self, run_context: Any) -> None:
        run = run_context.original_args()
        self._earlier_steps = self._progress.step  # a script may call `train` once for each epoch
        if run.dataset_sink_mode and wants_probe() and not self._earlier_steps:  # no batch will pass by us
            for batch in islice(run.train_dataset.create_tuple_iterator(num_epochs=1), FIRST_STEPS):
                self._progress.begin(batch)

    def on_train_step_begin(self, run_context: Any) -> None:
        run = run_context.original_args()
        if not run.dataset_sink_mode:
            self._progress.begin(run.train_dataset_element)

    def on_train_step_end(self, run_context: Any) -> None:
        run = run_context.original_args()
        batch = None if run.dataset_sink_mode else run.train_dataset_element
        self._progress.end(_mean(run.net_outputs[0]), batch, self._earlier_steps + run.cur_step_num)

    def on_eval_end(self, run_context: Any) -> None:
        results = run_context.original_args().metrics
        if self._metric is None:
            return
        if self._metric not in results:
            raise RecipeError(f"The model has no metric {self._metric!r}. It has: {', '.join(results)}")
        report(self._progress.step, metric=results[self._metric])


def _mean(loss: Any) -> Any:
    return loss if loss.size == 1 else loss.mean()
