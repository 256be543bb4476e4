"""One PyTorch training, and other ways to write its step. Most compute the same; those in `MISTAKES` do not."""

import io
from functools import partial

import torch
from torch.nn.functional import cross_entropy


def plain(model, optimizer, x, y):
    cross_entropy(model(x), y).backward()
    optimizer.step()


def train(step=plain, *, decays=True):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(80, 4), torch.arange(80) % 3), 8)
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            step(model, optimizer, x, y)
        if decays:
            scheduler.step()


def closure(model, optimizer, x, y):
    optimizer.step(closure=lambda: cross_entropy(model(x), y).backward())


def listed_losses(model, optimizer, x, y):
    loss = cross_entropy(model(x), y)
    torch.autograd.backward([loss / 4, loss * 0.75])
    optimizer.step()


def mean_by_gradient(model, optimizer, x, y, share=1 / 8):
    losses = cross_entropy(model(x), y, reduction="none")
    losses.backward(torch.full_like(losses, share))
    optimizer.step()


def summed_in_place(model, optimizer, x, y, weight=1):
    logits, total, parts = model(x), torch.tensor(0.0), torch.zeros(2)
    parts[0] = cross_entropy(logits, y)
    total += weight * parts.sum()
    total.backward()
    optimizer.step()


def saved_in_the_step(model, optimizer, x, y):
    loss = cross_entropy(model(x), y)
    torch.save(model.state_dict(), io.BytesIO())
    loss.backward()
    optimizer.step()


def traced_first(model, optimizer, x, y):
    torch.jit.trace(model, x)
    plain(model, optimizer, x, y)


def only_the_head(model, optimizer, x, y):
    cross_entropy(model(x), y).backward(inputs=list(model[2].parameters()))
    optimizer.step()


def two_passes(model, optimizer, x, y):
    loss = cross_entropy(model(x), y) / 2
    loss.backward(retain_graph=True)
    loss.backward()
    optimizer.step()


def with_a_second_model():
    other = torch.nn.Linear(4, 1)
    other_optimizer = torch.optim.SGD(other.parameters(), 0.1)

    def step(model, optimizer, x, y):
        plain(model, optimizer, x, y)
        other(x).mean().backward()
        other_optimizer.step()

    train(step)


def cleared_too_soon(model, optimizer, x, y, set_to_none):
    cross_entropy(model(x), y).backward()
    optimizer.zero_grad(set_to_none)
    optimizer.step()


def never_updated(model, optimizer, x, y):
    cross_entropy(model(x), y).backward()


ALIKE = (closure, listed_losses, mean_by_gradient, summed_in_place, saved_in_the_step, traced_first)
MISTAKES = {
    "a sum by its gradient": (partial(train, partial(mean_by_gradient, share=1)), "loss"),
    "another weight in a sum": (partial(train, partial(summed_in_place, weight=3)), "loss"),
    "only the head": (partial(train, only_the_head), "update"),
    "no update": (partial(train, never_updated), "update"),
    "no step of the scheduler": (partial(train, decays=False), "schedule"),
}
