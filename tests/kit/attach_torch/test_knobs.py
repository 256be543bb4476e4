import io
import random
from functools import partial

import numpy as np
import pytest
import torch
from autotune_kit import RecipeError
from autotune_kit._watch.torch import reporter
from torch import nn

from tests.kit.attach_torch import scripts
from tests.kit.attach_torch.scripts import HALF, Net, closure, direct_forward, gan, half_weights, nanogpt, no_scaler

pytestmark = [pytest.mark.xdist_group("torch"), pytest.mark.filterwarnings("error:autotune_kit")]
FULL = torch.float32
LOOPS = {
    "nanogpt": (nanogpt, "O1", "dynamic"),
    "fused": (partial(nanogpt, optimizer=partial(torch.optim.AdamW, fused=True)), "O1", "dynamic"),
    "no-scaler": (no_scaler, "O1", 1),
    "bf16": (partial(no_scaler, dtype=torch.bfloat16), "O1", 1),
    "fp32": (partial(no_scaler, dtype=None), "O0", 1),
    "checkpoint": (partial(no_scaler, reentrant=False), "O1", 1),
    "reentrant": (partial(no_scaler, reentrant=True), "O1", 1),
    "half-weights": (half_weights, "O3", 1),
    "closure": (closure, "O1", 1),
    "direct-forward": (direct_forward, "O1", 1),
    "gan": (gan, "O1", 1),
}


def assert_same(first, second):
    assert first[0] == second[0]
    torch.testing.assert_close(first[1].state_dict(), second[1].state_dict(), rtol=0, atol=0)


def proof(trial):
    return trial.values("in_force")[-1]


@pytest.mark.parametrize("name", LOOPS)
def test_the_scripts_own_recipe_is_observed_and_changes_nothing_even_when_probed(attached, trial, name):
    script, level, scale = LOOPS[name]
    plain = script()
    assert_same(attached(script), plain)
    start = trial.values("observed")[0]["start"]
    assert (start["amp_level"], start["fp32_ops"], start["loss_scale"], start["lr_factor"]) == (level, [], scale, 1)
    assert trial.values("step") == [1, 2, 3, 4]
    assert_same(attached(script, probe=True, **start), plain)
    assert proof(trial)["not_applied"] == {}
    assert trial.values("detached") == trial.values("unsupported") == []


@pytest.mark.parametrize("script", [nanogpt, closure, gan, half_weights])
def test_the_curve_is_the_scripts_unscaled_loss(attached, trial, script):
    losses, _ = attached(script, loss_scale=64)
    assert trial.values("loss") == pytest.approx(losses)
    assert (trial.values("loss_scale"), trial.values("overflows")) == ([64] * 4, [0] * 4)


@pytest.mark.parametrize("name", [name for name in LOOPS if name != "fp32"])
def test_a_pin_by_the_users_path_holds_for_that_module_alone(attached, trial, name):
    pin = "net.blocks.1" if name == "closure" else "blocks.1"
    _, model = attached(LOOPS[name][0], fp32_ops=[pin])
    blocks = getattr(model, "net", model).blocks
    assert blocks[0].fc.ran_in != blocks[1].fc.ran_in == FULL
    assert blocks[1].norm.running_mean.any()
    assert (proof(trial)["pins"], proof(trial)["not_applied"]) == ({pin: "float32"}, {})


@pytest.mark.parametrize(
    ("pin", "names"),
    [("blocks.*.fc", ["blocks.0.fc", "blocks.1.fc"]), ("blocks", ["blocks"]), ("MSELoss", ["MSELoss"])],
)
def test_patterns_lists_and_a_loss_modules_class(attached, trial, pin, names):
    attached(no_scaler, fp32_ops=[pin])
    assert proof(trial)["pins"] == dict.fromkeys(names, "float32")


def test_a_bad_pin_names_the_nearest_modules(attached, trial):
    with pytest.raises(RecipeError, match=r"'1.fc' matches no module.*are: blocks\.1\.fc"):
        attached(no_scaler, fp32_ops=["1.fc"])
    assert trial.values("error")[0]["knob"] == "fp32_ops"


def test_a_pin_that_never_runs_and_a_level_that_cannot_be_had_are_not_in_force(attached, trial):
    attached(direct_forward, fp32_ops=["stem"], amp_level="O2")
    assert list(proof(trial)["not_applied"]) == ["amp_level"]

    class WithSpare(Net):
        def __init__(self):
            super().__init__()
            self.spare = nn.Linear(1, 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scripts, "Net", WithSpare)
        attached(no_scaler, fp32_ops=["stem", "spare"])
    assert proof(trial)["not_applied"]["fp32_ops"].startswith("nothing that spare names has run")


