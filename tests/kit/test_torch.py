import copy
import json
import os
import subprocess
import sys

import pytest
import torch
from autotune_kit import RecipeError
from autotune_kit.torch import _PATCHER, prepare
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = [pytest.mark.xdist_group("torch"), pytest.mark.usefixtures("trial")]
HALF, BF16, FULL = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture(autouse=True)
def unpatched():
    with _PATCHER.undo:
        yield


class Recording(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        self.computed_in = output.dtype
        return output


class Special(Recording):
    pass


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = Recording(4, 4)
        self.blocks = nn.ModuleList([nn.Sequential(nn.LayerNorm(4), nn.BatchNorm1d(4), Recording(4, 4))])
        self.last = Special(4, 4)
        self.weight = nn.Parameter(torch.eye(4))

    def forward(self, x):
        return self.last(self.blocks[0](self.first(x)) @ self.weight)  # a bare product after a pin


class Line(nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return (self.weight * x).sum()


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr)


def moved(inputs, **knobs):
    model = Line()
    training = prepare(model, sgd(model), amp_level="O2", report_every=1, **knobs)
    for value in inputs:
        training.step(torch.tensor([value]))
    return -model.weight.item()


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize(("name", "half"), [("fp16", HALF), ("bf16", BF16)])
@pytest.mark.parametrize(
    ("pins", "wide"),
    [([], ""), (["first"], "a"), (["Special"], "c"), ([Special], "c"), (["blocks"], "b"), (["*.2", "last"], "bc")],
)
def test_each_module_computes_in_the_dtype_of_the_recipe(level, name, half, pins, wide):
    model = Net()
    training = prepare(model, sgd(model), nn.MSELoss(), amp_level=level, amp_dtype=name, fp32_ops=pins, loss_scale=8)
    before = copy.deepcopy(model.state_dict())
    training.step(torch.randn(8, 4), torch.randn(8, 4))
    seen = [layer.computed_in for layer in (model.first, model.blocks[0][2], model.last)]
    assert seen == [FULL if letter in wide else half for letter in "abc"]
    for key in ("first.weight", "weight", "blocks.0.1.running_mean"):
        assert model.state_dict()[key].dtype == FULL
        assert not torch.equal(model.state_dict()[key], before[key])


def test_the_trials_recipe_overrides_the_script_only_while_training(trial):
    trial.set(amp_level="O2", fp32_ops=["last"])
    model = Net()
    with prepare(model, sgd(model), amp_level="O0").precision():
        model(torch.randn(2, 4))
    assert (model.first.computed_in, model.last.computed_in) == (HALF, FULL)
    assert model(torch.randn(2, 4)).dtype == model.first.computed_in == FULL


def test_with_no_recipe_the_training_is_the_plain_one():
    model, batch = Net(), (torch.randn(8, 4), torch.randn(8, 4))
    plain = copy.deepcopy(model)
    prepare(model, sgd(model), nn.MSELoss()).step(*batch)
    nn.MSELoss()(plain(batch[0]), batch[1]).backward()
    sgd(plain).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_the_loss_is_found_after_the_logits():
    class WithLogits(Line):
        def forward(self, x):
            return -self.weight * x.repeat(2), super().forward(x)

    model = WithLogits()
    prepare(model, sgd(model)).step(torch.ones(1))
    assert model.weight.item() == pytest.approx(-0.1)


def test_a_pin_that_matches_nothing_is_an_error_even_at_o0():
    with pytest.raises(RecipeError, match="are: LayerNorm"):
        prepare(Net(), None, fp32_ops=["Layernorm"])


@pytest.mark.parametrize(
    ("knobs", "change"),
    [
        ({"loss_scale": 1}, 0.3),
        ({"loss_scale": 1024}, 0.3),
        ({"loss_scale": 1024, "drop_overflow": False}, 0.3),
        ({"loss_scale": "dynamic", "loss_scale_start": 1024, "loss_scale_window": 1}, 0.3),
        ({"loss_scale": "dynamic"}, 0.2),  # 65536 overflows once
        ({"loss_scale": 1024, "warmup": 2}, 0.25),
        ({"loss_scale": 1024, "clip_norm": 0.5}, 0.15),
    ],
)
def test_the_real_weight_change_under_each_policy(knobs, change):
    assert moved([1.0] * 3, **knobs) == pytest.approx(change, rel=1e-4)


def test_a_dynamic_scale_halves_and_doubles_and_a_skip_is_no_warm_up_step(trial):
    knobs = {"loss_scale": "dynamic", "loss_scale_start": 1024, "loss_scale_window": 2, "warmup": 2}
    assert moved([100.0, 1.0, 1.0], **knobs) == pytest.approx(0.15)
    assert (trial.values("overflows"), trial.values("loss_scale")) == ([1, 0, 0], [512, 512, 1024])


def test_an_overflow_is_skipped_only_if_the_policy_says_so(trial):
    assert moved([100.0], loss_scale=1024) == 0
    assert moved([100.0], loss_scale=1024, drop_overflow=False) == torch.inf
    assert trial.values("overflows") == [1, 1]


def test_only_the_first_the_last_and_each_tenth_step_are_reported_and_no_overflow_is_lost(trial):
    model = Line()
    training = prepare(model, sgd(model), amp_level="O2", loss_scale=1024, steps=25)
    for _ in range(25):
        training.step(torch.tensor([100.0]))
    assert (trial.values("step"), trial.values("overflows")) == ([1, 10, 20, 25], [1, 9, 10, 5])


def test_micro_batches_are_averaged_and_a_resumed_run_goes_on(trial):
    model = Line()
    first, resumed = (prepare(model, sgd(model), loss_scale=8, warmup=2, report_every=1) for _ in range(2))
    first.backward(torch.tensor([1.0]))
    first.backward(x=torch.tensor([3.0]))
    first.update()
    resumed.load_state_dict(first.state_dict())
    resumed.step(torch.tensor([1.0]))
    assert (model.weight.item(), trial.values("step")) == (pytest.approx(-0.2), [1, 2])


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_library_layers_and_activation_checkpointing(trial, level):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(5, 8)
            self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

        def forward(self, tokens):
            hidden = checkpoint(self.layer, self.embed(tokens), use_reentrant=False)
            return {"loss": (hidden @ self.embed.weight.T).mean()}

    trial.set(probe=True)
    model = Encoder()
    prepare(model, sgd(model), amp_level=level, loss_scale=8, fp32_ops=["layer.linear1"]).step(torch.eye(3).long())
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert trial.suspects() == {}
    assert trial.suspects(0)["layer.self_attn"] == "nothing wrong was seen"


def test_the_documented_lines(trial, documented):
    trial.set(fp32_ops=["first"], loss_scale=8)
    model = Net()
    optimizer = sgd(model)
    names = {"loader": [(torch.randn(8, 4), torch.randn(8, 4))] * 10, "loss_fn": nn.MSELoss()}
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    exec(documented("PyTorch")[0], {**names, "model": model, "optimizer": optimizer, "scheduler": scheduler})
    first, last = trial.values("loss")
    assert last < first
    assert (model.first.computed_in, model.last.computed_in) == (FULL, HALF)


RANK_SCRIPT = """
import sys, torch
from autotune_kit.torch import prepare
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False)))
torch.nn.init.zeros_(model.module[0].weight)
training = prepare(model, torch.optim.SGD(model.parameters(), 0.1), amp_level="O2", loss_scale=1024, report_every=1)
for value in (1.0 + 2 * rank, 1.0 + 99 * rank):
    training.step(torch.tensor([[value]]))
print(model.module[0].weight.item())
"""


def test_two_ranks_skip_together_and_one_reports(trial, tmp_path):
    trial.set(probe=True)
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, "-c", RANK_SCRIPT, rank, str(tmp_path / "store")] for rank in "01"]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, env=env) for command in commands]
    try:
        weights = [json.loads(rank.communicate(timeout=300)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert weights == pytest.approx([-0.2, -0.2])
    assert trial.values("overflows") == [0, 1]
    assert list(trial.suspects(0)) == ["0"]
