"""Trains the classifier. It has no config and no flags: its settings come through autotune_kit."""

import importlib
import os

import autotune_kit
import torch
from autotune_kit.torch import configure_ascend, prepare
from model import Classifier, recordings

STEPS, BATCH = 60, 32


def train(device: str) -> float:
    seed = autotune_kit.get("seed", 0)
    torch.manual_seed(seed)
    data = torch.Generator().manual_seed(seed)
    model = Classifier().to(device)
    optimizer = torch.optim.Adam(model.parameters(), autotune_kit.get("lr", 0.006), foreach=True)
    training = prepare(
        model,
        optimizer,
        torch.nn.CrossEntropyLoss(),
        amp_level="O2",
        loss_scale=128,
        warmup=5,
        steps=STEPS,
        report_every=2,
    )
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * (1 - step / STEPS)
        training.step(*(tensor.to(device) for tensor in recordings(BATCH, data)))

    signals, faults = recordings(500, torch.Generator().manual_seed(2**40))
    with torch.no_grad(), training.precision():  # as it will be deployed
        accuracy = (model.eval()(signals.to(device)).argmax(-1).cpu() == faults).float().mean().item()
    autotune_kit.report(step=STEPS, metric=accuracy)
    return accuracy


if __name__ == "__main__":
    device = os.environ.get("DEVICE", "cpu")  # or cuda, or npu
    if device == "npu":
        importlib.import_module("torch_npu")
        configure_ascend()
    print(f"accuracy {train(device):.3f}")
