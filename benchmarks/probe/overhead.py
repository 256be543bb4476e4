"""What reporting and probing cost, in CPU time on one thread: `python -m benchmarks.probe.overhead`"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import autotune_kit
import mindspore as ms
import numpy as np
import torch
from autotune_kit import mindspore as mindspore_kit
from autotune_kit import torch as torch_kit
from autotune_kit._settings import FIRST_STEPS

STEP_SECONDS = 0.05
DEPTH, WIDTH = 12, 64


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    start = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - start) / repeats


def torch_step(batch: int) -> Callable[[], object]:
    nn = torch.nn
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Tanh()) for _ in range(DEPTH))
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    training = torch_kit.prepare(model, optimizer, nn.MSELoss(), amp_level="O2", loss_scale=128)
    return partial(training.step, *torch.randn(2, batch, WIDTH))


def mindspore_step(batch: int) -> Callable[[], object]:
    nn = ms.nn
    blocks = [nn.SequentialCell(nn.Dense(WIDTH, WIDTH), nn.LayerNorm((WIDTH,)), nn.Tanh()) for _ in range(DEPTH)]
    network = nn.SequentialCell(blocks)
    optimizer = nn.SGD(network.trainable_params(), 0.01)
    training = mindspore_kit.prepare(network, optimizer, nn.MSELoss(), amp_level="O2", loss_scale=128)
    return partial(training.step, *(ms.Tensor(part, ms.float32) for part in np.random.randn(2, batch, WIDTH)))


def main() -> None:
    torch.set_num_threads(1)
    ms.runtime.launch_blocking()
    ms.device_context.cpu.op_tuning.threads_num(1)
    os.environ["AUTOTUNE_PROBE"] = "1"
    print("| Framework | Batch | One report | Of a 50 ms step | Ordinary step | Probed step | Ratio |")
    print("|" + " --- |" * 7)
    frameworks = [
        ("PyTorch", torch.tensor, torch_step, 512),
        ("PyTorch", torch.tensor, torch_step, 16),  # so small that Python's own time is most of a step
        ("MindSpore", ms.Tensor, mindspore_step, 4),
    ]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AUTOTUNE_EVENTS"] = str(Path(folder) / "events.jsonl")
        for name, tensor, build, batch in frameworks:
            values = {"loss": tensor(0.5), "overflows": tensor(0), "loss_scale": tensor(128.0)}
            report = seconds(partial(autotune_kit.report, step=1, **values), repeats=2000)
            step = build(batch)
            times = [seconds(step) for _ in range(15)]
            probed = statistics.median([*times[1:FIRST_STEPS], times[7]])  # the first step also builds kernels
            ordinary = statistics.median(times[8:])
            print(
                f"| {name} | {batch} | {report * 1e6:.0f} µs | {report / STEP_SECONDS:.2%} "
                f"| {ordinary * 1e3:.0f} ms | {probed * 1e3:.0f} ms | {probed / ordinary:.1f} |"
            )


if __name__ == "__main__":
    main()
