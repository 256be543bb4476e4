"""A loop in the style of nanoGPT. Its second block's queries and keys are large, as they grow in long runs."""

import math
import sys

import torch
from torch import nn
from torch.nn import functional

WORDS, WIDTH, LENGTH, STEPS, MICRO_BATCHES = 16, 32, 12, 120, 2


class Attention(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.qkv, self.proj, self.gain = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), gain

    def forward(self, x):
        query, key, value = self.qkv(x).chunk(3, -1)
        scores = (self.gain * query) @ (self.gain * key).mT / (self.gain**2 * math.sqrt(WIDTH))
        is_later = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        return self.proj(scores.masked_fill(is_later, -math.inf).softmax(-1) @ value)


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(WIDTH), Attention(gain), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH), nn.Dropout(0.1))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.h = nn.ModuleList(Block(gain) for gain in (1, 200, 1))
        self.ln_f, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, tokens, targets):
        x = self.wte(tokens) + self.wpe.weight
        for block in self.h:
            x = block(x)
        logits = self.lm_head(self.ln_f(x))
        return logits, functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def get_batch(size):
    """Each token's target is the one before it."""
    tokens = torch.randint(WORDS, (size, LENGTH))
    return tokens, torch.cat([tokens[:, :1], tokens[:, :-1]], 1)


torch.manual_seed(1337)
model = GPT()
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler("cpu")
context = torch.autocast("cpu", torch.float16, enabled="--fp32" not in sys.argv)
for step in range(STEPS):
    for group in optimizer.param_groups:
        group["lr"] = 5e-3 * (1 + math.cos(math.pi * step / STEPS))
    for _ in range(MICRO_BATCHES):
        with context:
            logits, loss = model(*get_batch(16))
        scaler.scale(loss / MICRO_BATCHES).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    print(f"iter {step}: loss {loss.item()}")

tokens, targets = get_batch(256)
with torch.no_grad(), context:
    print("accuracy", (model.eval()(tokens, targets)[0].argmax(-1) == targets).float().mean().item())
