"""The three trainings in MindSpore, each with other names and another kind of loop, and the mistakes to make."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.common.initializer import Normal, initializer
from mindspore.experimental import optim

from benchmarks.compare import data
from benchmarks.compare.data import BATCH, BATCHES, CLASSES, EPOCHS, LENGTH, WORDS


def _seed(seed):
    ms.set_seed(seed)
    np.random.seed(seed)


class Stem(nn.Cell):
    def __init__(self, m):
        super().__init__()
        padding = m("conv same", {"pad_mode": "pad", "padding": 1}, {})
        bias, init = m("conv bias", True, False), m("conv init", None, "normal")
        self.conv = nn.Conv2d(3, 16, 3, 2, has_bias=bias, weight_init=init, **padding)
        self.bn = nn.BatchNorm2d(16, eps=m("bn eps", 1e-5, 1e-3), momentum=m("bn momentum", 0.9, 0.1))
        self.act = m("relu", nn.LeakyReLU(m("slope", 0.01, 0.2)), nn.ReLU())
        self.pool = nn.MaxPool2d(3, 2, **m("pool same", {"pad_mode": "pad", "padding": 1}, {"pad_mode": "same"}))

    def construct(self, x):
        return self.pool(self.act(self.bn(self.conv(x))))


class Unit(nn.Cell):
    def __init__(self, m):
        super().__init__()
        self.a, self.a_norm = nn.Conv2d(16, 16, 3), m("no bn", nn.BatchNorm2d(16), nn.Identity())
        self.b, self.b_norm = nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16)
        self.act, self.adds = nn.ReLU(), m("residual", True, False)

    def construct(self, x):
        y = self.b_norm(self.b(ops.relu(self.a_norm(self.a(x)))))
        return self.act(x + y if self.adds else y)


class ConvNet(nn.Cell):
    def __init__(self, m):
        super().__init__()
        self.stem, self.units = Stem(m), nn.SequentialCell(Unit(m), Unit(m))
        self.pool = nn.AvgPool2d(2, m("pool stride", 2, 1))
        self.drop = nn.Dropout(**m("keep_prob", {"p": 0.2}, {"keep_prob": 0.2}))
        self.head = nn.Dense(m("pool stride", 144, 400), CLASSES, weight_init=m("dense init", None, "XavierUniform"))
        self.last = m("softmax", nn.Identity(), nn.Softmax())

    def construct(self, x):
        return self.last(self.head(self.drop(self.pool(self.units(self.stem(x))).flatten(start_dim=1))))


def convnet(m, seed):
    """`Model.train` in graph mode, at O2 with a fixed loss scale."""
    _seed(seed)
    ms.set_context(mode=ms.GRAPH_MODE)
    net, (pixels, labels) = ConvNet(m), data.images(seed)
    columns = pixels / m("pixels", 255, 1), labels.astype(np.int32)
    dataset = ms.dataset.NumpySlicesDataset(columns, shuffle=False).batch(BATCH)
    rates = [0.05 * 0.1 ** (step // m("epochs for steps", 2 * BATCHES, 2)) for step in range(BATCHES * EPOCHS)]
    groups = [{"params": net.trainable_params(), "weight_decay": m("no decay", 1e-4, 0.0)}]
    optimizer = nn.Momentum(
        m("plain list", groups, net.trainable_params()),
        m("no schedule", rates, 0.05),
        momentum=0.9,
        weight_decay=m("plain list", 0.0, 1e-4),
        loss_scale=m("scale kept", 1024.0, 1.0),
        use_nesterov=m("nesterov", False, True),
    )
    loss = nn.CrossEntropyLoss(reduction=m("sum", "mean", "sum"), label_smoothing=m("smoothing", 0.1, 0.0))
    scale = ms.amp.FixedLossScaleManager(m("scale twice", 1024.0, 1.0), drop_overflow_update=False)
    ms.train.Model(net, loss, optimizer, amp_level="O2", loss_scale_manager=scale).train(EPOCHS, dataset)


class Layer(nn.Cell):
    def __init__(self, m):
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm((32,), epsilon=m("ln eps", 1e-5, 1e-7)) for _ in range(2))
        self.key, self.query, self.value, self.out = (nn.Dense(32, 32) for _ in range(4))
        self.softmax, self.attention_drop = nn.Softmax(), nn.Dropout(p=m("no dropout", 0.1, 0.0))
        self.fc1, self.fc2 = nn.Dense(32, 64), nn.Dense(64, 32, has_bias=m("dense bias", True, False))
        self.act, self.drop = nn.GELU(approximate=m("gelu", False, True)), nn.Dropout(p=0.2)
        self.scale = m("attention scale", 8**-0.5, 1.0)
        self.mask = ms.Tensor(np.triu(np.full((LENGTH, LENGTH), -1e9, np.float32), 1))

    def construct(self, x):
        normed = self.norm1(x)
        k, q, v = (f(normed).reshape(-1, LENGTH, 4, 8).swapaxes(1, 2) for f in (self.key, self.query, self.value))
        attention = self.attention_drop(self.softmax(ops.matmul(q, k.swapaxes(2, 3)) * self.scale + self.mask))
        x = x + self.out(ops.matmul(attention, v).swapaxes(1, 2).reshape(x.shape))
        return x + self.drop(self.fc2(self.act(self.fc1(self.norm2(x)))))


class LanguageModel(nn.Cell):
    def __init__(self, m):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 32, embedding_table=m("embedding init", Normal(1.0), "normal"))
        self.positions = ms.Parameter(initializer(Normal(0.02), (LENGTH, 32)), name="positions")
        self.layers = nn.SequentialCell([Layer(m) for _ in range(3)])
        self.norm = nn.LayerNorm((32,), epsilon=m("ln eps", 1e-5, 1e-7))
        self.head = nn.Dense(32, WORDS, Normal(1.0), has_bias=False) if "untied" in m else None

    def construct(self, tokens):
        x = self.norm(self.layers(self.embed(tokens) + self.positions))
        return self.head(x) if self.head else ops.matmul(x, self.embed.embedding_table.T)


def transformer(m, seed):
    """A compiled `value_and_grad` loop."""
    _seed(seed)
    net = LanguageModel(m).set_train(m("eval mode", True, False))
    weights, steps = net.trainable_params(), BATCHES * EPOCHS
    if "AdamWeightDecay" in m:
        optimizer, scheduler = nn.AdamWeightDecay(weights, nn.CosineDecayLR(0.0, 1e-3, steps), weight_decay=0.01), None
    else:
        optimizer = m("Adam", optim.AdamW, optim.Adam)(weights, 1e-3, weight_decay=0.01)
        scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, m("short cosine", steps, EPOCHS))

    def forward(x, y):
        logits = net(x)
        return ops.cross_entropy(logits.reshape(-1, WORDS), y.reshape(-1)), logits

    gradient_of = ms.value_and_grad(forward, None, weights, has_aux=True)

    @ms.jit
    def step(x, y):
        (loss, _), gradients = gradient_of(x, y)
        optimizer(m("no clipping", ops.clip_by_global_norm(gradients, 1.0), gradients))
        return loss

    for x, y in data.sentences(seed):
        step(ms.Tensor(x, ms.int32), ms.Tensor(y, ms.int32))
        if scheduler:
            scheduler.step()


class TwoHeads(nn.Cell):
    def __init__(self, m):
        super().__init__()
        self.measure = nn.Dense(6, 8, activation=m("no tanh", "tanh", None))
        self.conv = nn.Conv2d(2, 8, 3, has_bias=True)
        self.norm, self.act = nn.GroupNorm(m("groups", 2, 4), 8), nn.ELU()
        self.pool = m("average", nn.MaxPool2d, nn.AvgPool2d)(2, 2)
        self.grow = nn.Upsample(size=(8, 8), mode="bilinear", align_corners=m("corners", False, True))
        self.classify, self.depth = nn.Dense(8, CLASSES), nn.Conv2d(16, 1, 1, has_bias=True)
        self.through = m("stop gradient", lambda x: x, ops.stop_gradient)

    def construct(self, table, image):
        gate = self.through(self.measure(table))
        fine = self.act(self.norm(self.conv(image)))
        coarse = self.pool(fine) * gate.reshape(-1, 8, 1, 1)
        return self.classify(coarse.mean((2, 3))), self.depth(ops.concat([fine, self.grow(coarse)], 1))


class WithLosses(nn.Cell):
    def __init__(self, net, m):
        super().__init__()
        self.net, self.depth_loss = net, nn.SmoothL1Loss(reduction=m("no reduction", "mean", "none"))
        self.class_loss = nn.SoftmaxCrossEntropyWithLogits(reduction="mean")

    def construct(self, table, image, one_hot, depth):
        logits, predicted = self.net(table, image)
        return 0.5 * self.class_loss(logits, one_hot) + self.depth_loss(predicted, depth)


def fusion(m, seed):
    """`TrainOneStepCell`, with its inputs in another order and one-hot labels."""
    _seed(seed)
    net = TwoHeads(m)
    optimizer = nn.Adam(net.trainable_params(), m("rate", 1e-3, 1e-2), eps=m("adam eps", 1e-8, 1e-6))
    step = nn.TrainOneStepCell(WithLosses(net, m), optimizer).set_train()
    for image, table, depth, label in data.scenes(seed):
        step(*map(ms.Tensor, (table, image, np.eye(CLASSES, dtype=np.float32)[label], depth)))
