"""Patches, a class token, fused q, k and v, layer scale, dropped paths, a scaler and clipping."""

import torch
from torch import nn


class DropPath(nn.Module):
    def forward(self, x):
        return x * x.new_empty(len(x), 1, 1).bernoulli_(0.9) / 0.9 if self.training else x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.proj = nn.LayerNorm(24, 1e-6), nn.Linear(24, 72), nn.Linear(24, 24)
        self.norm2 = nn.LayerNorm(24, 1e-6)
        self.mlp = nn.Sequential(nn.Linear(24, 48), nn.GELU(), nn.Dropout(0.1), nn.Linear(48, 24))
        self.gamma, self.drop_path = nn.Parameter(torch.full((24,), 0.1)), DropPath()

    def forward(self, x):
        b, n, c = x.shape
        q, k, v = self.qkv(self.norm1(x)).reshape(b, n, 3, 3, 8).permute(2, 0, 3, 1, 4)
        attention = (q @ k.transpose(-2, -1) * 8**-0.5).softmax(dim=-1)
        x = x + self.drop_path(self.proj((attention @ v).transpose(1, 2).reshape(b, n, c)))
        return x + self.drop_path(self.gamma * self.mlp(self.norm2(x)))


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embed, self.cls_token = nn.Conv2d(3, 24, 4, 4), nn.Parameter(torch.zeros(1, 1, 24))
        self.pos_embed = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, 10, 24), std=0.02))
        self.blocks, self.norm, self.head = nn.Sequential(Block(), Block()), nn.LayerNorm(24, 1e-6), nn.Linear(24, 7)

    def forward(self, x):
        x = self.patch_embed(x).flatten(2).transpose(1, 2)
        x = torch.cat((self.cls_token.expand(len(x), -1, -1), x), 1) + self.pos_embed
        return self.head(self.norm(self.blocks(x))[:, 0])


torch.manual_seed(15)
model, scaler = ViT(), torch.amp.GradScaler("cpu")
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, 120, power=2)
for _ in range(120):
    x, y = torch.randn(12, 3, 12, 12), torch.randint(7, (12,))
    with torch.autocast("cpu", torch.float16):
        loss = nn.functional.cross_entropy(model(x), y)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    scheduler.step()
