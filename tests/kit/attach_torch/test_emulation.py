"""The emulator in PyTorch. The expected numbers are worked out by hand, or are the examples in Huawei's manuals."""

import math
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import autotune_kit
import pytest
import torch
from autotune_kit._apply.patcher import Patcher
from autotune_kit._emulate.torch import install
from autotune_kit._self_test import assumptions
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.xdist_group("torch")

FINE = 1 + 2.0**-11  # HF32 holds it, and fp16 does not.
FINER = 1 + 2.0**-13


@contextmanager
def emulated(name):
    patcher = Patcher()
    with patcher.undo:
        install(patcher, name)
        yield torch.emulated_chip


def convolve(x, weight):
    return functional.conv1d(x[None], weight.T[..., None])[0]


PRODUCTS = {
    "mm": torch.mm,
    "linear": lambda x, weight: functional.linear(x, weight, torch.zeros(1)),
    "einsum": lambda x, weight: torch.einsum("bij,bjk->bik", x.expand(2, 2, 2), weight.expand(2, 2, 2))[0],
    "vector": lambda x, weight: x @ weight[0],
    "convolution": convolve,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_first_generation_multiplies_in_fp16(name, mode):
    x, weight = torch.eye(2) * FINE, torch.eye(2)
    with emulated("ascend910a"), mode():
        result = PRODUCTS[name](x, weight if name != "linear" else weight[:1])
    assert (result.dtype, result.max().item(), x.max().item()) == (torch.float32, 1, FINE)


def test_a_convolutions_result_is_rounded_and_a_matmuls_is_not():
    x, weight = torch.tensor([[1], [2.0**-13]]), torch.ones(2, 1)
    with emulated("ascend910a"):
        assert (convolve(x, weight).item(), (weight.T @ x).item()) == (1, FINER)
        assert (weight.T.double() @ (x.double() * FINER)).item() == FINER**2


@pytest.mark.parametrize("product", [torch.mm, convolve])
def test_a_small_fp32_gradient_needs_a_loss_scale(product):
    def gradient(scale):
        weight = torch.ones(1, 1, requires_grad=True)
        (product(torch.ones(1, 1), weight).sum() * 2.0**-30 * scale).backward()
        return weight.grad.item() / scale

    with emulated("ascend910a"):
        assert (gradient(1), gradient(1024)) == (0, 2.0**-30)


def test_an_overflow_saturates_and_sets_a_sticky_flag():
    with emulated("ascend910a") as chip:
        mask = torch.zeros(2).masked_fill(torch.tensor([True, False]), -math.inf)
        assert (mask[0], (torch.ones(99).half() * 6e4).max(), chip.check_overflow()) == (-math.inf, 6e4, False)
        for compute, expected in (
            (lambda x: (12 * x).exp(), 65504),
            (lambda x: (-x).sqrt_(), 0),
            (lambda x: (x.float() * -1e6).half(), -65504),
            (lambda x: x.copy_(torch.tensor([1e6])), 65504),
            (lambda x: torch._foreach_mul_([x], 1e6)[0], 65504),
            (lambda x: (x.float() - 1) / 0, 0),
        ):
            assert compute(torch.ones(1).half()).item() == expected
            torch.ones(1).exp()
            assert (chip.check_overflow(), chip.check_overflow()) == (True, False)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_for_a_saturation_in_the_backward_pass_only(fused):
    weight = nn.Parameter(torch.zeros(1))
    optimizer, scales = torch.optim.SGD([weight], 1.0, fused=fused), []
    with emulated("ascend910a"):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)
        for _ in range(4):
            optimizer.zero_grad()
            torch.tensor(12.0).half().exp()
            scaler.scale(weight.half().float().sum()).backward()
            assert weight.grad.isfinite()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
    assert (scales, weight.item()) == ([2**16, 2**15, 2**15, 2**15], -2)


def test_the_first_generation_refuses_bf16_but_converts_it():
    with emulated("ascend910a"):
        assert torch.ones(1, dtype=torch.bfloat16).float() == 1
        with pytest.raises(RuntimeError, match="bfloat16, which the emulated ascend910a"), torch.autocast("cpu"):
            nn.Linear(1, 1)(torch.ones(1))


def test_the_second_generation_convolves_in_hf32_and_has_one_gelu(monkeypatch):
    ties = [1 + 2.0**-12, 1 + 3 * 2.0**-12]
    x, one = torch.tensor([[FINE, FINER, *ties, -FINER * 2.0**100]]), torch.ones(1, 1)
    exact, tanh = (functional.gelu(one * 2, approximate=form) for form in ("none", "tanh"))
    with emulated("ascend910b"):
        assert convolve(x, one).tolist() == [[FINE, 1, 1, 1 + 2.0**-10, -(2.0**100)]]
        assert torch.equal(one @ x, x) and (one.half() * 12).exp().isinf()
        assert functional.gelu(one * 2) == tanh != exact
        monkeypatch.setenv("TORCH_NPU_USE_COMPATIBLE_IMPL", "1")
        assert functional.gelu(one * 2) == exact


@pytest.mark.parametrize("chip", ["ascend910a", "ascend910b"])
def test_sound_layers_stay_close_to_the_cpus(chip, trial):
    torch.manual_seed(0)
    x = torch.randn(2, 6, 8)
    mask = nn.Transformer.generate_square_subsequent_mask(6)
    encoder, recurrent, norm = (
        nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True),
        nn.LSTM(8, 8),
        nn.BatchNorm1d(6),
    )

    def gradient():
        return torch.autograd.grad(recurrent(norm(encoder(x, mask)))[0].square().sum(), encoder.linear1.weight)[0]

    expected = gradient()
    with emulated(chip):
        encoder(x, mask)
        assert trial.values("emulated") == []
        assert (gradient() - expected).norm() < 0.01 * expected.norm()
    assert trial.values("emulated") == [chip]


def test_an_unknown_chip_ends_python_and_a_known_one_imports_no_framework():
    site = Path(autotune_kit.__file__).parent / "_watch/site"
    for chip, status in (("ascend910a", 0), ("910", 2)):
        environ = {**os.environ, "PYTHONPATH": str(site), "AUTOTUNE_EMULATE": chip}
        code = "import sys; assert 'autotune_kit._emulate' in sys.modules and 'torch' not in sys.modules"
        assert subprocess.run([sys.executable, "-c", code], env=environ, check=False).returncode == status


@pytest.mark.parametrize(("chip", "count"), [("ascend910a", 9), ("ascend910b", 4)])
def test_the_self_test_assumes_what_is_emulated(chip, count):
    assert assumptions("cpu") == {}
    with emulated(chip):
        assert list(assumptions("cpu").values()) == [True] * count


def test_the_self_test_notices_a_chip_that_does_otherwise(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_USE_COMPATIBLE_IMPL", "1")
    with emulated("ascend910b") as chip:
        chip.allow_hf32 = False
        failed = [text for text, held in assumptions("cpu").items() if not held]
    assert failed == ["a convolution keeps 11 bits of fp32", "GELU has the tanh form"]
