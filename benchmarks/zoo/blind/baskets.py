"""Predict a purchase's department from a table whose first column is the article number."""
import argparse

import mindspore as ms
import mindspore.dataset as ds
import numpy as np
from mindspore import nn, ops

FIRST, ARTICLES, STEPS = 9000, 200, 100
DEPARTMENT = np.random.default_rng(4).integers(5, size=ARTICLES)


def table(n, rng):
    article = rng.integers(ARTICLES, size=n)
    label = np.where(rng.random(n) < 0.05, rng.integers(5, size=n), DEPARTMENT[article])
    return np.column_stack([FIRST + article, rng.standard_normal((n, 3))]).astype(np.float32), label.astype(np.int32)


class Shop(nn.Cell):
    def __init__(self):
        super().__init__()
        self.articles = nn.Embedding(ARTICLES + 8, 8)
        self.context, self.head = nn.Dense(3, 8), nn.Dense(8, 5)

    def construct(self, row):
        index = row[:, 0].astype(ms.int32) - FIRST
        return self.head(ops.tanh(self.articles(index) + 0.1 * self.context(row[:, 1:])))


class Log(ms.train.Callback):
    def on_train_step_end(self, run_context):
        state = run_context.original_args()
        if state.cur_step_num % 5 == 0:
            print(f"step {state.cur_step_num}/{STEPS} loss {float(state.net_outputs):.4f}")


if __name__ == "__main__":
    cli = argparse.ArgumentParser()
    cli.add_argument("--fp32", action="store_true")
    cli.add_argument("--seed", type=int, default=0)
    args = cli.parse_args()
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_seed(args.seed)
    x, y = table(STEPS * 96, np.random.default_rng(args.seed))
    data = ds.NumpySlicesDataset((x.reshape(STEPS, 96, 4), y.reshape(STEPS, 96)), ["x", "y"], shuffle=False)
    net = Shop()
    loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    model = ms.Model(net, loss, nn.Adam(net.trainable_params(), 0.03), amp_level="O0" if args.fp32 else "O3")
    model.train(1, data, callbacks=[Log()], dataset_sink_mode=False)
    x, y = table(3000, np.random.default_rng(77))
    print(f"val_acc {(model.predict(ms.Tensor(x)).asnumpy().argmax(1) == y).mean():.4f}")
