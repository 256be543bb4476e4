"""False alarms of the check of kernels, on the samples with which PyTorch tests its own operators.

    python -m benchmarks.probe.operators DEVICE [--samples N] [NAME...]

DEVICE is `cuda`, or `npu` with torch_npu or the tests' stand-in for it. Every suspect on a sound device is false.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import unittest
import warnings
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace

import torch
from autotune_kit._probe.torch import TorchProbe
from torch.utils._pytree import tree_leaves, tree_map


def all_operators():
    sys.modules.setdefault("expecttest", SimpleNamespace(TestCase=unittest.TestCase))  # Only PyTorch's tests use it.
    return import_module("torch.testing._internal.common_methods_invocations").op_db


def moved(x, device):
    if isinstance(x, torch.Tensor):
        return x.detach().to(device).requires_grad_(x.requires_grad)
    return device if isinstance(x, str | torch.device) and str(x) == "cpu" else x


def probed(operator, sample, device, folder):
    args, kwargs = tree_map(lambda x: moved(x, device), ((sample.input, *sample.args), sample.kwargs))
    probe = TorchProbe(options={"folder": folder})
    try:
        for output in [x for x in tree_leaves(operator(*args, **kwargs)) if getattr(x, "requires_grad", False)][:1]:
            output.backward(torch.randn_like(output))
    finally:
        probe.close()
    probe._findings.end_step(1)
    return probe._findings.event(**probe._facts)


def sweep(index, args, folder):
    """Prints each suspect and gap, and returns the counts."""
    operator, counts, texts = all_operators()[index], Counter(), []
    for dtype in {torch.float32, torch.bfloat16} & set(operator.supported_dtypes("cpu")):
        samples = list(operator.sample_inputs("cpu", dtype, requires_grad=operator.supports_autograd))
        for sample in samples[:: -max(1, len(samples) // args.samples)][: args.samples]:
            with suppress(RuntimeError, TypeError, AssertionError, ValueError):  # The device lacks the operator.
                event = probed(operator, sample, args.device, folder)
                wrong = [each["evidence"] for each in event["ranking"] if each.get("error") is not None]
                gaps = [each for each in event["unchecked"] if each.startswith("the kernel")]
                counts.update(samples=1, kernels=event["kernels"], blamed=bool(wrong), unchecked=bool(gaps))
                texts += filter(None, [*wrong, *gaps, event.get("failure")])
    for text in dict.fromkeys(texts):
        print(f"{operator.name}: {text}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=2)
    args, counts = parser.parse_intermixed_args(), Counter()
    chosen = {i: each.name for i, each in enumerate(all_operators()) if each.name in args.names or not args.names}
    import_module("torch_npu" if args.device == "npu" else "torch")
    import_module("torch._dynamo")  # Each process would import it again.
    warnings.simplefilter("ignore")
    os.environ["AUTOTUNE_EVENTS"], folder = os.devnull, tempfile.mkdtemp(prefix="autotune-kernels-")
    for index, name in chosen.items():
        if args.device == "cuda":
            counts += sweep(index, args, folder)
            continue
        try:  # With a device that is written in Python, an exception in the backward pass aborts the process.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                counts += pool.submit(sweep, index, args, folder).result()
        except BrokenProcessPool:
            print(f"{name}: aborted", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