def test_a_pin_holds_in_a_module_that_turns_autocast_on_again(attached, monkeypatch):
    monkeypatch.setattr(scripts.Gram, "forward", scripts.autocast()(scripts.Gram.forward))
    script = partial(no_scaler, steps=1, fragile=True)
    assert np.isfinite([*script()[0], *attached(script, fp32_ops=["Gram"])[0]]).tolist() == [False, True]


def test_a_pinned_model_is_saved_without_a_trace_of_us(attached):
    file = io.BytesIO()
    attached(lambda: torch.save(no_scaler()[1], file), probe=True, fp32_ops=["stem"], loss_scale=8)
    assert b"autotune" not in file.getvalue()


def test_o0_is_the_script_without_autocast(attached, trial):
    assert_same(attached(no_scaler, amp_level="O0"), no_scaler(dtype=None))
    assert (trial.values("observed")[0]["start"]["amp_level"], proof(trial)["amp_level"]) == ("O1", "O0")


@pytest.mark.parametrize(("level", "dtype"), [("O0", FULL), ("O1", HALF)])
def test_a_safer_level_gives_half_weights_their_precision_back(attached, trial, level, dtype):
    _, model = attached(half_weights, amp_level=level)
    assert (model.head.weight.dtype, model.head.ran_in) == (FULL, dtype)
    assert trial.values("observed")[0]["start"]["amp_level"] == "O3"


@pytest.mark.parametrize("script", [nanogpt, no_scaler, partial(no_scaler, reentrant=True)])
def test_a_scale_is_applied_once_and_clipping_sees_unscaled_gradients(attached, script):
    arriving = []
    hook = nn.modules.module.register_module_forward_hook(
        lambda module, _, output: (
            None
            if getattr(module, "out_features", 0) != 1 or not output.requires_grad
            else output.register_hook(lambda gradient: arriving.append(gradient.norm().item())) and None
        )
    )
    try:
        runs = [attached(partial(script, steps=1, dtype=None), loss_scale=scale) for scale in (2, 512)]
    finally:
        hook.remove()
    assert arriving[2] / arriving[0] == 256
    assert runs[0][1].norms == runs[1][1].norms == script(steps=1, dtype=None)[1].norms


def test_a_supplied_scale_cures_fp16_underflow(attached):
    script = partial(no_scaler, steps=30, weight=1e-9)
    assert attached(script, loss_scale=2**24)[0][-1] < 0.3 * attached(script)[0][-1]


@pytest.mark.parametrize("script", [nanogpt, LOOPS["fused"][0], no_scaler, closure])
def test_an_update_that_overflows_fp16_is_skipped_and_still_a_step(attached, trial, script):
    _, model = attached(script, loss_scale=2**30)
    assert (trial.values("overflows"), trial.values("loss_scale")) == ([1] * 4, [2**30] * 4)
    torch.testing.assert_close(list(model.parameters()), list(script(steps=0)[1].parameters()), rtol=0, atol=0)


def test_an_update_that_the_script_skips_by_itself_is_a_step(attached, trial):
    def script():
        optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(()))], 0.1)
        for gradient in (1.0, torch.inf, 1.0):
            (weight * gradient).backward()
            if weight.grad.isfinite():
                optimizer.step()
            optimizer.zero_grad()

    attached(script)
    assert [(line["step"], line.get("overflows")) for line in trial.lines("lr")] == [(1, None), (2, 1), (3, None)]


def test_a_supplied_dynamic_scale_finds_its_level_in_fp16(attached, trial):
    attached(partial(no_scaler, steps=6), loss_scale="dynamic")
    scales, overflows = trial.values("loss_scale"), trial.values("overflows")
    assert (scales[:2], overflows[0], overflows[-1]) == ([65536, 32768], 1, 0)


def moves(optimizer=torch.optim.SGD):
    """Of a weight whose gradient is 1, under a rate that the script sets by hand at each step."""
    weight = nn.Parameter(torch.zeros(()))
    optimizer, places = optimizer([weight], lr=1.0), [0.0]
    for rate in (1.0, 2.0, 3.0):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (-weight).backward()
        optimizer.step()
        assert optimizer.param_groups[0]["lr"] == rate
        places.append(weight.item())
    return list(np.diff(places))


