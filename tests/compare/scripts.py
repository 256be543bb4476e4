"""Trainings that are compared with themselves. Each word that one is given changes it in one way."""

import copy
import io
from contextlib import nullcontext
from functools import cache

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode


class Adapted(nn.Module):
    """A frozen model with a low-rank adapter, which is handed a count of labels as Hugging Face's models are."""

    def __init__(self, words):
        super().__init__()
        self.words, self.embed, self.norm = words, nn.Embedding(32, 16), nn.LayerNorm(16)
        self.base, self.head = nn.Linear(16, 16), nn.Linear(16, 32)
        self.register_buffer("frequencies", torch.linspace(0, 1, 16))
        self.requires_grad_(False)
        self.a, self.b = nn.Linear(16, 4, False), nn.Linear(4, 16, False)
        self.last_norm = nn.LayerNorm(16, 2e-4 if "late eps" in words else 1e-5, False)
        nn.init.zeros_(self.b.weight)

    def forward(self, tokens, labels, count):
        x = self.norm(self.embed(tokens))
        logits = self.head(self.last_norm(self.base(x) + self.b(self.a(x)) * (16 if "alpha" in self.words else 2)))
        labels = labels[:, :-1] if "no shift" in self.words else labels[:, 1:]
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels.flatten(), reduction="sum") / count


def fine_tuning(*words):
    torch.manual_seed(0)
    file = io.BytesIO()
    torch.save({name: each for name, each in Adapted(()).state_dict().items() if name[:2] not in ("a.", "b.")}, file)
    torch.manual_seed(1 + len(words))
    model, state = Adapted(words), torch.load(io.BytesIO(file.getvalue()))
    if "interleaved" in words:
        state["base.weight"] = state["base.weight"].view(2, 8, 16).transpose(0, 1).reshape(16, 16)
    if "not loaded" in words:
        del state["head.weight"]
    model.load_state_dict(state, strict=False)
    model.to(torch.bfloat16 if "bf16 weights" in words else torch.float32)
    optimizer = torch.optim.AdamW([model.a.weight, model.b.weight], 1e-2)
    accumulation = 2 if "accumulated" in words else 1
    for _ in range(10):
        batches = torch.randint(32, (8, 12)).chunk(accumulation)
        labels = [tokens.masked_fill(torch.rand(tokens.shape) < 0.3, -100) for tokens in batches]
        count = sum((each[:, 1:] >= 0).sum() for each in labels) // (8 if "count" in words else 1)
        for tokens, wanted in zip(batches, labels, strict=True):
            model(tokens, wanted, count).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()


class Activation(torch.autograd.Function):
    @staticmethod
    def forward(context, x, words):
        context.x, context.words = x, words if x.dtype == torch.bfloat16 else set(words) & {"nan"}
        return x.tanh() * (0.8 if "half forward" in context.words else 1)

    @staticmethod
    def backward(context, gradient):
        factor = torch.nan if "nan" in context.words else 0.5 if "half backward" in context.words else 1
        return gradient * (1 - context.x.tanh() ** 2) * factor, None


class Classifier(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words, self.first, self.drop, self.last = words, nn.Linear(8, 32), nn.Dropout(0.2), nn.Linear(32, 3)
        self.offset = nn.Parameter(torch.from_numpy(np.random.default_rng().normal(0, 0.01, 1)).float())

    def forward(self, x):
        return self.last(self.drop(Activation.apply(self.first(x), self.words))) + self.offset


class Fused(torch.optim.SGD):
    """As torch_npu's fused optimizers do, it steps on one buffer, and makes the first gradients views of it."""

    flat = None

    def zero_grad(self):
        self.flat is None or self.flat.zero_()

    def step(self):
        weights = self.param_groups[0]["params"]
        if self.flat is None:
            self.flat = torch.cat([each.grad.flatten() for each in weights])
            for each, part in zip(weights, self.flat.split([each.numel() for each in weights]), strict=True):
                each.grad = part.view_as(each)
        for each, part in zip(weights, self.flat.split([each.numel() for each in weights]), strict=True):
            each.data -= self.param_groups[0]["lr"] * part.view_as(each)


def classification(*words):
    """It has mixup with a weight that no seed fixes, bf16, and an evaluation."""
    torch.manual_seed(len(words))
    model = Classifier(words)
    scored = copy.deepcopy(model) if "average" in words else model
    optimizer = (Fused if "fused" in words else torch.optim.SGD)(model.parameters(), 0.1)
    for step in range(12):
        x, y, share = torch.randn(32, 8), torch.randint(3, (32,)), np.random.default_rng().beta(2, 2)
        if "by hand" in words:
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + (step > 9 and "lower" in words) + min(step, 2))
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(share * x + (1 - share) * x.flip(0))
            loss = share * functional.cross_entropy(logits, y) + (1 - share) * functional.cross_entropy(
                logits, y.flip(0)
            )
        if "every other" in words and (step + len(words)) % 2:
            loss = functional.cross_entropy(logits, y, reduction="sum")  # A mean could equal the mixed loss by chance.
        optimizer.zero_grad()
        (loss * (3 if "tripled" in words else 1)).backward()
        optimizer.step()
    with torch.no_grad():
        scored.train("no eval" in words)(torch.randn(32, 8) * (255 if "pixels" in words else 1))


