import sys
from functools import partial
from types import ModuleType, SimpleNamespace

import pytest
import torch
from autotune_kit._watch.torch import readings
from autotune_kit.torch import _ascend
from torch import nn

from tests.kit.attach_torch import scripts
from tests.kit.attach_torch.scripts import Net, nanogpt, no_scaler

pytestmark = pytest.mark.xdist_group("torch")


def test_a_compiled_model_is_watched_and_compiled_once(attached, trial, monkeypatch):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(scripts, "Net", lambda: torch.compile(nn.Linear(4, 1), backend=backend))
    attached(no_scaler, probe=True, loss_scale=8)
    assert (trial.values("loss_scale"), trial.values("observed")[0]["start"]["amp_level"]) == ([8] * 4, "O1")
    assert len(graphs) == 1


def test_gradients_without_backward_cannot_be_scaled(attached, trial):
    def script():
        weight = nn.Parameter(torch.ones(1))
        weight.grad = torch.autograd.grad(weight.square(), weight)[0]
        torch.optim.SGD([weight], 0.1).step()

    attached(script, loss_scale=8)
    assert list(trial.values("in_force")[0]["not_applied"]) == ["loss_scale"]


def test_an_empty_step_before_training_is_not_taken_for_the_scripts_first(attached, trial):
    attached(lambda: torch.optim.SGD(Net().parameters(), 0.1).step() or nanogpt())
    assert (trial.values("observed")[0]["start"]["loss_scale"], trial.values("unsupported")) == ("dynamic", [])


def test_a_supplied_scale_leaves_an_inputs_gradient_true(attached):
    def script():
        x = torch.ones(1, requires_grad=True)
        (3 * x).sum().backward()
        return x.grad.item()

    assert attached(script, loss_scale=1024) == 3


@pytest.fixture
def torch_npu(monkeypatch):
    """As in its source: the scaler overrides `scale` and `step` without calling its base, and has a fixed mode."""
    scale, step, update = (getattr(torch.amp.GradScaler, name) for name in ("scale", "step", "update"))

    class GradScaler(torch.amp.GradScaler):
        def __init__(self, dynamic=True):
            super().__init__("cpu", init_scale=128.0)
            self._dynamic = dynamic

        def scale(self, outputs):
            return scale(self, outputs)

        def step(self, optimizer):
            return step(self, optimizer)

        def update(self):
            update(self, None if self._dynamic else self._scale.clone())

    module = ModuleType("torch_npu.npu.amp.grad_scaler")
    module.GradScaler = GradScaler
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


@pytest.mark.parametrize(("dynamic", "own"), [(True, "dynamic"), (False, 128)])
def test_torch_npus_own_scaler_is_observed_and_steered(attached, trial, torch_npu, dynamic, own):
    script = partial(nanogpt, scaler=partial(torch_npu.GradScaler, dynamic))
    losses, _ = attached(script, loss_scale=32)
    assert trial.values("observed")[0]["start"]["loss_scale"] == own
    assert (trial.values("loss"), trial.values("loss_scale")) == (pytest.approx(losses), [32] * 4)


def test_an_optimizer_that_keeps_its_own_gradient_buffer_is_really_skipped(attached):
    """torch_npu's fused optimizers step on one combined tensor, whatever `grad` holds."""
    steps = []

    class Fused(torch.optim.SGD):
        def step(self, closure=None):
            steps.append(1)

    def script(gradient):
        weight = nn.Parameter(torch.ones(()))
        optimizer = Fused([weight], 0.1)
        (weight * gradient).backward()
        optimizer.step()
        return len(steps)

    assert [attached(partial(script, gradient), loss_scale=8) for gradient in (torch.inf, 1.0)] == [0, 1]


def test_the_probe_leaves_a_saturating_chips_flag_as_it_was(monkeypatch):
    def ask(tensors):
        was_set, chip.flag, chip.sample = chip.flag, False, tensors[0]
        return was_set

    monkeypatch.setattr(_ascend, "chip_overflowed", ask)
    for before in (False, True):
        chip = SimpleNamespace(flag=before)
        with _ascend.chip_flag_kept(torch.device("cpu")):
            chip.flag = True
        assert (chip.flag, bool(chip.sample.isinf())) == (False, before)


def test_a_reading_waits_for_nothing_and_comes_in_order(monkeypatch):
    def on_host(value, events):
        events.append(SimpleNamespace(query=lambda: value in arrived, synchronize=lambda: waits.append(value)))
        return value

    monkeypatch.setattr(readings, "_on_host", on_host)
    arrived, waits, delivered, queue = {2}, [], [], readings.Readings()
    for loss in (1, 2, 3):
        queue.add({"loss": loss}, lambda loss: delivered.append(loss))
        assert (delivered, waits) == ([1, 2] if loss == 3 else [], [])
        arrived.add(loss - 1)
    queue.flush()
    assert (delivered, waits) == ([1, 2, 3], [3])


@pytest.mark.parametrize("knobs", [{"amp_level": "O2"}, {"fp32_ops": ["0"]}, {"amp_level": "O2", "fp32_ops": ["0"]}])
def test_a_scripts_keywords_may_be_named_as_our_own_parameters_are(attached, trial, knobs):
    keywords = dict.fromkeys(["module", "forward", "call", "step", "optimizer"], 1)

    class Scaled(nn.Linear):
        def forward(self, x, **factors):
            return super().forward(x) * len(factors)

    class Outer(nn.Sequential):
        def forward(self, x, **factors):
            return self[0](x, **factors)

    class Stepper(torch.optim.SGD):
        def step(self, **given):
            assert given == keywords
            super().step()

    def script():
        model = Outer(Scaled(1, 1))
        optimizer = Stepper(model.parameters(), 0.1)
        with scripts.autocast():
            model(torch.ones(2, 1), **keywords).float().sum().backward()
        optimizer.step(**keywords)

    attached(script, probe=True, **knobs)
    assert (len(trial.lines("lr")), trial.values("detached")) == (1, [])
