"""The CPU time and the memory of a probed update, beside a plain one.

    python -m benchmarks.probe.cost [--layers 24] [--tokens 64] [--half-weights]

The model has the shape of Qwen2-0.5B. It trains under bf16 autocast with SGD, or wholly in bf16 with AdamW.
"""

import argparse
import os
import resource
import time

import torch
from autotune_kit._probe.torch import TorchProbe
from transformers import Qwen2Config, Qwen2ForCausalLM

from benchmarks.probe import quick_products  # noqa: F401

SHAPE = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--half-weights", action="store_true")
    args = parser.parse_args()
    model = Qwen2ForCausalLM(Qwen2Config(**SHAPE, num_hidden_layers=args.layers, tie_word_embeddings=True))
    model.to(torch.bfloat16 if args.half_weights else torch.float32)
    optimizer = (torch.optim.AdamW if args.half_weights else torch.optim.SGD)(model.parameters(), 1e-3)

    def update(probe=None):
        began, words = time.process_time(), torch.randint(1000, (1, args.tokens))
        with torch.autocast("cpu", torch.bfloat16, enabled=not args.half_weights):
            loss = model(words, labels=words).loss
        loss.backward()
        if probe:
            probe.before_update(optimizer)
        optimizer.step()
        if probe:
            probe.after_update(optimizer)
        optimizer.zero_grad()
        return time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    update()
    plain, plain_memory = update()
    os.environ["AUTOTUNE_EVENTS"] = os.devnull
    probe = TorchProbe()
    probed, memory = update(probe)
    assert probe._findings.gradient_error
    print(f"{model.num_parameters() / 1e6:.0f}M parameters: plain {plain:.1f} s and {plain_memory:.1f} GiB;")
    print(f"probed {probed:.1f} s and {memory:.1f} GiB, which is {probed / plain:.1f} plain updates")


if __name__ == "__main__":
    main()
