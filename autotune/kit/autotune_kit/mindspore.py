"""Applies a recipe to a MindSpore network, for `Model` or a hand-written loop, in graph or PyNative mode."""

from __future__ import annotations

import math
from itertools import islice
from typing import Any, Sequence

import mindspore as ms
from mindspore import amp, nn, ops

from autotune_kit._apply.knobs import RecipeError, Scaling
from autotune_kit._apply.mindspore.cells import CellWrapper, half_dtype, places_in
from autotune_kit._apply.mindspore.loss_scale import DeviceLossScale, times
from autotune_kit._apply.mindspore.pins import Fp32Cell, matching_cells, pin_cells, pin_functions, pin_held_operators
from autotune_kit._apply.mindspore.precision import DTYPES, LEVELS
from autotune_kit._apply.mindspore.rate import adjust_rate
from autotune_kit._apply.mindspore.source_pins import apply_source_pins
from autotune_kit._apply.patcher import Patcher
from autotune_kit._events import listening, number, report
from autotune_kit._probe.mindspore.probe import MindSporeProbe
from autotune_kit._probe.schedule import FIRST_UPDATES, is_power_of_two
from autotune_kit._settings import ascend_options, kit_knobs, wants_probe

__all__ = ["Training", "configure_ascend", "prepare"]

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
    knobs, patcher, cells = kit_knobs(locals(), LEVELS), Patcher(), [cell for _, cell in network.cells_and_names()]
    if report_every < 1:
        raise RecipeError(f"report_every must be at least 1, not {report_every!r}")
    is_wrapped = any(isinstance(cell, CellWrapper) or getattr(cell, "_amp_level", None) in LEVELS[1:] for cell in cells)
    if is_wrapped or half_dtype(network):
        raise RecipeError("This network is already converted. Give its amp level to prepare(), and only there")
    if knobs.source_pins:
        apply_source_pins(patcher, knobs).check_files()
    pin_functions(patcher, knobs)
    pin_held_operators(patcher, knobs, {"": network})
    pinned = matching_cells({"": network}, knobs.module_pins)  # This comes first, as O1 makes cells of bare operators.
    network = _converted(network, "O0" if "" in pinned else str(knobs.amp_level), DTYPES[str(knobs.amp_dtype)])
    pin_cells({"": network}, pinned)
    adjust_rate(patcher, optimizer, knobs)
    step = TrainStep(WithLoss(network, loss_fn), optimizer, knobs.scaling(MANAGERS_START), clip_norm).set_train()
    return Training(network, loss_fn, step, report_every, steps)


def configure_ascend(
    *, precision_mode: str | None = None, matmul_allow_hf32: bool | None = None, conv_allow_hf32: bool | None = None
) -> None:
    """Call it once, after choosing the device and before any tensor exists. On other devices it does nothing."""
    options = ascend_options(
        precision_mode=precision_mode, matmul_allow_hf32=matmul_allow_hf32, conv_allow_hf32=conv_allow_hf32
    )
    if not options or ms.get_context("device_target") != "Ascend":
        return
    setters = getattr(getattr(getattr(ms, "device_context", None), "ascend", None), "op_precision", None)
    if all(hasattr(setters, name) for name in options):
        for name, value in options.items():
            getattr(setters, name)(value)
        return
    try:
        ms.set_context(ascend_config=options)
    except (TypeError, ValueError) as error:
        raise RecipeError(f"This MindSpore cannot set {', '.join(options)}: {error}") from None


