import pytest
import torch
from torch import nn

from tests.kit.attach_torch import idioms

pytestmark = pytest.mark.xdist_group("torch")


@pytest.mark.parametrize("loop", idioms.Loop.__subclasses__(), ids=lambda loop: loop.__name__)
def test_watching_and_probing_change_no_digit(attached, trial, loop):
    assert attached(loop.train, probe=True)[0] == loop.train()[0]
    assert ([line["step"] for line in trial.lines("lr")], trial.values("detached")) == ([1, 2, 3, 4], [])


@pytest.mark.parametrize("loop", [idioms.ClampedGradients, idioms.SecondDerivative, idioms.UpdatedInBackward])
def test_what_reads_a_gradient_early_sees_no_supplied_scale(attached, monkeypatch, loop):
    monkeypatch.setattr(loop, "dtype", None)
    assert attached(loop.train, loss_scale=1024)[0] == loop.train()[0]


def test_a_scale_that_is_said_not_to_apply_is_not_supplied(attached, trial):
    attached(idioms.UpdatedInBackward.train, loss_scale=1024)
    assert (trial.values("unsupported")[0]["knobs"], trial.values("loss_scale")[-1]) == (["loss_scale"], 1)


def test_an_optimizer_that_was_saved_whole_takes_the_factor(attached):
    weight = nn.Parameter(torch.zeros(1))
    state = torch.optim.SGD([weight], 1.0).__getstate__()

    def script():
        optimizer = object.__new__(torch.optim.SGD)  # as pickle does
        optimizer.__setstate__(state)
        weight.sum().backward()
        optimizer.step()

    attached(script, lr_factor=0.5)
    assert weight.item() == -0.5
