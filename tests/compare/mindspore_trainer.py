"""The port of `torch_trainer`, with MindSpore's default slope. It saves after every step, and keeps one checkpoint."""

import mindspore as ms
import numpy as np
from mindspore import nn, train

ms.set_context(mode=ms.GRAPH_MODE)
random = np.random.default_rng(0)
columns = random.normal(size=(800, 20)).astype(np.float32), random.integers(0, 3, 800).astype(np.int32)
net = nn.SequentialCell(nn.Dense(20, 16), nn.LeakyReLU(), nn.Dense(16, 3))
saving = train.ModelCheckpoint("last", ".", train.CheckpointConfig(1, keep_checkpoint_max=1))
model = train.Model(net, nn.CrossEntropyLoss(), nn.SGD(net.trainable_params(), 0.1))
model.train(10**6, ms.dataset.NumpySlicesDataset(columns).batch(8), [saving], dataset_sink_mode=True)
