"""Models that others wrote twice: timm's and transformers' against mindcv's, under one plain training loop.

python -m benchmarks.compare.public [--mindcv CHECKOUT] [NAME...]

Needs timm, and mindcv either installed or as a checkout. Nothing is downloaded: all weights are random.
"""

import argparse
import sys
from contextlib import closing
from functools import partial

import mindspore as ms
import numpy as np
import torch

from benchmarks.compare.in_process import Comparing

CLASSES, SAMPLES = 10, 2
# mindcv's name, then the reference's library and name, and the size of an image.
PAIRS = {
    "resnet18": ("timm", "resnet18", 64),
    "convnext_tiny": ("transformers", "ConvNext", 64),
    "mobilenet_v2_100": ("timm", "mobilenetv2_100", 64),
    "densenet121": ("timm", "densenet121", 64),
    "efficientnet_b0": ("timm", "efficientnet_b0", 64),
    "vit_b_32_224": ("timm", "vit_base_patch32_224", 224),
}


def batches(seed, size, samples):
    random = np.random.default_rng(seed)
    for _ in range(3):
        yield random.normal(size=(samples, 3, size, size)).astype(np.float32), random.integers(0, CLASSES, samples)


def reference(library, name, size, samples=SAMPLES):
    torch.manual_seed(0)
    if library == "timm":
        import timm

        model = timm.create_model(name, num_classes=CLASSES)
    else:
        import transformers

        config = getattr(transformers, f"{name}Config")(num_labels=CLASSES)
        model = transformers.AutoModelForImageClassification.from_config(config)
    optimizer = torch.optim.SGD(model.train().parameters(), 0.1, momentum=0.9)
    for x, y in batches(0, size, samples):
        output = model(torch.from_numpy(x))
        torch.nn.functional.cross_entropy(getattr(output, "logits", output), torch.from_numpy(y)).backward()
        optimizer.step()
        optimizer.zero_grad()


def port(name, size, samples=SAMPLES):
    import mindcv.models

    ms.set_seed(0)
    net = mindcv.models.create_model(name, num_classes=CLASSES)
    optimizer = ms.nn.Momentum(net.trainable_params(), 0.1, 0.9)
    step = ms.nn.TrainOneStepCell(ms.nn.WithLossCell(net, ms.nn.CrossEntropyLoss()), optimizer).set_train()
    for x, y in batches(1, size, samples):
        step(ms.Tensor(x), ms.Tensor(y, ms.int32))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mindcv", help="a checkout of mindspore-lab/mindcv, or a folder that it is installed in")
    parser.add_argument("names", nargs="*", default=PAIRS)
    options = parser.parse_args()
    sys.path[:0] = filter(None, [options.mindcv])
    with closing(Comparing()) as comparing:
        for name in options.names:
            recording = comparing.record(partial(reference, *PAIRS[name]))
            found = comparing.compare(recording, partial(port, name, PAIRS[name][2]))
            recording.unlink()
            print(f"{' '.join(PAIRS[name][:2])} against {name}", *found.lines(), sep="\n    ", flush=True)


if __name__ == "__main__":
    main()
