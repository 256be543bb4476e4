"""False alarms of the check of kernels, on the samples with which PyTorch tests its own operators.

    python -m benchmarks.probe.operators DEVICE [--samples N] [NAME...]

DEVICE is `cuda`, or `npu` with torch_npu or the tests' stand-in for it. Every suspect on a sound device is false.
"""

import argparse
import os
import sys
import tempfile
import unittest
import warnings
from collections import Counter
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace

import torch
from autotune_kit._probe.torch import TorchProbe
from torch.utils._pytree import tree_leaves, tree_map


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=2)
    args, counts, gaps = parser.parse_intermixed_args(), Counter(), set()
    sys.modules.setdefault("expecttest", SimpleNamespace(TestCase=unittest.TestCase))  # Only PyTorch's tests use it.
    operators = import_module("torch.testing._internal.common_methods_invocations").op_db
    import_module("torch_npu" if args.device == "npu" else "torch")
    warnings.simplefilter("ignore")
    os.environ["AUTOTUNE_EVENTS"], folder = os.devnull, tempfile.mkdtemp(prefix="autotune-kernels-")
    for operator in (each for each in operators if each.name in args.names or not args.names):
        for dtype in {torch.float32, torch.bfloat16} & set(operator.supported_dtypes("cpu")):
            samples = list(operator.sample_inputs("cpu", dtype, requires_grad=operator.supports_autograd))
            for sample in samples[:: -max(1, len(samples) // args.samples)][: args.samples]:
                with suppress(RuntimeError, TypeError, AssertionError, ValueError):  # The device lacks the operator.
                    event = probed(operator, sample, args.device, folder)
                    wrong = [each["evidence"] for each in event["ranking"] if each.get("error") is not None]
                    counts.update(samples=1, kernels=event["kernels"], suspects=bool(wrong))
                    gaps.update(each for each in event["unchecked"] if each.startswith("the kernel"))
                    for text in filter(None, [*wrong, event.get("failure")]):
                        print(f"{operator.name}: {text}", flush=True)
    print(*sorted(gaps), dict(counts), sep="\n")


if __name__ == "__main__":
    main()
