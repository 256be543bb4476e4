"""Textbook formulas on data of an everyday scale, each among sound layers. No value is planted."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import mindspore as ms
import numpy as np
from autotune_kit.mindspore import prepare
from mindspore import Tensor, nn, ops

from benchmarks.probe.case import BATCH, STEPS, WIDTH, Case


def chain(**cells: nn.Cell) -> nn.Cell:
    return nn.SequentialCell(OrderedDict(cells))


def mlp() -> nn.Cell:
    return chain(up=nn.Dense(WIDTH, 2 * WIDTH), act=nn.ReLU(), down=nn.Dense(2 * WIDTH, WIDTH))


class Exp(nn.Cell):
    def construct(self, x: Tensor) -> Tensor:
        return ops.exp(x)


class Gate(nn.Cell):
    """A softmax at a temperature of 0.1, with no maximum subtracted."""

    def __init__(self) -> None:
        super().__init__()
        self.score, self.exp = nn.Dense(WIDTH, WIDTH), Exp()

    def construct(self, x: Tensor) -> Tensor:
        weights = self.exp(1.5 * ops.tanh(self.score(x)) / 0.1)
        return x * (1 + weights / weights.sum(-1, keepdims=True))


class Standardise(nn.Cell):
    def construct(self, x: Tensor) -> Tensor:
        mean = x.mean(0, keep_dims=True)
        return (x - mean) / ops.sqrt((x * x).mean(0, keep_dims=True) - mean * mean + 1e-5)


def train(fragile: Callable[[], dict[str, nn.Cell]], offset: float = 0.0) -> None:
    ms.set_seed(0)
    network = chain(**fragile(), body=mlp(), head=mlp())
    optimizer = nn.Adam(network.trainable_params(), 0.02)
    training = prepare(network, optimizer, nn.MSELoss(), amp_level="O2", loss_scale=128, report_every=1)
    for source in np.random.default_rng(0).normal(size=(STEPS, BATCH, 4)):
        signal = (np.tile(source, WIDTH // 4) * np.linspace(-1, 1, WIDTH)).astype(np.float32)
        training.step(Tensor(signal + offset), Tensor(signal))


CASES = [
    Case("an unguarded exp", "MindSpore", partial(train, lambda: {"stem": nn.Dense(WIDTH, WIDTH), "gate": Gate()})),
    Case("a variance", "MindSpore", partial(train, lambda: {"standardise": Standardise()}, offset=37.0)),
]
