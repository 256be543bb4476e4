"""The two chips' arithmetic, and `cpu_ops`, which only an emulated chip can show on a CPU."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import autotune_kit
import mindspore as ms
import numpy as np
import pytest
from autotune_kit._apply.mindspore import cpu
from autotune_kit._apply.patcher import Patcher
from autotune_kit._emulate import mindspore as emulator
from mindspore import amp, nn, ops

from tests.kit.attach_mindspore.scripts import fragile, jit_loop, line, loop, model, scaler_loop

pytestmark = [pytest.mark.xdist_group("mindspore"), pytest.mark.filterwarnings("error:autotune_kit")]
A, B = "ascend910a", "ascend910b"


@pytest.fixture
def emulate(attached):
    patcher = Patcher()
    with patcher.undo:
        yield partial(emulator.install, patcher)


def convolve(x, weight):
    return ops.Conv2D(1, 1)(x, weight)


@pytest.mark.parametrize(
    ("chip", "product", "rounded", "small"),
    [
        (A, ops.matmul, 4100, 0),
        (A, ops.BatchMatMul(), 4100, 0),
        (A, convolve, 4100, 0),
        (A, ops.mul, 4098.5, 2**-30),
        (B, ops.matmul, 4098.5, 2**-30),
        (B, convolve, 4098, 2**-30),
    ],
)
def test_a_product_rounds_its_operands_in_both_passes(emulate, chip, product, rounded, small):
    emulate(chip)
    x, one = ms.Tensor([[[[4098.5]]]]), ops.ones((1, 1, 1, 1))
    assert float(product(x, one)) == rounded
    assert float(ms.grad(lambda weight: product(x, weight))(one)) == rounded
    assert float(ms.grad(lambda weight: product(ops.ones_like(x), weight) * 2**-30)(one)) == small


def test_an_overflow_saturates_and_sets_a_flag_that_a_check_clears(emulate):
    emulate(A)
    twelve = ms.Tensor([12.0], ms.float16)
    assert float(ops.concat([ms.Tensor([-np.inf])]).reshape(())) == -np.inf
    assert amp.all_finite((twelve,))
    assert [float(each) for each in (ops.exp(twelve), ops.sqrt(-twelve), ms.Tensor(1e5).half())] == [65504, 0, 65504]
    assert [bool(amp.all_finite((twelve,))) for _ in range(2)] == [False, True]
    with pytest.raises(RuntimeError, match="bfloat16"):
        twelve.astype(ms.bfloat16) + 1


def dynamic_model(job):
    """MindSpore refuses this on a CPU that is not emulating."""
    ms.set_context(mode=ms.GRAPH_MODE)
    manager = amp.DynamicLossScaleManager(1024)
    trainer = ms.train.Model(job.network, job.loss, job.optimizer, amp_level="O2", loss_scale_manager=manager)
    for batch in job.tensors():
        trainer.train_network(*batch)


@pytest.mark.parametrize(("chip", "style"), [(A, scaler_loop), (A, dynamic_model), (B, dynamic_model)])
def test_a_scripts_own_scaler_skips_an_update_that_overflowed(emulate, attached, trial, chip, style):
    emulate(chip)
    job = None

    def script():
        nonlocal job
        style(job := line(100.0, 1.0))

    attached(script, probe=True)
    assert float(job.network.weight) == pytest.approx(-0.1)
    assert (trial.values("overflows"), trial.values("emulated")) == ([1, 0], [chip])


def traced_loop(job):
    return loop(job, ms.jit(capture_mode="trace"))


def test_no_kind_of_graph_escapes_the_emulation(emulate):
    losses = lambda style: style(fragile(1e5, level="O0"))  # noqa: E731
    plain = losses(loop)
    emulate(A)
    assert losses(model) == losses(jit_loop) == losses(traced_loop) == losses(loop) != pytest.approx(plain, rel=1e-3)


class Widening(nn.Cell):
    def construct(self, x):
        wide = x.astype(ms.float32)
        return (wide * wide / 300).astype(ms.float16), x * ms.Tensor([300.0])


def test_a_cast_to_fp32_holds_only_where_the_script_asked_for_a_graph(emulate):
    def results(mode, compiled=lambda cell: cell):
        ms.set_context(mode=mode)
        cell = Widening().to_float(ms.float16)
        return [float(each) for each in compiled(lambda x: cell(x))(ms.Tensor([300.0], ms.float16))]

    emulate(B)
    assert results(ms.GRAPH_MODE) == results(ms.PYNATIVE_MODE, ms.jit) == [300, np.inf]
    assert results(ms.PYNATIVE_MODE) == [np.inf, np.inf]


# The script is wholly in fp32. Its variance is a difference of two products, each of which fp16 rounds to a half.
VARIANCE = """\
import mindspore as ms
import numpy as np
from mindspore import nn, ops

