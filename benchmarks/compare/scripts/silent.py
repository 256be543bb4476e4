"""One small training, into which each case of `benchmarks.compare.silent_errors` puts its error.

python silent.py [WORD...]: "ranks" forks a second rank, "half" trains in bf16, and any other word is an error.
"""

import contextlib
import copy
import os
import random
import sys
import tempfile

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    def __init__(self, has):
        super().__init__()
        self.has = has
        self.embed, self.norm, self.qkv = nn.Embedding(32, 16), nn.LayerNorm(16), nn.Linear(16, 48)
        self.out, self.up, self.act = nn.Linear(16, 16), nn.Linear(16, 32), nn.GELU()
        self.down, self.head = nn.Linear(32, 16), nn.Linear(16, 32)

    def forward(self, tokens):
        has, x = self.has, self.embed(tokens)
        normed = self.norm(x)
        mask = torch.ones(2 * [x.shape[1] + 5 * has("mask")]).tril().bool().flatten()  # It is read row by row.
        mask = mask[: x.shape[1] ** 2].view(x.shape[1], -1) | torch.eye(x.shape[1]).bool()
        share = 0.1 if self.training or has("dropout in evaluation") else 0.0
        mixed = functional.scaled_dot_product_attention(*self.qkv(normed).chunk(3, -1), mask, share)
        x = (normed if has("residual") else x) + self.out(mixed)
        if has("unordered sum"):
            order = torch.from_numpy(np.random.default_rng().permutation(16))
            x = x + x[..., order].mean(-1, keepdim=True) - x.mean(-1, keepdim=True)
        with torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu") and not has("no autocast")):
            hidden = self.act(self.up(x.to(self.up.weight.dtype)))
        return self.head(x + self.down(hidden))


def join_ranks():
    """A fork costs less than a launcher, which would import PyTorch twice more."""
    store = tempfile.mkdtemp() + "/store"
    rank = int(not os.fork())
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    return rank


def lossy(rate, rank):
    def hook(_, bucket):
        dist.all_reduce(bucket.buffer())
        future = torch.futures.Future()
        future.set_result(bucket.buffer().div_(2).mul_(not (rank and random.random() < rate)))
        return future

    return hook


def build(has, rank):
    torch.manual_seed(0)
    model = Model(has)
    if has("initialised twice"):
        model.up.reset_parameters()
    if has("gelu"):
        model.act.forward = lambda x: functional.gelu(x, approximate="tanh")
    if has("faulty card") and rank:
        model.up.register_forward_hook(lambda _, __, y: y * (1 + 3 * (torch.arange(32) == 7)))
    model.embed.requires_grad_(has("not frozen"))
    wrapped = model
    if has("fsdp"):
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    elif has("ranks"):
        wrapped = nn.parallel.DistributedDataParallel(model)
    if has("data loss") or has("rare data loss"):
        wrapped.register_comm_hook(None, lossy(1 if has("data loss") else 0.01, rank))
    if has("moved"):  # Like a move to the CPU and back, this drops the hooks that DDP has put on the weights.
        model.double().float()
    return model, model if has("unwrapped") else wrapped


def is_compiled():
    return torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(())).item()


def batch(has, step, rank):
    generator = torch.Generator().manual_seed(2 * (step // 2 if has("same seeds") else step) + rank)
    tokens = (torch.randint(32, (8, 1), generator=generator) + torch.arange(49 if has("resized") else 13)) % 32
    tokens[:, -3:] = 30 if has("token tail") else 31
    return tokens[:1] if has("first sample") else tokens


def train(*words, around_step=lambda model: contextlib.nullcontext()):
    has, rank = set(words).__contains__, join_ranks() if "ranks" in words else 0
    model, wrapped = build(has, rank)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.05)
    average = copy.deepcopy(model) if has("average") else model
    for step in range(12):
        tokens = batch(has, step, rank)
        with around_step(model):
            with torch.autocast("cpu", torch.bfloat16, enabled=has("half")):
                loss = functional.cross_entropy(wrapped(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())
            if not has("no zero_grad"):
                optimizer.zero_grad()
            loss.backward()
            if has("race") and step and "AUTOTUNE_ATTACH" not in os.environ and "msprobe" not in sys.modules:
                model.norm.weight.grad.fill_(torch.nan)  # Any tool that waits for the device hides such a race.
            if not (has("no clipping") or (has("clipping on one rank") and rank)):
                nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            if not (has("compiled step") and is_compiled()):
                optimizer.step()
    with torch.no_grad(), around_step(model):
        average.train(has("no eval"))
        tokens = batch(has, 99, rank)[:, :-1]
        for _ in range(5 if has("too many tokens") else 2):
            tokens = torch.cat([tokens, average(tokens)[:, -1:].argmax(-1)], 1)
    if has("ranks") and not rank:
        os.wait()


if __name__ == "__main__":
    train(*sys.argv[1:])
