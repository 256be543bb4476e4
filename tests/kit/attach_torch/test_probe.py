from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.kit.attach_torch import scripts
from tests.kit.attach_torch.scripts import Gram, closure, direct_forward, gan, half_weights, nanogpt, no_scaler

pytestmark = [pytest.mark.xdist_group("torch"), pytest.mark.filterwarnings("error:autotune_kit")]
LOOPS = [
    nanogpt,
    no_scaler,
    partial(no_scaler, dtype=None),
    partial(no_scaler, reentrant=False),
    partial(no_scaler, reentrant=True),
    half_weights,
    closure,
    direct_forward,
    gan,
]


@pytest.fixture
def probed(attached, trial):
    def probe(script, **knobs):
        attached(script, probe=True, **knobs)
        result = trial.values("probe")[-1]
        return {**result, "suspects": [suspect["module"] for suspect in result["suspects"]]}

    return probe


def with_layer(monkeypatch, layer):
    monkeypatch.setattr(scripts, "Gram", layer)
    return partial(no_scaler, steps=2, fragile=True)


@pytest.mark.parametrize("script", LOOPS)
def test_a_sound_model_has_no_suspect_and_needs_no_scale(probed, script):
    result = probed(partial(script, steps=2))
    assert (result["suspects"], result["remarks"], result["needed_scale"]) == ([], [], None)
    assert result["step"] >= 2


@pytest.mark.parametrize("script", LOOPS)
def test_the_culprit_alone_is_named_and_its_pin_clears_it(probed, script):
    script, culprit = partial(script, steps=2, fragile=True), "net." * (script is closure) + "blocks.1.mix"
    result = probed(script)
    assert (result["suspects"], result["modules"][culprit], result["remarks"][1:]) == ([culprit], "Gram", [])
    assert "Net" not in result["modules"]
    assert probed(script, fp32_ops=[culprit])["suspects"] == []


@pytest.mark.parametrize("dtype", [torch.float16, None])
def test_underflow_asks_for_a_scale_and_blames_no_module(probed, dtype):
    script = partial(no_scaler, steps=1, weight=1e-7, dtype=dtype)
    result = probed(script)
    assert result["suspects"] == []
    assert "the gradients underflow at a loss scale of 1:" in result["scale_evidence"]
    assert probed(script, loss_scale=result["needed_scale"])["needed_scale"] is None


def test_too_large_a_scale_is_said_to_overflow(probed):
    result = probed(partial(no_scaler, steps=1), loss_scale=2**24)
    assert (result["suspects"], result["needed_scale"] < 2**16) == ([], True)
    assert "the gradients overflow at a loss scale of 16777216" in result["scale_evidence"]


def test_a_nan_that_comes_of_underflow_is_not_called_an_overflow(probed, monkeypatch):
    class KeepsNorm(nn.Module):
        def forward(self, x):
            x = x.clone()
            x.register_hook(lambda gradient: gradient / gradient.abs().max() * gradient.abs().max())
            return x

    result = probed(partial(with_layer(monkeypatch, KeepsNorm), steps=1, weight=1e-9))
    assert "the gradients underflow" in result["scale_evidence"]


def test_a_dynamic_scale_that_starts_far_too_low_is_judged_at_its_start(probed, monkeypatch):
    monkeypatch.setattr(functional, "mse_loss", lambda output, target: 1e-7 * (output - target).square().mean())
    scripts = [partial(nanogpt, 1, scaler=partial(torch.amp.GradScaler, "cpu", start)) for start in (1.0, 2.0**16)]
    assert [bool(probed(script)["needed_scale"]) for script in scripts] == [True, False]


def test_the_scale_of_a_loss_in_fp16_fits_fp16(probed, monkeypatch):
    monkeypatch.setattr(functional, "mse_loss", lambda output, target: (1e-6 * (output - target)).abs().mean().half())
    assert 1 < probed(partial(half_weights, steps=1))["needed_scale"] < 65504


def test_a_look_at_the_model_before_the_backward_pass_hides_nothing(probed):
    def script():
        model = scripts.Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with scripts.autocast():
            loss = model(*scripts.batch())[1]
            with torch.no_grad():
                model(*scripts.batch())
        (loss * 1e-7).backward()
        optimizer.step()

    assert probed(script)["needed_scale"]


