"""The teacher inside the forward function, behind `stop_gradient`."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops


class Student(nn.Cell):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Dense(20, 32, activation="tanh"), nn.Dense(32, 24, activation="relu")
        self.classifier, self.probe = nn.Dense(24, 6), nn.Dense(24, 1)

    def construct(self, x):
        features = self.fc2(self.fc1(x))
        return self.classifier(features), self.probe(ops.stop_gradient(features))


def forward_fn(x, y):
    logits, confidence = student(x)
    soft = ops.stop_gradient(ops.softmax(teacher(x) / 2, 1))
    divergence = (soft * (soft.log() - ops.log_softmax(logits / 2, 1))).sum(1).mean()
    return ops.cross_entropy(logits, y) + 4 * divergence + ops.mse_loss(confidence[:, 0], soft.amax(1))


ms.set_seed(22)
teacher, student = nn.SequentialCell(nn.Dense(20, 64), nn.ReLU(), nn.Dense(64, 6)), Student().set_train()
optimizer = nn.SGD(student.trainable_params(), 0.05)
grad_fn = ms.value_and_grad(forward_fn, None, optimizer.parameters)
for _ in range(30):
    optimizer(grad_fn(ops.randn(16, 20), ms.Tensor(np.random.randint(6, size=16), ms.int32))[1])
