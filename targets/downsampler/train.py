"""Trains the down-sampler, as it was ported to Ascend: the GPU's settings, at O2 with a dynamic loss scale."""

import argparse

import mindspore as ms
import numpy as np
from mindspore import amp, nn, ops
from model import MARGIN, Reconstruction
from photos import load_crops

CHANNELS, CROP, BATCH = 8, 20, 16
PEAK_RATE, WARMUP, CLIP_NORM = 0.08, 25, 0.2


def train(steps: int, amp_level: str) -> None:
    crops, validation = load_crops(CROP + 2 * MARGIN, training=2048, validation=192)
    network = amp.auto_mixed_precision(Reconstruction(CHANNELS), amp_level)
    done = np.arange(steps)
    rates = PEAK_RATE * np.minimum((done + 1) / WARMUP, 1) * (1 + np.cos(np.pi * done / steps)) / 2
    optimizer = nn.Adam(network.trainable_params(), rates.tolist(), beta1=0.7, beta2=0.99)
    scaler = amp.DynamicLossScaler(1024, 2, 1000)

    def scaled_loss(batch: ms.Tensor) -> ms.Tensor:
        return scaler.scale(network(batch))

    gradient = ms.value_and_grad(scaled_loss, None, optimizer.parameters)

    @ms.jit
    def train_step(batch: ms.Tensor) -> ms.Tensor:
        loss, gradients = gradient(batch)
        loss, gradients = scaler.unscale(loss), scaler.unscale(gradients)
        is_finite = amp.all_finite(gradients)
        if is_finite:
            optimizer(ops.clip_by_global_norm(gradients, CLIP_NORM))
        scaler.adjust(is_finite)
        return loss

    for step, batch in enumerate(np.random.default_rng(0).integers(len(crops), size=(steps, BATCH)), start=1):
        print(f"step {step}/{steps} loss {float(train_step(ms.Tensor(crops[batch]))):.5f}", flush=True)

    judge = Reconstruction(CHANNELS)  # in fp32
    ms.load_param_into_net(judge, network.parameters_dict())
    print(f"step {steps}/{steps} ms_ssim {1 - float(judge(ms.Tensor(validation))):.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="CPU", choices=["CPU", "Ascend"])
    parser.add_argument("--amp-level", default="O2")
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--seed", type=int, default=2)
    arguments = parser.parse_args()

    ms.set_device(arguments.device)
    if arguments.device == "CPU":  # handing such small operators to other threads costs more than they do
        ms.runtime.launch_blocking()
        ms.device_context.cpu.op_tuning.threads_num(1)
    ms.set_seed(arguments.seed)
    train(arguments.steps, arguments.amp_level)


if __name__ == "__main__":
    main()
