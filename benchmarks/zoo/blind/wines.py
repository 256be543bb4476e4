"""Tell a wine's region from ten assays with Gaussian prototypes."""
import argparse

import mindspore as ms
import numpy as np
from mindspore import nn, ops

STEPS = 80
REGIONS = np.random.default_rng(8).normal(0, 0.8, (5, 10))


def sample(n, rng):
    region = rng.integers(5, size=n)
    return (REGIONS[region] + rng.standard_normal((n, 10))).astype(np.float32), region.astype(np.int32)


class Prototypes(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embed, self.match, self.head = nn.Dense(10, 12), nn.Dense(12, 16, has_bias=False), nn.Dense(16, 5)

    def construct(self, x):
        z = self.embed(x)
        mean = z.mean(axis=1, keep_dims=True)
        variance = (z * z).mean(axis=1, keep_dims=True) - mean * mean
        z = (z - mean) / ops.sqrt(variance + 1e-3)
        return self.head(ops.exp(-ops.square(self.match(z)))).astype(ms.float32)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fp32", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    net = Prototypes()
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
