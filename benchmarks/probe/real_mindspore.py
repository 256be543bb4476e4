"""Probes real MindSpore trainers, unedited. They train well, so any suspect is a false alarm.

    python -m benchmarks.probe.real_mindspore MINDCV MODELS [NAME ...]

MINDCV is a checkout of mindspore-lab/mindcv, and MODELS one of mindspore-ai/models. The data are made up. On a CPU the
ModelZoo scripts choose fp32, so they are asked what fp16 would do.
"""

import json
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SCRIPTS = Path(__file__).resolve().parents[1] / "attach/scripts"
MINDCV = (
    f"{SCRIPTS}/sleeping_summary.py {{mindcv}}/train.py -c {SCRIPTS}/mindcv.yaml --data_dir mnist/train "
    "--batch_size 16 --num_samples 256 --loss_scale 128 --model"
)
ON_CPU = "--device_target CPU --data_path"
COMMANDS = {
    "mindcv-mobilenet": f"{MINDCV} mobilenet_v1_025",
    "mindcv-shufflenet": f"{MINDCV} shufflenet_v2_x0_5 --mode 1",
    "mindcv-squeezenet": f"{MINDCV} squeezenet1_1",
    "lenet": f"{{models}}/research/cv/lenet/train.py {ON_CPU} mnist --ckpt_path out",
    "textcnn": f"{{models}}/research/nlp/textcnn/train.py {ON_CPU} reviews --batch_size 8 --output_path out "
    "--config_path {models}/research/nlp/textcnn/mr_config_cpu.yaml",
    "squeezenet": f"{{models}}/research/cv/squeezenet/train.py {ON_CPU} cifar --batch_size 2 --output_path out "
    "--config_path {models}/research/cv/squeezenet/squeezenet_cifar10_config.yaml --net_name squeezenet",
}


def write_data(folder):
    """Each class is a coarse pattern under noise, or a choice of words."""
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=512).astype(np.uint8)
    patterns = rng.integers(160, size=(10, 3, 8, 8)).repeat(4, 2).repeat(4, 3)
    images = (patterns[labels] + rng.integers(96, size=(512, 3, 32, 32))).astype(np.uint8)
    for name in ("mnist/train", "cifar", "reviews"):
        (folder / name).mkdir(parents=True)
    for split in ("train", "t10k"):
        pixels = struct.pack(">4I", 2051, 512, 28, 28) + images[:, 0, :28, :28].tobytes()
        (folder / f"mnist/train/{split}-images-idx3-ubyte").write_bytes(pixels)
        (folder / f"mnist/train/{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 2049, 512) + labels.tobytes()
        )
    (folder / "cifar/data_batch_1.bin").write_bytes(
        np.tile(np.c_[labels, images.reshape(512, -1)], (20, 1))[:10000].tobytes()
    )
    for feeling, letters in (("neg", "abcdef"), ("pos", "defghi")):
        lines = (" ".join(map("".join, rng.choice(list(letters), (20, 2)))) for _ in range(100))
        (folder / f"reviews/rt-polarity.{feeling}").write_text("\n".join(lines))


def main(mindcv, models, *names):
    print("| Trainer | Exit | Suspects | Gradient error | Seconds |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        for name in names or COMMANDS:
            command = COMMANDS[name].format(mindcv=Path(mindcv).resolve(), models=Path(models).resolve()).split()
            began = time.monotonic()
            probe = ["autotune", "probe", "--json", "--", sys.executable, *command]
            done = subprocess.run(probe, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode not in (0, 1):
                sys.exit(done.stderr[-3000:])
            found = json.loads(done.stdout)
            suspects = "; ".join(f"{each['line']}: {each['evidence']}" for each in found["suspects"])
            said = suspects or found["loss_scale_evidence"] or "; ".join(found["unchecked"]) or "none"
            row = [name, done.returncode, said, f"{found['gradient_error']:.1%}", f"{time.monotonic() - began:.0f}"]
            print("", *row, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
