"""Probes architectures of mindcv that train well at O2, on which any suspect is a false alarm.

    PYTHONPATH=MINDCV python -m benchmarks.probe.sound_mindcv [NAME ...]

MINDCV is a checkout of mindspore-lab/mindcv. Each model takes two steps on random images.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import mindcv
import mindspore as ms
import numpy as np
from autotune_kit._watch import mindspore as hooks
from autotune_kit._watch.request import Request
from autotune_kit._watch.run import Run
from mindspore import nn

NAMES = ("mobilenet_v1_025", "resnet18", "squeezenet1_1", "shufflenet_v2_x0_5", "regnet_x_200mf")
BATCH, PIXELS, CLASSES, SCALE, STEPS = 8, 64, 10, 128.0, 2


def train(name: str) -> None:
    ms.set_seed(0)
    network = mindcv.create_model(name, num_classes=CLASSES)
    optimizer = nn.Momentum(network.trainable_params(), 0.001, 0.9, loss_scale=SCALE)
    manager = ms.amp.FixedLossScaleManager(SCALE, drop_overflow_update=False)
    step = ms.amp.build_train_network(network, optimizer, nn.CrossEntropyLoss(), "O2", loss_scale_manager=manager)
    for _ in range(STEPS):
        images, labels = np.random.randn(BATCH, 3, PIXELS, PIXELS), np.random.randint(CLASSES, size=BATCH)
        step(ms.Tensor(images, ms.float32), ms.Tensor(labels, ms.int32))


def probe(name: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        events = Path(folder) / "events.jsonl"
        os.environ["AUTOTUNE_EVENTS"] = str(events)
        run = Run(Request(mode="probe"))
        hooks.install(run)
        train(name)
        run.remove_hooks()
        return [line["probe"] for line in map(json.loads, events.read_text().splitlines()) if "probe" in line][-1]


def main(*names: str) -> None:
    ms.runtime.launch_blocking()
    print("| Model | Modules | Suspects | Needed scale |\n| --- | --- | --- | --- |")
    for name in names or NAMES:
        found = probe(name)
        suspects = found["failure"] or "; ".join(f"{each['module']}: {each['evidence']}" for each in found["suspects"])
        print(f"| {name} | {len(found['modules'])} | {suspects or 'none'} | {found['needed_scale']} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
