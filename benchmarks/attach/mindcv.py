"""A whole study of upstream mindcv's `train.py`: `python -m benchmarks.attach.mindcv MINDCV FASHION_MNIST`

MINDCV is a checkout of mindspore-lab/mindcv. FASHION_MNIST holds that data set's four `.gz` files (Zalando Research,
MIT licence), as Debian's `dataset-fashion-mnist` installs them. The config was chosen to fail: at its fixed scale the
gradients overflow. The reference is the same config at O0.
"""

import argparse
import gzip
import shlex
import shutil
import tempfile
from pathlib import Path

from benchmarks.attach.study import HEADER, row, run
from benchmarks.attach.table import SCRIPTS

IMAGES = {"train": 4096, "t10k": 512}
LAYOUTS = {"images-idx3": (16, 28 * 28), "labels-idx1": (8, 1)}  # the bytes of a file's header, and of each item


def write_first_images(source, folder):
    folder.mkdir()
    for split, count in IMAGES.items():
        for kind, (header, item) in LAYOUTS.items():
            with gzip.open(source / f"{split}-{kind}-ubyte.gz") as file:
                data = bytearray(file.read(header + count * item))
            data[4:8] = count.to_bytes(4, "big")
            (folder / f"{split}-{kind}-ubyte").write_bytes(data)


def study(checkout, data, folder):
    write_first_images(data, folder / "data")
    shutil.copy(SCRIPTS / "sleeping_summary.py", folder)
    shutil.copy(SCRIPTS / "mindcv.yaml", folder / "config.yaml")
    command = shlex.join(["python", "sleeping_summary.py", str(checkout / "train.py"), "-c"])
    run(shlex.split(f"{command} config.yaml --amp_level O0 --loss_scale 1"), folder / "reference.log")
    target = {
        "reference": {"metric": "Top_1_Accuracy", "mode": "max", "log": "reference.log", "tolerance": 15},
        "trial": {"command": f"{command} {{config}}", "config": "config.yaml", "stack": "mindcv", "attach": True},
    }
    return row("mindcv, MobileNetV1", folder, f"{command} config.yaml", None, target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mindcv", type=Path)
    parser.add_argument("fashion_mnist", type=Path)
    parser.add_argument("--out", type=Path, help="keep the study here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.out or Path(scratch)).resolve() / "mindcv"
        folder.mkdir(parents=True)
        print(HEADER, study(arguments.mindcv.resolve(), arguments.fashion_mnist, folder), sep="\n")


if __name__ == "__main__":
    main()