def gan(*words):
    torch.manual_seed(len(words))
    maker = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 16))
    critic = nn.Sequential(nn.Linear(16, 24), nn.LeakyReLU(0.2), nn.Linear(24, 1))
    optimizers = [torch.optim.Adam(each.parameters(), 2e-4) for each in (critic, maker)]
    for _ in range(10):
        made = maker(torch.randn(16, 8))
        if "no zero_grad" not in words:
            critic.zero_grad()
        functional.softplus(-critic(torch.randn(16, 16))).mean().backward()
        functional.softplus(critic(made.detach())).mean().backward()
        optimizers[0].step()
        maker.zero_grad()
        (-critic(made) if "other loss" in words else functional.softplus(-critic(made))).mean().backward()
        optimizers[1].step()


class InFp16(TorchDispatchMode):
    """Rounds the operands of every product, as the first Ascend 910 does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
            args = [each.half().float() for each in args]
        return func(*args, **kwargs or {})


@cache
def npu_operators():
    """Declares torch_npu's fused attention, with its arguments in their real order."""
    library = torch.library.Library("npu", "DEF")
    required = "Tensor query, Tensor key, Tensor value, int head_num, str input_layout"
    masks = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
    library.define(f"npu_fusion_attention({required}, {masks}, float scale=1., float keep_prob=1.) -> Tensor")

    def attention(q, k, v, heads, layout, pse=None, padding=None, mask=None, scale=1.0, keep_prob=1.0):
        return functional.scaled_dot_product_attention(q, k, v, dropout_p=1 - keep_prob, scale=scale)

    library.impl("npu_fusion_attention", attention, "CompositeImplicitAutograd")
    return library


