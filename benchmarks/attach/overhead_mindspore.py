"""The CPU time that attach adds to a MindSpore step: `python -m benchmarks.attach.overhead_mindspore`

The model is one weight, so that the difference is not lost in the noise. With the script's own recipe it does not grow
with the model.
"""

import os
import tempfile
import time
from statistics import median

import mindspore as ms
from autotune_kit._watch import mindspore as hooks
from autotune_kit._watch.request import AttachRequest
from autotune_kit._watch.run import AttachedProcess
from mindspore import nn

STEPS = 200


def by_cell(network, optimizer):
    return nn.TrainOneStepCell(network, optimizer)


def by_loop(network, optimizer):
    gradient = ms.value_and_grad(network, None, optimizer.parameters)

    def step(x):
        loss, gradients = gradient(x)
        optimizer(gradients)
        return loss

    return step


def step_time(style, mode):
    ms.set_context(mode=mode)
    network, batch, times = nn.Dense(1, 1, has_bias=False), ms.Tensor([[1.0]]), []
    step = style(network, nn.SGD(network.trainable_params(), 0.1))
    for _ in range(STEPS):
        start = time.thread_time()
        float(step(batch))
        times.append(time.thread_time() - start)
    return median(times)


def main():
    ms.runtime.launch_blocking()
    cases = {
        "A training cell, in graph mode": (by_cell, ms.GRAPH_MODE),
        "A training cell, in PyNative mode": (by_cell, ms.PYNATIVE_MODE),
        "A `value_and_grad` loop": (by_loop, ms.PYNATIVE_MODE),
    }
    print("| Script | Added to a step | 2% of a step of |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AUTOTUNE_EVENTS"] = f"{folder}/events.jsonl"
        for name, case in cases.items():
            plain, run = step_time(*case), AttachedProcess(AttachRequest())
            hooks.install(run)
            added = step_time(*case) - plain
            run.remove_hooks()
            print(f"| {name} | {added * 1e3:.2f} ms | {added * 50e3:.0f} ms |", flush=True)


if __name__ == "__main__":
    main()
