"""A gradient function for each network."""

import mindspore as ms
from mindspore import nn, ops


class Gan(nn.Cell):
    def __init__(self):
        super().__init__()
        self.g = nn.SequentialCell(nn.Dense(12, 40), nn.BatchNorm1d(40), nn.ReLU(), nn.Dense(40, 36), nn.Tanh())
        self.d = nn.SequentialCell(nn.Dense(36, 48), nn.LeakyReLU(0.1), nn.Dense(48, 1), nn.Sigmoid())


ms.set_seed(10)
gan, bce = Gan().set_train(), nn.BCELoss(reduction="mean")
opt_g = nn.Adam(gan.g.trainable_params(), 2e-4, beta1=0.5)
opt_d = nn.Adam(gan.d.trainable_params(), 2e-4, beta1=0.5)


def d_forward(real, z):
    fake = gan.g(z)
    on_real, on_fake = gan.d(real), gan.d(fake)
    return (bce(on_real, ops.ones_like(on_real)) + bce(on_fake, ops.zeros_like(on_fake))) / 2


def g_forward(z):
    on_fake = gan.d(gan.g(z))
    return bce(on_fake, ops.ones_like(on_fake))


grad_d, grad_g = (ms.value_and_grad(f, None, o.parameters) for f, o in ((d_forward, opt_d), (g_forward, opt_g)))
for _ in range(40):
    real, z = ops.rand(16, 36) * 2 - 1, ops.randn(16, 12)
    opt_d(grad_d(real, z)[1])
    opt_g(grad_g(z)[1])
