"""False alarms of the check of kernels, on the samples with which PyTorch tests its own operators.

    python -m benchmarks.probe.operators DEVICE [--samples N] [--jobs N] [NAME...]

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
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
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
    import_module("torch_npu" if args.device == "npu" else "torch")
    warnings.simplefilter("ignore")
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
    torch.ones(1, device=args.device).cpu()  # It raises if the context is spoilt.
    return counts


def sweep_all(names, args, folder):
    """An operator may abort its process or spoil the device's context, so a new process takes over after a failure."""
    counts, pool = Counter(), None
    for index, name in names:
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            counts += pool.submit(sweep, index, args, folder).result()
        except RuntimeError as error:
            print(f"{name}: aborted: {error!r:.100}", flush=True)
            pool = pool.shutdown()
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_intermixed_args()
    chosen = [(i, each.name) for i, each in enumerate(all_operators()) if each.name in args.names or not args.names]
    os.environ["AUTOTUNE_EVENTS"], folder = os.devnull, tempfile.mkdtemp(prefix="autotune-kernels-")
    with ThreadPoolExecutor(args.jobs) as threads:
        shares = [chosen[first :: args.jobs] for first in range(args.jobs)]
        print(dict(sum(threads.map(partial(sweep_all, args=args, folder=folder), shares), Counter())))


if __name__ == "__main__":
    main()
