import copy
import random
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from autotune_kit import _events
from autotune_kit.torch import prepare
from torch import nn

pytestmark = [pytest.mark.xdist_group("torch"), pytest.mark.filterwarnings("error:autotune_kit")]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def chain(**modules):
    return nn.Sequential(OrderedDict(modules))


def probed(trial, steps=1, recipe=(), **middle):
    torch.manual_seed(0)
    trial.set(probe=True, **dict(recipe))
    model = chain(stem=nn.Linear(8, 8), **middle, act=nn.ReLU(inplace=True), head=nn.Linear(8, 8))
    training = prepare(model, torch.optim.SGD(model.parameters(), 0), nn.MSELoss(), amp_level="O2", loss_scale=1)
    for _ in range(steps):
        training.step(torch.randn(32, 8), torch.randn(32, 8))
    return trial.suspects()


def softmax(x, limit=lambda x: x):
    weights = limit((30 * x).exp())
    return limit(weights / limit(weights.sum(-1, keepdim=True)))


def test_a_sound_model_has_candidates_and_no_suspect(trial):
    assert probed(trial, steps=9, norm=nn.BatchNorm1d(8), drop=nn.Dropout()) == {}
    assert list(trial.suspects(0)) == ["stem", "norm", "drop", "act", "head"]
    assert len(trial.values("probe")) == 5  # steps 1 to 4, and 8


def test_both_faults_are_blamed_and_nothing_downstream(trial):
    assert set(probed(trial, one=Apply(softmax), between=nn.Linear(8, 8), two=Apply(lambda x: softmax(3 * x)))) == {
        "one",
        "two",
    }


def test_saturation_is_seen_without_any_inf(trial):
    suspects = probed(trial, saturating=Apply(lambda x: softmax(x, torch.nan_to_num)))
    assert list(suspects) == ["saturating"]
    assert "is off by" in suspects["saturating"]
    assert np.isfinite(trial.values("loss")).all()


def test_a_result_that_does_not_fit_blames_its_whole_span_first(trial):
    suspects = probed(trial, span=chain(exp=Apply(lambda x: (12 * x).exp()), log=Apply(torch.log1p)))
    assert list(suspects) == ["span", "span.exp"]
    assert "overflows" in suspects["span.exp"]


def test_a_module_that_is_already_pinned_is_not_blamed(trial):
    assert probed(trial, recipe={"fp32_ops": ["fragile"]}, fragile=Apply(softmax)) == {}


def test_a_fault_of_the_backward_pass_alone(trial):
    assert list(probed(trial, root=Apply(lambda x: ((x - x.detach()) ** 2 + 1e-12).sqrt() + x))) == ["root"]


def test_underflow_is_blamed_where_it_starts_and_the_suggested_scale_cures_it(trial):
    assert "underflows" in probed(trial, damp=Apply(lambda x: x * 1e-6 + 1))["damp"]
    scale = trial.values("probe")[-1]["loss_scale"]
    assert probed(trial, recipe={"loss_scale": scale}, damp=Apply(lambda x: x * 1e-6 + 1)) == {}


def test_little_headroom_ranks_first_without_being_a_fault(trial):
    assert probed(trial, recipe={"loss_scale": 1024}, large=Apply(lambda x: x * 1e4), norm=nn.LayerNorm(8)) == {}
    assert "headroom" in trial.suspects(0.5)["large"]


def test_bf16_has_the_range_and_needs_no_scale(trial):
    assert probed(trial, recipe={"amp_dtype": "bf16"}, wide=Apply(lambda x: x * 1e6 / 1e6)) == {}
    assert trial.values("probe")[-1]["loss_scale"] is None


def test_a_late_fault_is_probed_when_its_loss_is_reported(trial):
    trial.set(probe=True)
    model = chain(square=Apply(lambda x: (x * x).sqrt()), head=nn.Linear(1, 1))
    training = prepare(model, torch.optim.SGD(model.parameters(), 0), amp_level="O2", loss_scale=2, report_every=1)
    for value in [1.0] * 5 + [300.0]:
        training.step(torch.tensor([[value]]))
    assert trial.suspects()["square"].startswith("at step 6")


def test_the_probe_leaves_the_training_as_it_was(trial):
    noise = Apply(lambda x: x + torch.rand_like(x) + random.random() + np.random.rand())
    start = chain(stem=nn.Linear(8, 8), norm=nn.BatchNorm1d(8), drop=nn.Dropout(), noise=noise, head=nn.Linear(8, 8))

    def trained(probe):
        trial.set(probe=probe)
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model = copy.deepcopy(start)
        training = prepare(model, torch.optim.Adam(model.parameters()), nn.MSELoss(), amp_level="O2", loss_scale=8)
        for _ in range(3):
            training.step(torch.randn(8, 8), torch.randn(8, 8))
        return model.state_dict()

    torch.testing.assert_close(trained(probe=True), trained(probe=False), rtol=0, atol=0)
    assert len(trial.values("probe")) == 3


def test_the_probes_time_is_no_part_of_a_steps(trial, monkeypatch):
    calls = []
    monkeypatch.setattr(_events, "time", SimpleNamespace(time=lambda: len(calls)))  # a second for each forward pass
    monkeypatch.setattr(_events, "clock", _events.Clock())
    trial.set(probe=True)
    model = chain(head=nn.Linear(1, 1), count=Apply(lambda x: calls.append(1) or x))
    training = prepare(model, torch.optim.SGD(model.parameters(), 0), amp_level="O1", report_every=1)
    for _ in range(3):
        training.step(torch.ones(1, 1))
    assert (len(calls), trial.values("time")) == (9, [1, 2, 3])


def test_a_probe_that_fails_still_lists_the_candidates_and_training_goes_on(trial):
    def short_of_memory(x):
        if x.dtype == torch.float32:
            raise MemoryError
        return x

    with pytest.warns(UserWarning, match="the probe stops"):
        probed(trial, steps=2, large=Apply(short_of_memory))
    assert list(trial.suspects(0)) == ["stem", "large", "act", "head"]
    assert trial.values("step") == [1]
