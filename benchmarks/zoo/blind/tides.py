"""Predict the water level in a harbour from the hour of the year and the weather."""
import argparse
import math

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

PERIODS = (12.42, 12.0, 23.93, 25.82)


def observations(n):
    hour, weather = 8760 * torch.rand(n), torch.randn(n, 3)
    level = sum(a * torch.sin(2 * math.pi * hour / p + a) for a, p in zip((1.0, 0.4, 0.3, 0.2), PERIODS))
    return TensorDataset(hour, weather, level + 0.3 * weather[:, 0].tanh() + 0.1 * torch.randn(n))


class Harbour(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("speed", 2 * math.pi / torch.tensor(PERIODS))
        self.mlp = nn.Sequential(nn.Linear(11, 48), nn.GELU(), nn.Linear(48, 1))

    def forward(self, hour, weather):
        phase = hour[:, None] * self.speed
        return self.mlp(torch.cat([phase.sin(), phase.cos(), weather], 1))[:, 0]


class Trainer:
    def __init__(self, half):
        self.half, self.net = half, Harbour()
        self.opt = torch.optim.AdamW(self.net.parameters(), 4e-3)

    def loss(self, batch):
        *inputs, level = batch
        if self.half:
            inputs = [t.bfloat16() for t in inputs]
        with torch.autocast("cpu", torch.bfloat16, enabled=self.half):
            return nn.functional.mse_loss(self.net(*inputs).float(), level)

    def fit(self, loader, epochs):
        step = 0
        for _ in range(epochs):
            for batch in loader:
                loss = self.loss(batch)
                self.opt.zero_grad()
                loss.backward()
                self.opt.step()
                step += 1
                if step % 10 == 0:
                    print(f"step {step}/{epochs * len(loader)} loss {loss.item():.5f}")


if __name__ == "__main__":
    p = argparse.ArgumentParser()
    p.add_argument("--fp32", action="store_true")
    p.add_argument("--seed", type=int, default=0)
    a = p.parse_args()
    torch.manual_seed(a.seed)
    trainer = Trainer(not a.fp32)
    trainer.fit(DataLoader(observations(3840), 64, shuffle=True), 5)
    with torch.no_grad():
        print(f"val_rmse {trainer.loss(observations(2000).tensors).sqrt().item():.5f}")
