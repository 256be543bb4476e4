"""Two networks and two optimizers, which take turns."""

import torch
from torch import nn

torch.manual_seed(9)
generator = nn.Sequential(nn.Linear(12, 40), nn.BatchNorm1d(40), nn.ReLU(), nn.Linear(40, 36), nn.Tanh())
critic = nn.Sequential(nn.Linear(36, 48), nn.LeakyReLU(0.1), nn.Linear(48, 1), nn.Sigmoid())
opt_g, opt_d = (torch.optim.Adam(net.parameters(), 2e-4, betas=(0.5, 0.999)) for net in (generator, critic))
bce = nn.BCELoss()
for _ in range(40):
    real, ones, zeros = torch.rand(16, 36) * 2 - 1, torch.ones(16, 1), torch.zeros(16, 1)
    fake = generator(torch.randn(16, 12))
    opt_d.zero_grad()
    loss_d = (bce(critic(real), ones) + bce(critic(fake.detach()), zeros)) / 2
    loss_d.backward()
    opt_d.step()
    opt_g.zero_grad()
    bce(critic(fake), ones).backward()
    opt_g.step()
