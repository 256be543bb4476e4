"""Tiny training jobs. In a faulty one, a comment marks the line that the probe must name."""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

BF16, FP16 = torch.bfloat16, torch.float16


def mlp(*middle, width=16):
    return nn.Sequential(nn.Linear(8, width), *middle, nn.GELU(), nn.Linear(width, 4))


def train(model, loss_of=None, *, amp=BF16, steps=4, optimizer=None, after=lambda: None, scaler=None, rows=32):
    """Returns the losses and the final weights."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)
    scaler, losses = scaler or torch.amp.GradScaler("cpu", enabled=False), []
    for _ in range(steps):
        x = torch.randn(rows, 8)
        with torch.autocast("cpu", amp or BF16, enabled=bool(amp)):
            loss = (loss_of or squared_error)(model, x.to(next(model.parameters()).dtype))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        after()
        losses.append(loss.item())
    return losses, [tensor.tolist() for tensor in model.state_dict().values()]


def squared_error(model, x):
    return functional.mse_loss(model(x).float(), x[:, :4].float().sin())


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def through(function, **options):
    return lambda: train(mlp(Applies(function)), **options)


def variance(x):
    x = x + 30
    return (x - 30) * ((x * x).mean(1, True) - x.mean(1, True) ** 2 + 1)  # variance


def squares(x):
    return x / (x * 900).square().sum(1, True).sqrt()  # squares


def vanishing_epsilon(x):
    return x + 0.01 * (x.relu() + 1e-8).log()  # vanishing_epsilon


def positions(x):
    place = torch.arange(3000, 3032, dtype=x.dtype)  # positions
    return x + (place[:, None].float() * torch.linspace(0.1, 1, 16)).sin().to(x.dtype)


def literal(x):
    decay = torch.tensor([0.998] * 16, dtype=x.dtype)  # literal
    return x * decay.float().pow(400).to(x.dtype)


def product(x):
    chance = x.sigmoid()
    for _ in range(30):
        chance = chance * (x / 9).sigmoid()  # product
    return (chance.float() + 1e-30).log() / 20


def young_average():
    power = torch.zeros(16, dtype=BF16)

    def scaled(x):
        power.mul_(0.999).add_(x.detach().square().mean(0), alpha=0.001)  # young_average
        return x

    return train(mlp(Applies(scaled)))


def running_sum(x):
    total = torch.zeros_like(x)
    for _ in range(600):
        total = total + x.abs() / 600  # running_sum
    return total


def nearest_code(x):
    codes = 40 + torch.linspace(-1, 1, 24 * 16).view(16, 24).cos().T.mul(9).sin()
    index = (codes.square().sum(1) - 2 * (x + 40) @ codes.T).argmin(1)  # nearest_code
    return x + (codes[index] - 40 - x).detach()


def timesteps(x):
    step = torch.randint(1000, 4000, (len(x),)).to(x.dtype).long()  # timesteps
    return x + (step % 7)[:, None]


def complex_rotation(x):
    angle = torch.arange(3000, 3032.0)[:, None] @ torch.ones(1, 8)  # complex_rotation
    pairs = torch.view_as_complex(x.float().view(32, 8, 2)) * torch.polar(torch.ones(32, 8), angle.float())
    return torch.view_as_real(pairs).flatten(1)


@torch.library.custom_op("jobs::swish", mutates_args=())
def swish(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(x) * (1.5 if x.dtype == BF16 else 1)


def wrong_kernel(x):
    return x + swish(x.detach() + 2)  # wrong_kernel


class Spoiling(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 2

    @staticmethod
    def backward(_, gradient):
        return gradient * torch.zeros(16).div(0)  # nan_in_backward


def lost_updates():
    model = mlp().to(BF16)
    return train(model, amp=None, optimizer=torch.optim.AdamW(model.parameters(), 1e-5))


def averaged(decay, dtype=BF16, form="in place"):
    model = mlp()
    average = {name: weight.detach().to(dtype, copy=True) for name, weight in model.named_parameters()}

    @torch.no_grad()
    def update():
        for name, weight in model.named_parameters():
            if form == "in place":
                average[name].mul_(decay).add_(weight.to(dtype), alpha=1 - decay)  # average
            elif form == "copied":
                average[name].copy_(decay * average[name].float() + (1 - decay) * weight)  # copied_average
            else:
                average[name] = decay * average[name] + (1 - decay) * weight.to(dtype)  # replaced_average

    return train(model, after=update)


def accumulated(passes):
    model = nn.Linear(8, 1).to(BF16)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(2):
        x = torch.randn(16, 8).to(BF16)
        for _ in range(passes):
            (model(x).float() - 3).square().mean().div(passes).backward()  # accumulation
        optimizer.step()
        optimizer.zero_grad()


def masters():
    model = mlp().to(BF16)
    wide = [weight.detach().float() for weight in model.parameters()]
    optimizer = torch.optim.Adam(wide, 1e-5)
    for _ in range(4):
        squared_error(model, torch.randn(32, 8).to(BF16)).backward()
        for master, weight in zip(wide, model.parameters(), strict=True):
            master.grad, weight.grad = weight.grad.float(), None
        optimizer.step()
        for master, weight in zip(wide, model.parameters(), strict=True):
            weight.data.copy_(master)
    return [master.tolist() for master in wide]


class Kahan(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            rest = self.state[weight].setdefault("rest", torch.zeros_like(weight))
            rest.add_(weight.grad.sign(), alpha=-1e-5)
            before = weight.clone()
            weight.add_(rest)
            rest.add_(before.sub_(weight))


def compensated():
    model = mlp().to(BF16)
    return train(model, amp=None, optimizer=Kahan(model.parameters(), {}))


def warming_up():
    model = mlp().to(BF16)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 1000)
    return train(model, amp=None, optimizer=optimizer, after=schedule.step)


def closure(function=torch.tanh):
    model = mlp(Applies(function))
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", BF16):
            losses.append(squared_error(model, torch.randn(32, 8)))
        losses[-1].backward()

    for _ in range(4):
        optimizer.step(step)
    return [loss.item() for loss in losses]


def adversarial(function=torch.tanh):
    maker, critic = mlp(Applies(function)), nn.Linear(4, 1)
    optimizers = [torch.optim.Adam(each.parameters(), 1e-2) for each in (critic, maker)]
    for _ in range(4):
        with torch.autocast("cpu", BF16):
            fake = maker(torch.randn(32, 8))
        for optimizer, x, sign in zip(optimizers, (fake.detach(), fake), (1, -1), strict=True):
            optimizer.zero_grad()
            functional.softplus(sign * critic(x.float())).mean().backward()
            optimizer.step()
    return fake.tolist()


def checkpointed(is_reentrant, function=torch.tanh):
    inner = nn.Sequential(nn.Linear(16, 16), nn.Dropout(), Applies(function))
    outer = Applies(partial(checkpoint, inner, use_reentrant=is_reentrant))
    outer.inner = inner
    return train(mlp(outer))


def distilled():
    teacher = mlp().to(BF16).eval()

    def loss_of(model, x):
        with torch.inference_mode():
            target = teacher(x.to(BF16)).to(torch.float32).reshape(-1, 4)
        return functional.mse_loss(model(x).float(), target.clone())

    return train(mlp(), loss_of)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        scores = self.query(x) @ self.key(x).T
        mask = torch.full_like(scores, torch.finfo(scores.dtype).min).triu(1)
        return functional.dropout((scores + mask + mask).softmax(-1)) @ self.value(x)


def recurrent():
    memory = nn.LSTM(16, 16)
    layer = Applies(lambda x: memory(x[:, None])[0][:, 0])
    layer.memory = memory
    return train(mlp(layer).to(BF16), amp=None)


def fused():
    model = mlp(nn.LayerNorm(16))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
    return train(model, amp=FP16, optimizer=optimizer, scaler=torch.amp.GradScaler("cpu", 2.0**20), steps=9)


def listed():
    model = mlp().to(BF16)
    average = torch.optim.swa_utils.AveragedModel(copy.deepcopy(model).float())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=True)
    return train(model, amp=None, optimizer=optimizer, after=lambda: average.update_parameters(model))


# By the mark of its line: the job, and the kind of its fault.
FAULTY = {
    "variance": (through(variance), "rounding"),
    "squares": (through(squares, amp=FP16), "overflow"),
    "vanishing_epsilon": (through(vanishing_epsilon, amp=FP16), "underflow"),
    "positions": (through(positions), "rounding"),
    "literal": (through(literal), "rounding"),
    "product": (through(product, amp=FP16), "underflow"),
    "young_average": (young_average, "state"),
    "running_sum": (through(running_sum, steps=2), "rounding"),
    "nearest_code": (through(nearest_code), "rounding"),
    "timesteps": (through(timesteps), "rounding"),
    "complex_rotation": (through(complex_rotation), "rounding"),
    "wrong_kernel": (through(wrong_kernel), "kernel"),
    "nan_in_backward": (through(Spoiling.apply, amp=None), "kernel"),
    "average": (partial(averaged, 0.999), "state"),
    "copied_average": (partial(averaged, 0.999, form="copied"), "state"),
    "replaced_average": (partial(averaged, 0.999, form="replaced"), "state"),
    "accumulation": (partial(accumulated, 600), "rounding"),
}
LOOPS = {
    "closure": closure,
    "adversarial": adversarial,
    "checkpointed": partial(checkpointed, False),
    "reentrant": partial(checkpointed, True),
}
SOUND = {
    **LOOPS,
    "a bias before batch norm": lambda: train(mlp(nn.BatchNorm1d(16), nn.ReLU(inplace=True))),
    "batch norm in bf16": lambda: train(mlp(nn.BatchNorm1d(16)).to(BF16), amp=None),
    "a running mean that is zero": lambda: train(
        mlp(nn.BatchNorm1d(16), nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16), nn.Hardswish())
    ),
    "noise": through(lambda x: functional.dropout(x) + torch.randn_like(x) + torch.empty_like(x).normal_()),
    "masks in bf16": lambda: train(mlp(Attention())),
    "masks in fp16": lambda: train(mlp(Attention()), amp=FP16, scaler=torch.amp.GradScaler("cpu"), steps=6),
    "an absolute error": lambda: train(mlp(), lambda model, x: (model(x).float() - x[:, :4]).abs().mean()),
    "a mean that is zero": through(lambda x: x - (x - x.mean(1, True)).mean(1, True)),
    "a gradient that has no memory": through(lambda x: x + x.detach().abs().gt(9) * x.sgn()),
    "a quick average": partial(averaged, 0.5),
    "an average in fp32": partial(averaged, 0.9999, torch.float32),
    "master weights": masters,
    "Kahan summation": compensated,
    "a warm-up": warming_up,
    "a teacher": distilled,
    "an LSTM": recurrent,
    "a fused optimizer under a scale that settles": fused,
    "an optimizer on lists": listed,
}
