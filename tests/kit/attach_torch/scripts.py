"""Training loops as people write them. None knows of autotune, and each returns its losses and its model."""

import copy
import math
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

# Older releases have neither fp16 autocast nor a GradScaler on the CPU.
HAS_CPU_FP16 = hasattr(torch.amp, "GradScaler")
HALF = torch.float16 if HAS_CPU_FP16 else torch.bfloat16


def autocast(dtype=HALF):
    return torch.autocast("cpu", dtype) if dtype else nullcontext()


class Layer(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        self.ran_in = output.dtype
        return output


class Gram(nn.Module):
    """Its product reaches millions, though its result is small."""

    def forward(self, x):
        large = 1000 * x
        return (large @ large.T).softmax(-1).to(x.dtype) @ x


class Block(nn.Module):
    def __init__(self, fragile=False):
        super().__init__()
        self.norm, self.fc, self.drop = nn.BatchNorm1d(8), Layer(8, 8), nn.Dropout(0.1)
        self.mix = Gram() if fragile else nn.Tanh()

    def forward(self, x):
        return x + self.drop(self.mix(self.fc(self.norm(x))))


class Net(nn.Module):
    def __init__(self, fragile=False, reentrant=None):
        super().__init__()
        self.stem, self.head = Layer(4, 8), Layer(8, 1)
        self.blocks = nn.ModuleList([Block(), Block(fragile)])
        self.reentrant = reentrant

    def forward(self, x, target=None):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        logits = self.head(x)
        return logits if target is None else (logits, functional.mse_loss(logits.float(), target))


def batch():
    x = torch.randn(16, 4)
    return x, x.sum(1, keepdim=True)


def nanogpt(steps=4, dtype=HALF, scaler=None, optimizer=torch.optim.SGD, **options):
    """A GradScaler, accumulation, clipping, a rate set by hand, and an evaluation first."""
    torch.manual_seed(1337)
    model, losses = Net(**options), []
    optimizer = optimizer(model.parameters(), lr=1.0)
    scaler = scaler() if scaler else torch.amp.GradScaler("cpu", init_scale=256.0)
    with torch.no_grad(), autocast(dtype):
        model.eval()(*batch())
    model.train().norms = []
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * math.cos(step / 10)
        total = 0
        for _ in range(2):
            with autocast(dtype):
                _, loss = model(*batch())
            scaler.scale(loss / 2).backward()
            total += loss.detach() / 2
        scaler.unscale_(optimizer)
        model.norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
        losses.append(total.item())
    return losses, model


def no_scaler(steps=4, dtype=HALF, weight=1.0, **options):
    """Autocast alone, with accumulation, clipping, a scheduler, and a loss module apart from the model."""
    torch.manual_seed(0)
    model, criterion, losses = Net(**options), nn.MSELoss(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.02, eps=1e-15)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    model.norms = []
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(2):
            x, target = batch()
            with autocast(dtype):
                loss = criterion(model(x).float(), target)
            (loss * weight).backward()
        model.norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses, model


def half_weights(steps=4, **options):
    torch.manual_seed(0)
    model, losses = Net(**options).to(HALF), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        x, target = batch()
        optimizer.zero_grad()
        loss = model(x.to(HALF), target)[1]
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model


class Task(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.net, self.criterion = Net(**options), nn.MSELoss()

    def training_step(self, x, target):
        return self.criterion(self.net(x).float(), target)


def closure(steps=4, **options):
    """The model itself is never called, and the optimizer runs both passes."""
    torch.manual_seed(0)
    model = Task(**options)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def evaluate():
        optimizer.zero_grad()
        with autocast():
            loss = model.training_step(*batch())
        loss.backward()
        return loss

    return [optimizer.step(closure=evaluate).item() for _ in range(steps)], model


def direct_forward(steps=4, **options):
    """With a teacher that is a copy."""
    torch.manual_seed(0)
    model, losses = Net(**options), []
    model_teacher = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        x, target = batch()
        with autocast():
            with torch.no_grad():
                hint = model_teacher(x)
            loss = model.forward(x, target + 0.1 * hint.float())[1]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model


def gan(steps=4, **options):
    torch.manual_seed(0)
    generator, critic, losses = Net(**options), nn.Sequential(Layer(1, 8), nn.ReLU(), Layer(8, 1)), []
    critic_optimizer, optimizer = (torch.optim.SGD(model.parameters(), 0.01) for model in (critic, generator))
    for _ in range(steps):
        noise, real = batch()
        critic_optimizer.zero_grad()
        with autocast():
            fake = generator(noise)
            loss = (functional.softplus(-critic(real).float()) + functional.softplus(critic(fake.detach()))).mean()
        loss.backward()
        critic_optimizer.step()
        optimizer.zero_grad()
        with autocast():
            fooled = functional.softplus(-critic(fake).float()).mean()
        fooled.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, generator