class Attention(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words, self.qkv, self.out = words, nn.Linear(8, 48), nn.Linear(16, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        if "npu" not in self.words:
            return self.out(functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1))
        kept = 0.7 if "keeps less" in self.words else 0.9
        return self.out(torch.ops.npu.npu_fusion_attention(q, k, v, 1, "BSH", scale=0.25, keep_prob=kept))


def attention(*words):
    """Its loss is a function with a backward pass of its own, divided by a count that changes with the batch."""
    npu_operators()
    torch.manual_seed(len(words))
    model = Attention(words)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with InFp16() if "fp16 products" in words else nullcontext():
        for _ in range(10):
            x = torch.randn(8, 6, 8)
            optimizer.zero_grad()
            (Activation.apply(model(x), ()).square().sum() / int((x > 0).sum())).backward()
            optimizer.step()


def long_epochs():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.utils.data.DataLoader(torch.randn(50_000, 8), 8):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    model.eval()(torch.randn(8, 8))


def epochs(*words):
    """It scores held-out samples after each epoch."""
    x, held_out = torch.randn(2, 48, 8, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    middle = [nn.LayerNorm(32), nn.ReLU()][:: (-1) ** words.count("swapped")]
    model = nn.Sequential(nn.Linear(8, 32), *middle, nn.Dropout(0.2), nn.Linear(32, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(1 if "one epoch" in words else 3):
        if "train once" not in words:
            model.train()
        for rows in torch.randperm(48).split(4):
            optimizer.zero_grad()
            model(x[rows]).square().mean().backward()
            optimizer.step()
        scored = x if "scores training data" in words else held_out
        model.eval()(scored[torch.randperm(48)] if "shuffled" in words else scored)


def mixed(x, noise, times):
    angle = times[:, None] * torch.pi / 200
    return angle.cos() * x + angle.sin() * noise


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.time, self.last = nn.Linear(8, 32), nn.Embedding(100, 32), nn.Linear(32, 8)

    def forward(self, x, times, noise=None):
        return self.last((self.first(x if noise is None else mixed(x, noise, times)) + self.time(times)).tanh())


def diffusion(*words):
    """The sample and the noise have one range, and one share of the input on average."""
    torch.manual_seed(len(words))
    model = Denoiser()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(20):
        x, noise, times = torch.randn(32, 8), torch.randn(32, 8), torch.randint(100, (32,))
        with torch.no_grad():
            noised, target = mixed(x, noise, times), (x if "predicts the sample" in words else noise).clone()
        output = model(x, times, target) if "mixed in the model" in words else model(noised, times)
        optimizer.zero_grad()
        functional.mse_loss(output, target).backward()
        optimizer.step()


def regression(*words):
    """Its target is a map of its input that depends on the seed."""
    torch.manual_seed(5 * len(words))
    model, x = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 4)), torch.randn(256, 4)
    optimizer, y = torch.optim.SGD(model.parameters(), 0.1), x @ torch.linalg.qr(torch.randn(4, 4)).Q
    for _ in range(10):
        optimizer.zero_grad()
        functional.mse_loss(model(x), y).backward()
        optimizer.step()


def paired(*words):
    """Its samples are fixed, and what it draws is not."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(65, 8, generator=generator), torch.randn(65, 4, generator=generator)
    y = y.roll(-1, 0) if "shifted" in words else -y if "negated" in words else y
    order = torch.randperm(64, generator=generator.manual_seed(words.count("other samples")))
    torch.manual_seed(len(words))
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rows in [torch.arange(32) if "in order" in words else order[:32]] * 10:
        noise, mask, target = torch.randn(32, 4), torch.rand(32, 4) < 0.5, y[rows]
        output = model(x[rows])
        if "noise" in words:
            output, target = model[2](model[0](x[rows]) + noise.repeat(1, 4)), noise
        if "mask" in words:
            output, target = output * mask, target * mask
        loss = functional.mse_loss(output, target.round() if "rounded" in words else target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def distillation(*words):
    """Its teacher is untrained, and of a spread that depends on the seed."""
    torch.manual_seed(3 * len(words))
    activation = nn.Tanh() if "other teacher" in words else nn.ReLU()
    teacher = nn.Sequential(nn.Linear(8, 4), activation, nn.Dropout(0.3), nn.Linear(4, 1)).train("no eval" in words)
    student = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    for _ in range(10):
        x = torch.randn(256, 8)
        with torch.no_grad():
            target = teacher(x) / (4 if "temperature" in words else 1)
        optimizer.zero_grad()
        functional.mse_loss(student(x), target).backward()
        optimizer.step()


class Fourier(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.register_buffer("frequencies", scale * torch.randn(8, 16))

    def forward(self, x):
        return (x @ self.frequencies).sin()


def random_buffers(*words):
    torch.manual_seed(len(words))
    first, last = nn.utils.spectral_norm(nn.Linear(16, 24)), nn.utils.parametrizations.spectral_norm(nn.Linear(24, 4))
    model = nn.Sequential(Fourier(4 if "scale" in words else 1), first, nn.Tanh(), last)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(10):
        optimizer.zero_grad()
        model(torch.randn(16, 8)).square().mean().backward()
        optimizer.step()


def validation_set(seed):
    random = np.random.default_rng(seed)
    return random.normal(size=(400, 8)).astype(np.float32), random.integers(10, size=400)


def scored(*words):
    """It prints the accuracy on held-out samples, which it takes in batches."""
    held_out, labels = map(torch.from_numpy, validation_set(words.count("other samples")))
    torch.manual_seed(len(words))
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(2):
        for _ in range(10):
            optimizer.zero_grad()
            functional.cross_entropy(model(torch.randn(16, 8)), torch.randint(10, (16,))).backward()
            optimizer.step()
        with torch.no_grad():
            logits = torch.cat([model(x) for x in held_out.split(100 if "in percent" in words else 64)])
        share = (logits.topk(5 if "top 5" in words else 1).indices == labels[:, None]).any(1).float().mean()
        share *= 0.99 if "miscounted" in words else 1
        if "silent" not in words:
            print(f"Acc@1 {100 * share:.1f}" if "in percent" in words else f"epoch {epoch} val_acc {share:.4f}")
