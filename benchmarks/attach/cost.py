"""What attach adds to a PyTorch step, and what a probed step costs: `python -m benchmarks.attach.cost`

Each figure is CPU time. The large model needs about 10 GB of memory.
"""

import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import torch
from autotune_kit._watch import torch as hooks
from autotune_kit._watch.request import Request
from autotune_kit._watch.run import Run

MODELS = {  # of the Qwen2 kind: layers, width, feed-forward width, vocabulary; then the batch's shape
    "Mostly weights": ((24, 896, 4864, 151936), (2, 64)),
    "Mostly activations": ((6, 128, 512, 256), (64, 256)),
}


@contextmanager
def attached(mode):
    run = Run(Request(mode=mode or "train"))
    with tempfile.NamedTemporaryFile() as events:
        os.environ["AUTOTUNE_EVENTS"] = events.name
        if mode:
            hooks.install(run)
        yield
        run.remove_hooks()


def step_times(model, loss_of, steps):
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-5), torch.amp.GradScaler("cpu", init_scale=256.0)
    times = []
    for _ in range(steps):
        start = time.process_time()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        times.append(time.process_time() - start)
    return times


def least_step_time(mode):
    """Of a model with next to no work, since the hooks cost the same for any."""
    with attached(mode):
        return min(step_times(torch.nn.Linear(2, 2), lambda model: model(torch.ones(2)).float().sum(), 300))


def second_step(name, mode):
    """The first has no optimizer state yet."""
    from transformers import Qwen2Config, Qwen2ForCausalLM

    (layers, width, inner, words), shape = MODELS[name]
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": words}
    config = Qwen2Config(**sizes, num_attention_heads=width // 64, num_key_value_heads=2, tie_word_embeddings=True)
    with attached(mode):
        model, tokens = Qwen2ForCausalLM(config), torch.randint(words, shape)
        seconds = step_times(model, lambda model: model(tokens, labels=tokens).loss, 2)[1]
    return model.num_parameters(), seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    rounds = [(least_step_time(None), least_step_time("train")) for _ in range(5)]
    plain, hooked = map(min, zip(*rounds, strict=True))
    print(f"Attach adds {(hooked - plain) * 1e6:.0f} µs to an update.\n")
    print("| Model | Parameters | Tokens | Step | Probed | Peak memory | Probed |\n|" + " --- |" * 7, flush=True)
    for name, (_, (rows, length)) in MODELS.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            (count, seconds, peak), (_, probed, probed_peak) = pool.map(second_step, [name] * 2, [None, "probe"])
        times, memory = f"{seconds:.1f} s | {probed:.1f} s", f"{peak:.1f} GB | {probed_peak:.1f} GB"
        print(f"| {name} | {count / 1e6:.0f}M | {rows * length} | {times} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
