"""As a tutorial writes it: cells in sequence, a dataset pipeline and `value_and_grad`."""

import mindspore as ms
import numpy as np
from mindspore import dataset, nn


class Network(nn.Cell):
    def __init__(self):
        super().__init__()
        self.features = nn.SequentialCell(
            nn.Conv2d(1, 8, 5, pad_mode="valid", has_bias=True),
            nn.ReLU(),
            nn.MaxPool2d(2, 2),
            nn.Conv2d(8, 16, 3, pad_mode="valid", has_bias=True),
            nn.ReLU(),
            nn.MaxPool2d(2, 2),
            nn.Dropout2d(0.25),
        )
        self.flatten = nn.Flatten()
        self.classifier = nn.SequentialCell(nn.Dense(144, 32), nn.ReLU(), nn.Dropout(p=0.4), nn.Dense(32, 10))

    def construct(self, x):
        return self.classifier(self.flatten(self.features(x)))


ms.set_seed(2)
images = (np.random.rand(320, 20, 20, 1) ** 3).astype(np.float32)
data = dataset.NumpySlicesDataset((images, np.random.randint(10, size=320, dtype=np.int32)), ["image", "label"])
data = data.map([dataset.vision.Normalize([0.25], [0.28]), dataset.vision.HWC2CHW()], "image").batch(32)
model, loss_fn = Network(), nn.CrossEntropyLoss()
rates = nn.exponential_decay_lr(1.0, 0.7, 50, 10, 1, is_stair=True)
optimizer = nn.Adadelta(model.trainable_params(), rates, rho=0.9)


def forward_fn(x, y):
    logits = model(x)
    return loss_fn(logits, y), logits


grad_fn = ms.value_and_grad(forward_fn, None, optimizer.parameters, has_aux=True)
model.set_train()
for epoch in range(5):
    for x, y in data.create_tuple_iterator():
        (loss, logits), grads = grad_fn(x, y)
        optimizer(grads)
        print(epoch, loss.asnumpy(), (logits.argmax(1) == y).asnumpy().mean())
