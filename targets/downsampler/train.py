"""Trains the down-sampler: `python train.py --config config.yaml`."""

import argparse
from pathlib import Path

import autotune_kit
import mindspore as ms
import numpy as np
import yaml
from autotune_kit.mindspore import configure_ascend, prepare
from mindspore import nn
from model import MARGIN, Reconstruction
from photos import load_crops

EVALUATE_EVERY = 50


def train(config: dict) -> None:
    ms.set_seed(config["seed"])
    steps, size = config["steps"], config["crop"]
    crops, validation = load_crops(size + 2 * MARGIN, training=2048, validation=192)
    network = Reconstruction(config["channels"])
    judge = Reconstruction(config["channels"])  # never converted, so that every recipe is scored in fp32

    rates = nn.cosine_decay_lr(0.0, float(config["lr"]), steps, step_per_epoch=1, decay_epoch=steps)
    optimizer = nn.Adam(network.trainable_params(), rates, beta1=0.7, beta2=0.99)
    knobs = {
        name: config[name]
        for name in ("amp_level", "fp32_ops", "loss_scale", "loss_scale_start", "warmup", "clip_norm")
    }
    training = prepare(network, optimizer, **knobs, steps=steps, report_every=1)

    batches = np.random.default_rng(config["seed"]).integers(len(crops), size=(steps, config["batch_size"]))
    for step, batch in enumerate(batches, start=1):
        loss = training.step(ms.Tensor(crops[batch]))
        print(f"step {step}/{steps} loss {float(loss):.5f}", flush=True)
        if step % EVALUATE_EVERY == 0 or step == steps:
            ms.load_param_into_net(judge, network.parameters_dict())
            similarity = 1 - float(judge(ms.Tensor(validation)))
            print(f"step {step}/{steps} ms_ssim {similarity:.5f}", flush=True)
            autotune_kit.report(step=step, metric=similarity)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=Path(__file__).with_name("config.yaml"))
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as amp_level=O0 or device=Ascend")
    arguments = parser.parse_args()
    config = yaml.safe_load(arguments.config.read_bytes())
    for key, _, value in (override.partition("=") for override in arguments.overrides):
        if key not in config:
            parser.error(f"the config has no key {key!r}")
        config[key] = yaml.safe_load(value)

    ms.set_device(config["device"])
    configure_ascend()
    if config["device"] == "CPU":  # handing such small operators to other threads costs more than they do
        ms.runtime.launch_blocking()
        ms.device_context.cpu.op_tuning.threads_num(1)
    train(config)


if __name__ == "__main__":
    main()
