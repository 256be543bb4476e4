"""A small transformer that tells a machine's fault from a recording of its vibration."""

import torch
from torch import nn

SAMPLES, PATCH, FAULTS = 128, 32, 6


def recordings(count: int, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Synthetic, in a sensor's raw counts: each fault hums at its own pitch, and machines differ in loudness."""
    faults = torch.randint(FAULTS, (count,), generator=generator)
    phase, loudness = torch.rand(2, count, 1, generator=generator)
    hum = torch.sin(2 * torch.pi * ((faults[:, None] + 1) * torch.arange(SAMPLES) / 15 + phase))
    return 10 ** (1 + 2 * loudness) * (hum + 0.5 * torch.randn(count, SAMPLES, generator=generator)), faults


class Gain(nn.Module):
    """Brings every recording to the same loudness."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.softmax = nn.Softmax(-1)
        self.out = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).chunk(3, -1)
        return self.out(self.softmax(query @ key.mT / x.shape[-1] ** 0.5) @ value)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), Attention(width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Classifier(nn.Module):
    def __init__(self, width: int = 24, depth: int = 5) -> None:
        super().__init__()
        self.gain = Gain()
        self.embed = nn.Linear(PATCH, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, FAULTS)

    def forward(self, recording: torch.Tensor) -> torch.Tensor:
        x = self.embed(self.gain(recording).unflatten(-1, (-1, PATCH)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(1))
