"""Textbook formulas on data of an everyday scale, each among sound layers. No value is planted."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import torch
from autotune_kit.torch import prepare
from torch import Tensor, nn

from benchmarks.probe.case import BATCH, STEPS, WIDTH, Case


def chain(**modules: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(modules))


def mlp(outputs: int = WIDTH) -> nn.Module:
    return chain(up=nn.Linear(WIDTH, 2 * WIDTH), act=nn.GELU(), down=nn.Linear(2 * WIDTH, outputs))


class Attention(nn.Module):
    """Over tokens that were never normalised, so the logits are products of raw magnitudes."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.softmax = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Softmax(-1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.softmax(self.query(x) @ self.key(x).mT / WIDTH**0.5) @ x


class MeanPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum(1) / x.shape[1]


class UnitLength(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)  # its epsilon is 1e-12


class RMSNorm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


class Scaled(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class Displacement(nn.Module):
    """Predicts tenths of a millimetre, in metres, from two groups of features."""

    def __init__(self) -> None:
        super().__init__()
        self.field = chain(first=mlp(), second=mlp(), to_metres=Scaled(1e-4))
        self.drift = chain(first=mlp(), second=mlp(), to_metres=Scaled(1e-6))

    def forward(self, x: Tensor) -> Tensor:
        return self.field(x) + self.drift(x)


def attention_logits() -> tuple[nn.Module, Callable]:
    def data(signal: Tensor) -> tuple[Tensor, Tensor]:
        return 300 * (signal[:, None] + 0.3 * torch.randn(BATCH, 4, WIDTH)), signal

    return chain(mix=Attention(), norm=nn.LayerNorm(WIDTH), body=mlp(), pool=MeanPool(), head=mlp()), data


def large_sum() -> tuple[nn.Module, Callable]:
    def data(signal: Tensor) -> tuple[Tensor, Tensor]:
        return 128 + 20 * signal[:, None] + torch.randn(1, 1024, WIDTH), signal  # pixel values of a 32 x 32 map

    return chain(act=nn.ReLU(), pool=MeanPool(), norm=nn.LayerNorm(WIDTH), body=mlp(), head=mlp()), data


def vanishing_epsilon() -> tuple[nn.Module, Callable]:
    def data(signal: Tensor) -> tuple[Tensor, Tensor]:
        return signal[:, None] * (torch.arange(4) < torch.randint(2, 5, (BATCH, 1)))[..., None], signal  # padded

    return chain(unit=UnitLength(), embed=mlp(), pool=MeanPool(), norm=nn.LayerNorm(WIDTH), head=mlp()), data


def rms_norm() -> tuple[nn.Module, Callable]:
    model = chain(embed=nn.Linear(WIDTH, WIDTH), body=mlp(), norm=RMSNorm(), head=mlp())
    return model, lambda signal: (2000 * signal, signal)


def underflowing_gradients() -> tuple[nn.Module, Callable]:
    return Displacement(), lambda signal: (signal, 1e-4 * signal)


def train(build: Callable, **knobs: object) -> None:
    torch.manual_seed(0)
    model, data = build()
    optimizer = torch.optim.Adam(model.parameters(), 0.02, eps=1e-15, foreach=True)
    training = prepare(model, optimizer, nn.MSELoss(), amp_level="O2", report_every=1, **knobs)
    for _ in range(STEPS):
        training.step(*data(torch.randn(BATCH, 4).repeat(1, WIDTH // 4) * torch.linspace(-1, 1, WIDTH)))


CASES = [
    Case("attention logits", "PyTorch", partial(train, attention_logits, loss_scale=128)),
    Case("a large sum", "PyTorch", partial(train, large_sum, loss_scale=128)),
    Case("an epsilon that rounds to 0", "PyTorch", partial(train, vanishing_epsilon, loss_scale=128)),
    Case("the squares of an RMS norm", "PyTorch", partial(train, rms_norm, loss_scale=128)),
    Case("underflowing gradients", "PyTorch", partial(train, underflowing_gradients, loss_scale=8)),
]
