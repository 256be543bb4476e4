import atexit
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from autotune_kit._apply.torch.loss_scale import overflow_in
from autotune_kit._watch.torch import readings
from torch import nn

from tests.kit.attach_torch import scripts
from tests.kit.attach_torch.scripts import Net, nanogpt, no_scaler

pytestmark = pytest.mark.xdist_group("torch")


def test_a_compiled_model_is_watched_and_compiled_once(attached, trial, monkeypatch):
    torch.compiler.reset()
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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("value", "expected"), [(60000, 0), (torch.inf, 1), (-torch.inf, 1), (torch.nan, 1)])
def test_an_overflow_is_found_in_any_dtype_and_a_large_sum_is_none(dtype, value, expected):
    gradients = [torch.ones(2), torch.tensor([60000, value], dtype=dtype), torch.ones(0), torch.ones(2).half()]
    assert overflow_in(gradients) == expected


def test_apex_gets_the_level_and_the_scale_as_its_own_arguments(attached, trial, monkeypatch):
    given, amp = {}, ModuleType("apex.amp")
    amp.initialize = lambda model, optimizer, **options: given.update(options)
    monkeypatch.setitem(sys.modules, "apex.amp", amp)
    attached(lambda: amp.initialize(None, None, True, "O2") or no_scaler(), amp_level="O1", loss_scale=128)
    assert given == {"enabled": True, "opt_level": "O1", "loss_scale": 128}
    start = trial.values("observed")[0]["start"]
    assert (start["amp_level"], start["loss_scale"], trial.values("in_force")[-1]["not_applied"]) == (
        "O2",
        "dynamic",
        {},
    )


def test_a_resumed_optimizer_that_counts_in_its_groups_does_not_warm_up_again(attached, trial):
    def script():
        optimizer = torch.optim.SGD([{"params": [weight := nn.Parameter(torch.ones(()))], "step": 50}], 1.0)
        weight.backward()
        optimizer.step()

    attached(script, warmup=10)
    assert trial.values("lr") == [1]


def test_a_last_flush_that_fails_does_not_detach(attached, trial, monkeypatch):
    handlers = []
    monkeypatch.setattr(atexit, "register", handlers.append)
    monkeypatch.setattr(readings.Readings, "flush", lambda _: 1 / 0)
    attached(lambda: no_scaler() and [handler() for handler in handlers])
    assert (bool(handlers), trial.values("detached")) == (True, [])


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