class Training:
    """A network under its recipe. Train it with `step`, or with `model` and `callback`."""

    def __init__(self, network: Any, loss_fn: Any, cell: Any, report_every: int, steps: int | None) -> None:
        self.network = network  # converted; it shares the weights of the one given
        self._loss_fn, self._cell, self._every, self._length = loss_fn, cell, report_every, steps
        self._step = self._overflows = 0
        self._has_failed = False
        loss, as_graph = lambda batch: cell.network(*batch), ms.get_context("mode") == ms.GRAPH_MODE
        self._probe = MindSporeProbe({"": network}, loss, as_graph) if wants_probe() else None

    def step(self, *batch: Any) -> Any:
        """Train on one batch, report, and return the unscaled loss."""
        self._begin(batch)
        loss = self._cell(*batch)[0]
        self._end(self._step + 1, loss, batch)
        return loss

    def model(self, metrics: Any = None, **options: Any) -> Any:
        """A `mindspore.train.Model`. `options` are its own, such as `eval_network`."""
        if metrics is not None and self._loss_fn is not None and "eval_network" not in options:
            options.update(eval_network=nn.WithEvalCell(self.network, self._loss_fn), eval_indexes=[0, 1, 2])
        model = ms.train.Model(self._cell, metrics=metrics, **options)
        model._predict_network = self.network  # Otherwise `predict` would train.
        return model

    def callback(self, metric: str | None = None) -> Any:
        """For `Model.train` or `fit`. `metric` names the one of `fit`'s evaluations that is to be reported."""
        return ReportingCallback(self, metric)

    def _begin(self, batch: Any) -> None:
        """The first steps are probed, and then each power of two, as some faults appear only when the weights grow."""
        if self._step < FIRST_UPDATES or is_power_of_two(self._step + 1):
            self._examine(self._step + 1, batch)

    def _examine(self, step: int, batch: Any) -> None:
        if self._probe:
            self._probe.examine(step, batch, number(self._cell.scaler.scale), self._cell.scaler.is_dynamic)

    def _end(self, step: int, loss: Any, batch: Any) -> None:
        """Reads the device only at the reporting interval. In sink mode `step` may leap, and there is no `batch`."""
        previous, self._step, scaler = self._step, step, self._cell.scaler
        if (previous and previous // self._every == step // self._every and step != self._length) or not listening():
            return
        value = number(loss if loss.size == 1 else loss.mean())
        # Other ranks do not see this loss, and would not join a probe of it.
        if batch is not None and not (math.isfinite(value) or self._has_failed or scaler.has_peers):
            self._has_failed = True
            self._examine(step, batch)  # This comes first, as the report may end the trial.
        before, self._overflows = self._overflows, int(number(scaler.overflows))
        report(step, value, overflows=self._overflows - before, loss_scale=scaler.scale, steps=self._length)


class ReportingCallback(ms.train.Callback):  # type: ignore[misc]
    def __init__(self, training: Training, metric: str | None) -> None:
        super().__init__()
        self._training, self._metric, self._earlier_steps = training, metric, 0

    def on_train_begin(self, run_context: Any) -> None:
        run = run_context.original_args()
        self._earlier_steps = self._training._step  # A script may call `train` once for each epoch.
        if run.dataset_sink_mode and wants_probe() and not self._earlier_steps:  # No batch will pass the host.
            for batch in islice(run.train_dataset.create_tuple_iterator(num_epochs=1), FIRST_UPDATES):
                self._training._begin(batch)

    def on_train_step_begin(self, run_context: Any) -> None:
        run = run_context.original_args()
        if not run.dataset_sink_mode:
            self._training._begin(run.train_dataset_element)

    def on_train_step_end(self, run_context: Any) -> None:
        run = run_context.original_args()
        batch = None if run.dataset_sink_mode else run.train_dataset_element
        self._training._end(self._earlier_steps + run.cur_step_num, run.net_outputs[0], batch)

    def on_eval_end(self, run_context: Any) -> None:
        results = run_context.original_args().metrics
        if self._metric is None:
            return
        if self._metric not in results:
            raise RecipeError(f"The model has no metric {self._metric!r}. It has: {', '.join(results)}")
        report(self._training._step, metric=results[self._metric])


class WithLoss(nn.Cell):  # type: ignore[misc]
    """The last item of a batch is the label. The loss function stays in fp32, as under `Model`."""

    def __init__(self, network: Any, loss_fn: Any) -> None:
        super().__init__(auto_prefix=False)
        self._backbone = network
        self._loss_fn = loss_fn

    def construct(self, *batch: Any) -> Any:
        if self._loss_fn is None:
            output = self._backbone(*batch)
            return output[0] if isinstance(output, (tuple, list)) else output
        label = ops.functional.mixed_precision_cast(ms.float32, batch[-1])
        return self._loss_fn(self._backbone(*batch[:-1]), label)


class TrainStep(nn.TrainOneStepCell):  # type: ignore[misc]
    def __init__(self, network: Any, optimizer: Any, scaling: Scaling, clip_norm: float | None) -> None:
        super().__init__(network, optimizer)
        self.scaler = DeviceLossScale(scaling)
        self.scale_sense = self.scaler.scale
        self.scale_sense.name = "scale_sense"  # a checkpoint holds it as it does that of MindSpore's own cell
        self.clip_norm = clip_norm
        # An optimizer that was given a `loss_scale` divides by it whatever we do, so hand it that much more.
        self.optimizer_scale = float(getattr(optimizer, "loss_scale", 1.0))

    def construct(self, *batch: Any) -> Any:
        loss = self.network(*batch)
        scale = ops.ones_like(loss) * ops.cast(self.scale_sense, loss.dtype)
        gradients = self.grad_reducer(self.scaler.unscaled(self.grad(self.network, self.weights)(*batch, scale)))
        overflowed = self.scaler.check(gradients)
        if not self.scaler.drops or not overflowed:
            loss = ops.depend(loss, self._update(gradients))
        return loss, overflowed, self.scale_sense

    def _update(self, gradients: Any) -> Any:
        if self.clip_norm is not None:
            gradients = ops.clip_by_global_norm(gradients, self.clip_norm)
        if self.optimizer_scale != 1:
            gradients = ops.HyperMap()(ops.partial(times, self.optimizer_scale), gradients)
        return self.optimizer(gradients)


def _converted(network: Any, level: str, dtype: Any) -> Any:
    """Converts the network in place, and returns a cell that gives its outputs in fp32."""
    if level == "O0":
        return network
    if level == "O1":  # MindSpore's own O1 needs every cell's source, and writes its copies into the folder.
        return Output32(_narrowed(network, tuple(amp.get_white_list()), dtype))
    if level == "auto":
        options = {} if dtype == ms.float16 else {"dtype": dtype}  # older releases have no such argument
        return Output32(amp.auto_mixed_precision(network, level, **options))
    network.to_float(dtype)
    for place in places_in(network):
        if level == "O2" and issubclass(type(place.cell), tuple(amp.get_black_list())):
            place.replace(Fp32Cell(place.cell.to_float(ms.float32), dtype))
    return Output32(network)


def _narrowed(cell: Any, listed: tuple[type, ...], dtype: Any) -> Any:
    if getattr(cell, "fp32", False) or isinstance(cell, CellWrapper):  # a shared cell comes twice
        return cell
    if issubclass(type(cell), listed):
        return Output32(cell.to_float(dtype))
    for place in [place for place in places_in(cell) if place.parent is cell]:
        place.replace(_narrowed(place.cell, listed, dtype))
    for name, operator in list(vars(cell).items()):
        if isinstance(operator, listed):
            delattr(cell, name)
            setattr(cell, name, Output32(OperatorCell(operator).to_float(dtype)))
    return cell


class Output32(CellWrapper):
    def construct(self, *args: Any, **kwargs: Any) -> Any:
        return ops.functional.mixed_precision_cast(ms.float32, self._backbone(*args, **kwargs))


class OperatorCell(nn.Cell):  # type: ignore[misc]
    """Only a cell can be given a precision."""

    def __init__(self, operator: Any) -> None:
        super().__init__(auto_prefix=False)
        self.operator = operator

    def construct(self, *args: Any) -> Any:
        return self.operator(*args)