def test_a_module_that_casts_by_itself_is_said_to_be_unchecked(probed, monkeypatch):
    class Narrow(nn.Module):
        def forward(self, x):
            return x.half()

    (remark,) = probed(with_layer(monkeypatch, Narrow))["remarks"]
    assert "cast to half precision by themselves" in remark["evidence"]


def test_a_loss_module_apart_from_the_model_is_named_by_its_class(probed, monkeypatch):
    class Similarity(nn.Module):
        def forward(self, output, target):
            return ((1000 * output).T @ (1000 * output)).float().sqrt().mean() / 1000

    monkeypatch.setattr(nn, "MSELoss", Similarity)
    assert probed(partial(no_scaler, steps=1))["suspects"] == ["Similarity"]


def test_near_the_limit_is_a_remark(probed, monkeypatch):
    def large():
        grow = nn.Linear(8, 8)
        nn.init.constant_(grow.bias, 0).data[0] = 30000
        return nn.Sequential(grow, nn.LayerNorm(8))

    result = probed(with_layer(monkeypatch, large), loss_scale=1024)
    assert (result["suspects"], result["remarks"][0]["module"]) == ([], "blocks.1.mix.0")


def test_noise_that_a_module_draws_is_no_fault(probed, monkeypatch):
    class Noisy(nn.Module):
        def forward(self, x):
            attended = functional.scaled_dot_product_attention(*[x[None]] * 3, dropout_p=0.5)[0]
            return functional.dropout(attended, 0.5) + torch.randn_like(x)

    assert probed(with_layer(monkeypatch, Noisy))["suspects"] == []


def test_rounding_that_adds_up_over_many_layers_is_no_fault(probed, monkeypatch):
    class Rough(nn.Module):
        def forward(self, x):
            return x * (1.002 if x.dtype == torch.float16 else 1)

    assert probed(with_layer(monkeypatch, lambda: nn.Sequential(*(Rough() for _ in range(12)))))["suspects"] == []


def test_a_gradient_whose_terms_cancel_is_no_fault(probed, monkeypatch):
    class Cancelling(nn.Module):
        def forward(self, x):
            return x * 0.3 + x * 0.7 - x

    assert probed(with_layer(monkeypatch, Cancelling))["suspects"] == []


def test_a_module_that_appends_to_a_cache_is_repeated_on_the_cache_as_it_was(probed, monkeypatch):
    class Cache:
        keys = ()

    class Attention(Gram):
        def forward(self, x, cache):
            cache.keys += (x,)
            return super().forward(torch.cat(cache.keys))

    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = Attention()

        def forward(self, x):
            return self.attention(x, cache=Cache())

    assert probed(with_layer(monkeypatch, Cached))["suspects"] == ["blocks.1.mix.attention"]


def test_state_in_plain_attributes_and_hooks_does_not_see_the_probe(attached, monkeypatch):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.total, self.log, self.generator = 0, torch.zeros(()), [], torch.Generator().manual_seed(0)
            self.register_forward_hook(lambda *_: hooked.append(1))

        def forward(self, x):
            self.calls += 1
            self.total += 1
            self.log.append(torch.rand(1, generator=self.generator).item())
            return x

    hooked, script = [], with_layer(monkeypatch, Counting)
    layer = attached(script, probe=True)[1].blocks[1].mix
    assert (layer.calls, layer.total, len(hooked)) == (4, 4, 4)
    assert layer.log == script()[1].blocks[1].mix.log


def test_a_batch_that_does_not_fit_is_probed_on_a_slice(probed, monkeypatch):
    class Hungry(Gram):
        def forward(self, x):
            if x.dtype == torch.float32 and len(x) > 4:
                raise RuntimeError("out of memory")
            return super().forward(x)

    result = probed(with_layer(monkeypatch, Hungry))
    assert result["suspects"] == ["blocks.1.mix"]
    assert {"module": None, "evidence": "only the first 4 samples of each batch could be probed"} in result["remarks"]


def seldom_overflows():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), Exponential(), nn.Linear(8, 1))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-4), torch.amp.GradScaler("cpu", 1024)
    for step in range(1, 31):
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(16, 8) * (15 if step in (19, 23) else 1)).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


class Exponential(nn.Module):
    def forward(self, x):
        return x.exp() / x.exp().sum(1, keepdim=True)


def test_after_a_late_nan_every_step_is_probed_until_one_fails_too(probed):
    result = probed(seldom_overflows)
    assert (result["suspects"], result["step"]) == (["1"], 23)
