"""More tables for `benchmarks.stops`, trained here on CPU in fp32: python -m benchmarks.small_models

They have the recorded tables' schedule and grid of learning rates and warm-ups, on other tasks, losses, optimisers
and metrics. All runs of a model train at once, along the first axis of each weight.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.replay.recording import EVALUATE_EVERY, LOG_EVERY, STEPS, WARMUPS
from benchmarks.stops import SMALL_MODELS

LR_FACTORS = (1 / 27, 1 / 9, 1 / 3, 1, 3, 9)
SEEDS, REFERENCE_SEEDS = 12, 8
BATCH, VALIDATION, EXAMPLES = 32, 256, 20_000

Weights = list[Tensor]


@dataclass(frozen=True)
class Model:
    data: Callable[[], tuple[Tensor, Tensor]]
    layers: tuple[tuple[int, int], ...]
    forward: Callable[[Weights, Tensor, Tensor], tuple[Tensor, Tensor]]  # each run's loss and metric
    metric: str
    mode: str
    optimizer: str
    lr: float


def dense(weight: Tensor, x: Tensor) -> Tensor:
    return torch.baddbmm(weight[:, -1:], x, weight[:, :-1])


def mlp(weights: Weights, x: Tensor) -> Tensor:
    for weight in weights[:-1]:
        x = dense(weight, x).relu()
    return dense(weights[-1], x)


def classified(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    loss = -logits.log_softmax(-1).gather(-1, labels[..., None]).mean((1, 2))
    return loss, 100 * (logits.argmax(-1) == labels).float().mean(1)


def text() -> tuple[Tensor, Tensor]:
    letters = torch.tensor([ord(c) - 96 if "a" <= c <= "z" else 0 for c in " ".join(topics["specialnames"].split())])
    windows = letters.unfold(0, 3, 1)[torch.randperm(len(letters) - 2)[:EXAMPLES]]
    return functional.one_hot(windows[:, :2], 27).flatten(1).float(), windows[:, 2]


def predict_letter(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    loss, _ = classified(mlp(weights, x), y)
    return loss, loss.exp()


def teacher() -> tuple[Tensor, Tensor]:
    x = torch.randn(EXAMPLES, 8)
    return x, (x @ torch.randn(8, 12) / 2).tanh() @ torch.randn(12, 1) / 2 + 0.1 * torch.randn(EXAMPLES, 1)


def regress(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    loss = (mlp(weights, x) - y).square().mean((1, 2))
    return loss, loss.sqrt()


def spirals() -> tuple[Tensor, Tensor]:
    radius, arm = torch.rand(EXAMPLES).sqrt(), torch.randint(3, (EXAMPLES,))
    angle = 7 * radius + arm * 2 * math.pi / 3 + 0.5 * torch.randn(EXAMPLES)
    return 2 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm


def views() -> tuple[Tensor, Tensor]:
    hidden = torch.randn(EXAMPLES, 6)
    first, second = ((hidden @ torch.randn(6, 12) / 2).sin() + 0.3 * torch.randn(EXAMPLES, 12) for _ in range(2))
    return first, second


def retrieve(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    queries, keys = (functional.normalize(side, dim=-1) for side in (mlp(weights[:2], x), mlp(weights[2:], y)))
    return classified(10 * queries @ keys.mT, torch.arange(x.shape[1]).expand(x.shape[:2]))


def waves() -> tuple[Tensor, Tensor]:
    clean = (torch.rand(EXAMPLES, 1) * torch.arange(16) + 2 * math.pi * torch.rand(EXAMPLES, 1)).sin()
    return clean + 0.3 * torch.randn_like(clean), clean


def denoise(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    error = mlp(weights, x) - y
    return error.abs().mean((1, 2)), -10 * (error.square().mean((1, 2)) / 4).log10()


def marked_sequences() -> tuple[Tensor, Tensor]:
    values, marks = torch.rand(EXAMPLES, 6), (torch.rand(EXAMPLES, 6).argsort(1) < 2).float()
    return torch.stack([values, marks], -1), (values * marks).sum(1, keepdim=True)


def add_marked(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    state = x.new_zeros(*x.shape[:2], weights[0].shape[-1])
    for item in x.unbind(2):
        state = dense(weights[0], torch.cat([state, item], -1)).tanh()
    error = dense(weights[1], state) - y
    return error.square().mean((1, 2)), error.abs().mean((1, 2))


def clusters() -> tuple[Tensor, Tensor]:
    labels = torch.randint(10, (EXAMPLES,))
    return torch.randn(10, 4, 12)[labels, torch.randint(4, (EXAMPLES,))] + 0.7 * torch.randn(EXAMPLES, 12), labels


def classify_residual(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x = dense(weights[0], x)
    for weight in weights[1:-1]:
        x = x + functional.gelu(dense(weight, functional.layer_norm(x, x.shape[-1:])))
    loss, accuracy = classified(dense(weights[-1], x), y)
    return loss, 100 - accuracy


def encode_and_decode(weights: Weights, _: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    centre, log_variance = mlp(weights[:2], y).chunk(2, -1)
    code = centre + (log_variance / 2).exp() * torch.randn_like(centre)
    divergence = (centre.square() + log_variance.exp() - log_variance - 1).sum(-1) / 2
    loss = (10 * (mlp(weights[2:], code) - y).square().sum(-1) + divergence).mean(1)
    return loss, -loss


def intervals() -> tuple[Tensor, Tensor]:
    mask = ((torch.arange(16) - 16 * torch.rand(EXAMPLES, 1)).abs() < 1 + 2 * torch.rand(EXAMPLES, 1)).float()
    return mask + 0.6 * torch.randn_like(mask), mask


def segment(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    soft = mlp(weights, x).sigmoid()
    hard = soft.round()
    dice = 2 * (soft * y).sum((1, 2)) / (soft + y).sum((1, 2))
    return 1 - dice, (hard * y).sum((1, 2)) / torch.maximum(hard, y).sum((1, 2))


def ratings() -> tuple[Tensor, Tensor]:
    user, item = torch.randint(24, (2, EXAMPLES))
    rating = (torch.randn(24, 4)[user] * torch.randn(24, 4)[item]).sum(1, keepdim=True) / 2
    return functional.one_hot(torch.stack([user, item], 1), 24).float(), rating + 0.3 * torch.randn_like(rating)


def factorize(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    rating = (dense(weights[0], x[:, :, 0]) * dense(weights[1], x[:, :, 1])).sum(-1, keepdim=True)
    loss = (rating - y).square().mean((1, 2))
    return loss, 1 - loss / y.var((1, 2))


def classify_gated(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return classified(dense(weights[1], functional.glu(dense(weights[0], x))), y)


def attend(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    items = dense(weights[0], x.flatten(1, 2)).tanh()
    scores, values = (dense(weight, items).view(x.shape[:3]) for weight in weights[1:])
    loss = ((scores.softmax(-1) * values).sum(-1, keepdim=True) - y).square().mean((1, 2))
    return loss, loss.sqrt()


def translate(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    similarity = functional.cosine_similarity(mlp(weights, x), y, dim=-1).mean(1)
    return -similarity, similarity


def fit_gaussian(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    centre, log_deviation = mlp(weights, x).chunk(2, -1)
    loss = (((y - centre) / log_deviation.exp()).square() / 2 + log_deviation).mean((1, 2))
    return loss, loss


def reconstruct(weights: Weights, x: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    loss = (mlp(weights[2:], mlp(weights[:2], x)) - x).square().mean((1, 2))
    return loss, loss


def tag(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    margin = mlp(weights, x) * (2 * y - 1)
    return functional.softplus(-margin).mean((1, 2)), (margin > 0).float().mean((1, 2))


def classify_with_sines(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return classified(dense(weights[1], (3 * dense(weights[0], x)).sin()), y)


def regress_robustly(weights: Weights, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    guess = mlp(weights, x)
    return functional.huber_loss(guess, y, reduction="none", delta=0.2).mean((1, 2)), (guess - y).abs().mean((1, 2))


MODELS = {
    "letters": Model(text, ((54, 24), (24, 27)), predict_letter, "perplexity", "min", "adam", 0.02),
    "regression": Model(teacher, ((8, 24), (24, 24), (24, 1)), regress, "rmse", "min", "momentum", 0.02),
    "spirals": Model(
        spirals, ((2, 24), (24, 24), (24, 3)), lambda w, x, y: classified(mlp(w, x), y), "top1", "max", "adam", 0.02
    ),
    "retrieval": Model(views, ((12, 24), (24, 8)) * 2, retrieve, "recall", "max", "lion", 0.005),
    "denoiser": Model(waves, ((16, 24), (24, 24), (24, 16)), denoise, "psnr", "max", "adam", 0.01),
    "recurrent": Model(marked_sequences, ((14, 12), (12, 1)), add_marked, "mae", "min", "adam", 0.02),
    "residual": Model(
        clusters, ((12, 16), *[(16, 16)] * 2, (16, 10)), classify_residual, "error", "min", "momentum", 0.05
    ),
    "vae": Model(waves, ((16, 24), (24, 6), (3, 24), (24, 16)), encode_and_decode, "elbo", "max", "adam", 0.005),
    "segmenter": Model(intervals, ((16, 32), (32, 16)), segment, "iou", "max", "lion", 0.005),
    "ratings": Model(ratings, ((24, 6), (24, 6)), factorize, "r2", "max", "adam", 0.02),
    "gated": Model(clusters, ((12, 32), (16, 10)), classify_gated, "top1", "max", "lion", 0.005),
    "attention": Model(marked_sequences, ((2, 8), (8, 1), (8, 1)), attend, "rmse", "min", "adam", 0.02),
    "translator": Model(views, ((12, 24), (24, 24), (24, 12)), translate, "cosine", "max", "momentum", 0.1),
    "density": Model(teacher, ((8, 24), (24, 2)), fit_gaussian, "nll", "min", "adam", 0.01),
    "bottleneck": Model(views, ((12, 20), (20, 6), (6, 20), (20, 12)), reconstruct, "mse", "min", "adam", 0.01),
    "tagger": Model(intervals, ((16, 24), (24, 16)), tag, "accuracy", "max", "momentum", 0.3),
    "sines": Model(spirals, ((2, 24), (24, 3)), classify_with_sines, "top1", "max", "lion", 0.005),
    "huber": Model(teacher, ((8, 16), (16, 16), (16, 1)), regress_robustly, "mae", "min", "lion", 0.003),
}
# New pairings of data, network and optimiser, first run after the stopping rules were fixed. Do not tune on these.
TEST_MODELS = {
    "gated-letters": Model(text, ((54, 32), (16, 27)), classify_gated, "top1", "max", "momentum", 0.1),
    "residual-spirals": Model(spirals, ((2, 16), (16, 16), (16, 3)), classify_residual, "error", "min", "adam", 0.01),
    "wave-bottleneck": Model(waves, ((16, 16), (16, 3), (3, 16), (16, 16)), reconstruct, "mse", "min", "lion", 0.003),
    "view-regression": Model(views, ((12, 32), (32, 12)), regress_robustly, "mae", "min", "adam", 0.01),
    "mask-denoiser": Model(intervals, ((16, 32), (32, 16)), denoise, "psnr", "max", "momentum", 0.1),
    "cluster-sines": Model(clusters, ((12, 16), (16, 10)), classify_with_sines, "top1", "max", "adam", 0.01),
}


def direction(optimizer: str, gradient: Tensor, mean: Tensor, square: Tensor, step: int) -> Tensor:
    """Updates the running moments in place."""
    if optimizer == "momentum":
        return mean.mul_(0.9).add_(gradient)
    if optimizer == "lion":
        sign = mean.lerp(gradient, 0.1).sign()
        mean.lerp_(gradient, 0.01)
        return sign
    mean.lerp_(gradient, 0.1)
    square.lerp_(gradient.square(), 0.001)
    return mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)


def train(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Losses and metrics, by learning rate, warm-up, seed and time."""
    torch.manual_seed(0)
    x, y = model.data()
    axes = LR_FACTORS, WARMUPS, range(SEEDS + REFERENCE_SEEDS)
    factor, warmup, _ = torch.tensor(list(itertools.product(*axes))).T
    runs, warmup = len(factor), warmup * EVALUATE_EVERY
    weights = [(torch.randn(runs, i + 1, o) / math.sqrt(i)).requires_grad_() for i, o in model.layers]
    moments = [(torch.zeros_like(weight), torch.zeros_like(weight)) for weight in weights]
    held_out = torch.arange(VALIDATION).expand(runs, -1)
    losses, metrics = [], []
    for step in range(1, STEPS + 1):
        batch = torch.randint(VALIDATION, len(x), (runs, BATCH))
        loss, _ = model.forward(weights, x[batch], y[batch])
        gradients = torch.autograd.grad(loss.sum(), weights)
        cosine = (1 + torch.cos(math.pi * (step - 1 - warmup) / (STEPS - warmup))) / 2
        lr = model.lr * factor * torch.where(step <= warmup, step / warmup, cosine)
        with torch.no_grad():
            for weight, gradient, state in zip(weights, gradients, moments, strict=True):
                weight.sub_(lr[:, None, None] * direction(model.optimizer, gradient, *state, step))
            if step % LOG_EVERY == 0:
                losses.append(loss.detach())
            if step % EVALUATE_EVERY == 0:
                metrics.append(model.forward(weights, x[held_out], y[held_out])[1])
    shape = (*map(len, axes), -1)
    return torch.stack(losses, 1).numpy().reshape(shape), torch.stack(metrics, 1).numpy().reshape(shape)


def save(model: Model, path: Path) -> None:
    loss, metric = train(model)
    lrs = [float(f"{factor * model.lr:.4g}") for factor in LR_FACTORS]
    about = {"ops": [], "white": [], "black": [], "lrs": lrs, "metric": model.metric, "mode": model.mode}
    trials = np.s_[None, None, :, :, :SEEDS]
    zeros = np.zeros_like(loss[trials], dtype=np.int8)
    np.savez_compressed(
        path,
        loss=loss[trials],
        metric=metric[trials],
        overflows=zeros,
        log2_scale=zeros,
        reference_loss=loss[:, :, SEEDS:],
        reference_metric=metric[:, :, SEEDS:],
        meta=json.dumps(about),
    )


def main() -> None:
    torch.set_flush_denormal(True)
    for part, models in (("tuning", MODELS), ("test", TEST_MODELS)):
        (SMALL_MODELS / part).mkdir(parents=True, exist_ok=True)
        for name, model in models.items():
            if not (path := SMALL_MODELS / part / f"{name}.npz").exists():
                save(model, path)
                print(path, flush=True)


if __name__ == "__main__":
    main()
