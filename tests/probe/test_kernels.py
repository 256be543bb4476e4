"""The check of kernels, on the stand-in's card and on a GPU if there is one. `card_jobs.py` holds the jobs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from autotune.core.probe import probe_of

pytestmark = pytest.mark.xdist_group("kernels")

ROOT = Path(__file__).parents[2]
# By the planted fault: the operator, a part of the line, and a part of the evidence.
EXPECTED = {
    "a product drops its last tile": ("linear", "model[0](", "aten.mm.default, on bfloat16[24, 24], bfloat16[24, 8]"),
    "one element is never written": ("silu", "functional.silu", "1 of 100 compared elements"),
    "softmax is 5% off in half precision": ("softmax", "_softmax", "Its result is off by 5."),
    "a weight's gradient is mirrored": ("convolution", "conv(x)", "Its gradient is off"),
    "repeated indices are not summed": ("embedding", "table(", "Its gradient is off"),
    "a norm's gradient is 3% off": ("layer_norm", "norm(x)", "Its gradient is off by 3.00%"),
    "a strided operand is read as dense": ("tanh", "::2", "float32[4, 6, 12]"),
    "argmax is off by one": ("argmax", "x.argmax", "Its result is off"),
    "the update is half as large": ("addcdiv", "optimizer.step", "Its result is off by 5"),
    "large values give NaN": ("sigmoid", ".sigmoid()", "Its result is not finite"),
    "attention ignores its mask": ("npu_fusion_attention", "npu_fusion_attention", "Its result is off"),
    "RMS norm has its own epsilon": ("npu_rms_norm", "npu_rms_norm", "Its result is off"),
    "rotary pairs the wrong channels": ("npu_rotary_mul", "npu_rotary_mul", "Its result is off"),
    "SwiGLU passes no gradient": ("npu_swiglu", "npu_swiglu", "It passes no gradient"),
    "GELU's gradient is 20% off": ("npu_gelu", "npu_gelu", "Its gradient is off by 20."),
    "streams race": ("cumsum", "cumsum", "changes between two calls"),
    "no derivative": ("npu_add_rms_norm", "npu_add_rms_norm", "It passes no gradient"),
}


def run_jobs(folder, device, chip="", *names):
    paths = [str(ROOT / "tests/support/stand_ins"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"AUTOTUNE_EVENTS": str(folder / "events"), "STAND_IN_CHIP": chip, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "tests.probe.card_jobs", device, *names]
    printed = subprocess.run(command, cwd=ROOT, env=os.environ | env, stdout=subprocess.PIPE, check=True).stdout
    return {row["name"]: (probe_of(row["probe"]), row["is_unchanged"]) for row in map(json.loads, printed.splitlines())}


def assert_sound(results, count):
    sound = {name: result for name, result in results.items() if name.endswith(("float32", "float16"))}
    for name, (probe, is_unchanged) in sound.items():
        evidence = [each.evidence for each in probe.suspects if each.kind == "kernel"]
        assert (evidence, probe.unchecked, probe.failure) == ([], (), None), name
        assert is_unchanged and probe.kernels > 25, name
    assert len(sound) == count


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_jobs(tmp_path_factory.mktemp("kernels"), "npu", "910B")


@pytest.mark.parametrize("fault", EXPECTED)
def test_a_wrong_kernel_is_the_first_suspect(results, fault):
    (op, source, evidence), first = EXPECTED[fault], results[fault][0].suspects[0]
    assert (first.kind, first.op, first.pins[:2]) == ("kernel", op, (first.line, f"op:{op}"))
    assert source in first.source and evidence in first.evidence and first.error > 0


def test_the_saved_inputs_show_the_fault(results):
    (suspect,) = results["a strided operand is read as dense"][0].suspects
    saved = torch.load(suspect.inputs)
    x = saved["arguments"]["self"]
    assert (saved["operator"], x.shape, saved["strides"]) == ("aten.tanh.default", (4, 6, 12), {"self": (144, 24, 2)})


def test_an_operator_with_no_equivalent_is_unchecked(results):
    probe = results["no equivalent"][0]
    assert (probe.suspects, probe.unchecked) == ([], ("the kernel of npu_mish, which has no equivalent on the CPU",))


def test_kernels_that_only_differ_as_a_cards_do_are_sound(results):
    assert_sound(results, 11)


def test_a_gpus_attention_is_shadowed_by_its_equivalent(results):
    probe = results["flash in bfloat16"][0]
    assert (probe.suspects, 0.001 < probe.gradient_error < 0.02) == ([], True)


def test_the_first_generations_products_are_no_fault_of_a_kernel(tmp_path):
    assert_sound(run_jobs(tmp_path, "npu", "910A", "layers in float32", "rows in float32", "rows in float16"), 3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpus_kernels_are_sound(tmp_path):
    assert_sound(run_jobs(tmp_path, "cuda"), 15)