class Spread(nn.Cell):
    def __init__(self):
        super().__init__()
        self.blur, self.window = ops.Conv2D(1, 4), ops.ones((1, 1, 4, 4)) / 16

    def construct(self, x):
        variance = self.blur(x * x, self.window) - ops.matmul(x.reshape(-1, 1, 1, 16), self.window.reshape(16, 1)) ** 2
        return variance

class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.gain, self.spread = ms.Parameter(ops.ones((4, 4)), name="gain"), Spread()

    def construct(self, x):
        return (self.spread(30 + self.gain * x) ** 2).mean()

ms.set_context(mode=ms.GRAPH_MODE)
net = Net()
step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.1))
losses = [float(step(ms.Tensor(x, ms.float32))) for x in np.random.default_rng(0).normal(0, 0.4, (2, 32, 1, 4, 4))]
"""


@pytest.mark.parametrize(
    "pins", [["train.py:11"], ["train.py:Spread.construct"], ["op:conv2d", "op:matmul"], ["spread"]]
)
def test_only_the_cpu_cures_fp16_products_and_an_fp32_pin_is_not_proven(
    emulate, attached, hooked, script_file, trial, pins
):
    right = pytest.approx(script_file(VARIANCE.replace("GRAPH_MODE", "PYNATIVE_MODE"))()["losses"], rel=0.01)
    script = script_file(VARIANCE)
    emulate(A)
    assert attached(script, fp32_ops=pins)["losses"] != right
    assert trial.values("in_force")[-1]["pins"] == dict.fromkeys(pins, "float32 with float16 products")
    moved = attached(script, cpu_ops=pins)["losses"]
    proof = trial.values("in_force")[-1]
    assert (moved, proof["pins"], proof["not_applied"]) == (right, dict.fromkeys(pins, "float32"), {})
    assert hooked(script, cpu_ops=pins)["losses"] == moved


def test_a_line_on_the_cpu_takes_no_other_line_of_a_pinned_function_with_it(emulate, attached, script_file):
    script = script_file(VARIANCE)
    emulate(A)
    moved = attached(script, fp32_ops=["train.py:Spread.construct"], cpu_ops=["train.py:12"])
    assert moved["losses"] == script()["losses"]


def test_the_probe_names_the_line_in_an_fp32_script_and_sees_the_cure(emulate, attached, script_file, trial):
    def faults(**knobs):
        with pytest.raises(SystemExit):
            attached(script_file(VARIANCE), updates=2, **knobs)
        found = trial.values("probe")[-1]
        assert (found["half_products"], found["is_prediction"]) == (True, False)
        return [each["line"] for each in found["ranking"] if each["score"] >= 1]

    emulate(A)
    assert faults() == faults(fp32_ops=["train.py:11"]) == ["train.py:11"]
    assert faults(cpu_ops=["train.py:11"]) == []


def test_without_a_chip_a_line_on_the_cpu_trains_as_in_fp32_and_an_idle_operator_is_not_proven(attached, trial):
    losses = attached(lambda: model(fragile()), cpu_ops=["body.1", "op:erf"])
    assert losses == pytest.approx(loop(fragile(level="O0")), rel=0.01)
    assert "no training step called op:erf" in trial.values("in_force")[-1]["not_applied"]["cpu_ops"]


def test_a_release_with_no_dispatch_mode_says_so(emulate, attached, trial, monkeypatch):
    for module in (cpu, emulator):
        monkeypatch.setattr(module, "HAS_DISPATCH", False)
    with pytest.raises(RuntimeError, match="cannot be emulated"):
        emulate(A)
    attached(lambda: loop(fragile()), cpu_ops=["body.1"])
    assert "no MsDispatchMode" in trial.values("in_force")[-1]["not_applied"]["cpu_ops"]


def test_on_a_card_the_probe_says_that_it_checked_no_kernel(attached, trial, monkeypatch):
    get = ms.get_context
    monkeypatch.setattr(ms, "get_context", lambda key: "Ascend" if key == "device_target" else get(key))
    attached(lambda: loop(line(1.0)), probe=True)
    assert ["kernels" in each for each in trial.values("probe")[-1]["unchecked"]] == [True]


def test_a_process_of_its_own_is_emulated_from_its_first_operator_and_exits_cleanly():
    """There MindSpore still hands operators to another thread, which the other tests have turned off."""
    site = Path(autotune_kit.__file__).with_name("_watch") / "site"
    script = "import mindspore as ms; print(float(ms.Tensor([[4098.5]]) @ ms.Tensor([[1.0]])))"
    environment = {**os.environ, "PYTHONPATH": str(site), "AUTOTUNE_EMULATE": A}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "4100.0\n"
