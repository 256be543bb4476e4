"""The script that `autotune doctor --self-test` trains. A copy of it is run, so it imports nothing of the kit.

Its argument is `reference` (on the CPU), `sound`, `faulty` (one line overflows in fp16) or `arithmetic`.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

UPDATES = 12


def find_device() -> str:
    with suppress(ModuleNotFoundError):
        if import_module("torch_npu").npu.is_available():
            return "npu"
    return "cuda" if torch.cuda.is_available() else "cpu"


def assumptions(device: str) -> dict[str, bool]:
    """Tests what the emulator takes a chip to do. Only an Ascend chip, real or emulated, is tested."""
    chip = vars(torch).get("emulated_chip")
    if device != "npu" and not chip:
        return {}
    npu: Any = vars(torch).get("npu")
    ones = torch.ones(16, 16, device=device)

    def mean(value: float, product: Any = torch.mm, count: int = 16) -> float:
        return float(product(ones * value, ones * (torch.arange(16, device=device) < count)[:, None]).max()) / count

    def convolve(x: Any, weight: Any) -> Any:
        return functional.conv2d(x[..., None, None], weight.T[..., None, None])

    def overflowed() -> bool:
        return bool(chip.check_overflow() if chip else npu.utils.npu_check_overflow(ones))

    fine, finer, half = 1 + 2.0**-11, 1 + 2.0**-13, ones[0, 0].half()
    if mean(2.0**-40):
        gelu_gap = functional.gelu(2 * ones).cpu() - functional.gelu(2 * torch.ones(1), approximate="tanh")
        return {
            "this chip multiplies matrices in true fp32, as a 910B does": mean(finer) == finer,
            "a convolution keeps 11 bits of fp32": (mean(fine, convolve), mean(finer, convolve)) == (fine, 1),
            "an overflow gives infinity": float((12 * half).exp()) == float("inf"),
            "GELU has the tanh form": float(gelu_gap.abs().max()) < 1e-5,
        }
    overflowed()
    return {
        "this chip multiplies in fp16, as a first-generation 910 does": mean(finer) == 1,
        "ties round to even": (mean(fine), mean(1 + 3 * 2.0**-11)) == (1, 1 + 2.0**-9),
        "a matmul sums in fp32, and its result is not rounded": mean(1 + 2.0**-10, count=3) == 1 + 2.0**-10,
        "a convolution's result is rounded to fp16": mean(1 + 2.0**-10, convolve, 3) != 1 + 2.0**-10,
        "subnormal numbers are kept": mean(2.0**-24) == 2.0**-24,
        "an underflow does not set the flag": float(half / 4096 / 4096 / 4096) == 0 and not overflowed(),
        "an overflow saturates, and sets the flag": float((12 * half).exp()) == 65504 and overflowed(),
        "NaN becomes 0, and sets the flag": float((-half).sqrt()) == 0 and overflowed(),
        "fp32 saturates too": float((100 * ones[0, 0]).exp()) == torch.finfo(torch.float32).max,
    }


def train(device: str, is_faulty: bool) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 16)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(UPDATES):
        x = torch.randn(64, 16).to(device)
        output = model(x)
        if is_faulty:
            output = output + (14 + output).half().exp().log().float() - 14
        optimizer.zero_grad()
        torch.autograd.backward(functional.mse_loss(output, x))
        optimizer.step()


if __name__ == "__main__":
    device = "cpu" if sys.argv[1] == "reference" else find_device()
    if sys.argv[1] == "arithmetic":
        with Path(os.environ["AUTOTUNE_EVENTS"]).open("a") as events:
            print(json.dumps({"device": device, "assumptions": assumptions(device)}), file=events)
    train(device, is_faulty=sys.argv[1] == "faulty")