class Extended(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, Extended])
def test_lr_factor_and_warm_up_multiply_the_scripts_schedule_once(attached, trial, optimizer):
    assert attached(lambda: (moves(), moves(optimizer))[1], lr_factor=0.5, warmup=2) == [0.25, 1.0, 1.5]
    assert trial.values("lr")[:3] == [0.25, 1.0, 1.5]


def test_a_rate_that_the_optimizer_sets_within_its_step_cannot_be_changed(attached, trial):
    class Scheduling(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] = 0.01
            return super().step()

    attached(partial(nanogpt, steps=2, optimizer=Scheduling), lr_factor=0.5)
    assert proof(trial)["not_applied"] == {"lr_factor": "the learning rate is set within the step of Scheduling"}


def test_a_factor_does_not_compound_in_a_schedule_that_reads_the_rate(attached, trial):
    attached(no_scaler, lr_factor=0.5)
    assert trial.values("lr") == pytest.approx([0.01 * 0.99**step for step in range(4)])


@pytest.mark.parametrize("script", [no_scaler, nanogpt])
def test_an_overflowed_update_is_taken_if_the_recipe_says_so(attached, script):
    assert not attached(script, loss_scale=2**30, drop_overflow=False)[1].head.weight.isfinite().all()


@pytest.mark.parametrize("script", [no_scaler, half_weights])
def test_the_half_type_replaces_that_of_autocast_and_of_casts(attached, trial, script):
    assert attached(script, amp_dtype="bf16")[1].head.ran_in == torch.bfloat16
    assert trial.values("observed")[0]["start"]["amp_dtype"] == "fp16"
    assert proof(trial)["not_applied"] == {}


def test_a_half_type_that_did_not_replace_the_scripts_own_is_not_proven(attached, trial):
    class AsStored(nn.Module):
        def forward(self, x):
            return x.type_as(torch.from_numpy(np.zeros(1, np.float16)))

    def script():
        model = nn.Sequential(nn.Linear(2, 2), AsStored())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with torch.autocast("cpu", torch.float16):
            model(torch.ones(2, 2)).float().sum().backward()
        optimizer.step()

    attached(script, amp_dtype="bf16")
    assert proof(trial)["not_applied"] == {"amp_dtype": "the script still computes in fp16"}


def test_a_resumed_optimizer_is_noticed_and_does_not_warm_up_again(attached, trial):
    earlier = torch.optim.Adam([weight := nn.Parameter(torch.zeros(()))])
    weight.grad = torch.ones(())
    for _ in range(5):
        earlier.step()

    def resumed(weights, lr):
        optimizer = torch.optim.Adam(weights, lr)
        optimizer.load_state_dict(earlier.state_dict())
        return optimizer

    attached(partial(moves, resumed), warmup=4)
    observed = trial.values("observed")[0]
    assert (observed["resumed"], observed["optimizer_step"], trial.values("lr")) == (True, 5, [1, 2, 3])


def test_a_seed_shifts_global_seeding_alone(attached, trial):
    def draws():
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(7)
        own = torch.rand(1, generator=torch.Generator().manual_seed(7)).item()
        return own, random.random(), np.random.rand(), torch.rand(1).item()

    assert attached(draws, seed=0) == draws()
    assert attached(draws, seed=1) == attached(draws, seed=1)
    drawn = np.array([attached(draws, seed=seed) for seed in range(3)])
    assert [len(set(column)) for column in drawn.T] == [1, 3, 3, 3]
    proofs = [attached(no_scaler, seed=seed) and proof(trial) for seed in (0, 0, 1)]
    assert [len({each[key] for each in proofs}) for key in ("weights", "batch")] == [2, 2]
    assert proofs[2]["seed_calls"] == 1


def test_a_failure_of_ours_detaches_and_training_goes_on(attached, trial, monkeypatch, capsys):
    monkeypatch.setattr(reporter, "digest_of", lambda _: 1 / 0)
    assert_same(attached(no_scaler), no_scaler())
    assert "ZeroDivisionError" in trial.values("detached")[0]["reason"]
    assert "training goes on" in capsys.readouterr().err


def test_the_scripts_own_error_stays_its_own(attached, trial):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        attached(lambda: Net()(torch.zeros(2, 3)), probe=True, fp32_ops=["stem"])
    assert trial.values("detached") == []


def test_module_calls_are_left_alone_once_the_script_is_known(attached):
    plain = nn.Module.__call__
    assert attached(lambda: no_scaler() and nn.Module.__call__) is plain
