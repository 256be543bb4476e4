"""RMS norm, rotary positions, a gated MLP, a loss inside the model, and a warm-up."""

import torch
from torch import nn
from torch.nn import functional as F


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(32)), 1e-6

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


def rotate(x):
    angles = torch.outer(torch.arange(x.shape[-2]), 10000 ** -(torch.arange(4) / 4)).repeat(1, 2)
    return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_norm, self.post_norm = RMSNorm(), RMSNorm()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(32, 32, bias=False) for _ in range(4))
        self.gate, self.up, self.down = (nn.Linear(*shape, bias=False) for shape in ((32, 80), (32, 80), (80, 32)))

    def forward(self, x):
        b, t, _ = x.shape
        h = self.input_norm(x)
        q, k, v = (f(h).view(b, t, 4, 8).transpose(1, 2) for f in (self.q_proj, self.k_proj, self.v_proj))
        scores = (rotate(q) @ rotate(k).mT / 8**0.5).masked_fill(torch.ones(t, t).tril() == 0, float("-inf"))
        x = x + self.o_proj((scores.softmax(-1) @ v).transpose(1, 2).reshape(b, t, 32))
        h = self.post_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens, self.layers = nn.Embedding(64, 32), nn.ModuleList([Layer(), Layer()])
        self.norm, self.lm_head = RMSNorm(), nn.Linear(32, 64, bias=False)

    def forward(self, input_ids, labels):
        x = self.embed_tokens(input_ids)
        for layer in self.layers:
            x = layer(x)
        logits = self.lm_head(self.norm(x))
        return {"loss": F.cross_entropy(logits[:, :-1].reshape(-1, 64), labels[:, 1:].reshape(-1)), "logits": logits}


torch.manual_seed(7)
model = Decoder()
matrices, gains = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0.0}]
optimizer = torch.optim.AdamW(groups, lr=2e-3, betas=(0.9, 0.95))
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, (200 - step) / 180))
for _ in range(200):
    ids = torch.randint(64, (4, 10))
    model(input_ids=ids, labels=ids.masked_fill(torch.arange(10) < 3, -100))["loss"].backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
