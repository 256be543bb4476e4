"""Score sleep stages from eight EEG band amplitudes, in volts."""
import argparse

import mindspore as ms
import numpy as np
from mindspore import nn, ops

STEPS = 80
STAGES = np.random.default_rng(3).normal(0, 0.5, (4, 8))


def sample(n, rng):
    stage = rng.integers(4, size=n)
    volts = 3e-5 * np.exp(STAGES[stage] + 0.3 * rng.standard_normal((n, 8)))
    return volts.astype(np.float32), stage.astype(np.int32)


class RelativePower(nn.Cell):
    def construct(self, volts):
        power = ops.square(volts)
        return 8 * power / (power.sum(axis=1, keepdims=True) + 1e-7)


class Stager(nn.Cell):
    def __init__(self):
        super().__init__()
        self.bands = RelativePower()
        self.layers = nn.SequentialCell(nn.Dense(8, 32), nn.ReLU(), nn.Dense(32, 4))

    def construct(self, x):
        return self.layers(self.bands(x)).astype(ms.float32)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fp32", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    net = Stager()
    if not args.fp32:
        net.to_float(ms.float16)
    criterion = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    optimizer = nn.Adam(net.trainable_params(), 0.02)
    train_step = nn.TrainOneStepCell(nn.WithLossCell(net, criterion), optimizer)
    for step in range(1, STEPS + 1):
        loss = train_step(*map(ms.Tensor, sample(128, rng)))
        if step % 4 == 0:
            print(f"step {step}/{STEPS} loss {float(loss):.4f}")
    x, y = sample(3000, np.random.default_rng(77))
    print(f"val_acc {(net(ms.Tensor(x)).asnumpy().argmax(1) == y).mean():.4f}")


if __name__ == "__main__":
    main()
