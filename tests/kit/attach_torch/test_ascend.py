"""Attach, the probe, `compare` and the hook file, with the stand-in for torch_npu and the emulated chips."""

import atexit
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from autotune_kit._apply.knobs import RecipeError
from autotune_kit._probe.torch.operators import product_type
from autotune_kit.torch import configure_ascend
from torch import nn

from autotune import compare, worker
from autotune.core.attach import Observed
from autotune.core.probe import probe_of
from autotune.core.recipe import Recipe
from autotune.export.hook import hook_source
from autotune.worker.probing import with_smallest_fix
from tests.kit.attach_torch.scripts import nanogpt, no_scaler
from tests.kit.attach_torch.test_emulation import emulated
from tests.support.attached import invoke

pytestmark = pytest.mark.xdist_group("torch")

STAND_INS = Path(__file__).parents[2] / "support/stand_ins"
PORT = [sys.executable, str(STAND_INS / "port.py")]


@pytest.fixture
def torch_npu(monkeypatch):
    """Returns a function that imports it, so that a script can do so after attach has started."""

    def late_import():
        module = __import__("torch_npu")
        atexit.unregister(module.npu.shut_down)
        return module

    def forget():
        vars(torch).pop("npu", None)
        for name in [name for name in sys.modules if name.startswith("torch_npu")]:
            del sys.modules[name]

    monkeypatch.syspath_prepend(STAND_INS)
    monkeypatch.setattr(torch, "save", torch.save)
    yield late_import
    forget()


@pytest.fixture
def first_generation():
    product_type.cache_clear()
    with emulated("ascend910a"):
        yield
    product_type.cache_clear()


def train(model, loss_of, steps=3):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model(torch.randn(64, 8))).backward()
        optimizer.step()
    return model


def layers(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), *more)


class Variance(nn.Module):
    def forward(self, x):
        x, window = (1 + 0.01 * x)[:, None], torch.full((1, 1, 4), 0.25)
        return 1e4 * (nn.functional.conv1d(x * x, window) - nn.functional.conv1d(x, window) ** 2)


def variances():
    return train(layers(Variance()), lambda x: x.square().mean())


def test_the_probe_goes_on_to_the_cpu_where_a_pin_is_not_fp32(first_generation, attached, trial):
    proofs = {}

    def probe_with(knobs):
        attached(variances, probe=True, **knobs.to_json())
        proofs.update(dict.fromkeys(knobs, trial.values("in_force")[-1]["pins"]))
        found = trial.values("probe")[-1]
        for suspect in found["ranking"]:  # This file is imported already, so its lines cannot be pinned.
            suspect["pins"] = [suspect["module"]] if suspect.get("module") else []
        return probe_of(found)

    found = with_smallest_fix(probe_with(Recipe({})), probe_with)
    assert "conv1d" in found.suspects[0].source
    assert (found.fix, found.fixed_error < 0.01) == (Recipe({"cpu_ops": ["3"]}), True)
    assert proofs == {"fp32_ops": {"3": "float32 with float16 products"}, "cpu_ops": {"3": "float32"}}


def test_a_hook_files_cpu_ops_spare_both_passes(hooked):
    def error(**knobs):
        return (hooked(variances, **knobs)[0].weight - exact).norm() / (exact - layers()[0].weight).norm()

    exact = variances()[0].weight
    with emulated("ascend910a"):
        assert error(cpu_ops=["Variance"]) < 0.02 < 0.2 < error(fp32_ops=["Variance"])


def test_the_probes_shadow_is_truly_fp32_on_the_first_generation(first_generation, attached, trial):
    def mixed():
        model, scaler = layers(), torch.amp.GradScaler("cpu", init_scale=2.0**24)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            with torch.autocast("cpu", torch.float16):
                output = model(torch.randn(64, 8))
            optimizer.zero_grad()
            scaler.scale(1e-5 * output.float().square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()

    attached(lambda: train(layers(), lambda x: 1e-5 * x.square().mean()), probe=True)
    assert trial.values("probe")[-1]["needed_scale"] > 1000
    attached(mixed, probe=True)
    found = probe_of(trial.values("probe")[-1])
    assert (found.has_fault, found.failure, found.updates > 0) == (False, None, True)


@pytest.mark.parametrize(("scale", "moves"), [(1024, True), (2**30, False)])
def test_a_supplied_scale_heeds_the_flag_of_the_backward_pass_only(first_generation, attached, hooked, scale, moves):
    def masked(x):
        mask = torch.full((16,), torch.finfo(torch.float32).min).masked_fill(torch.arange(16) > 3, 0)
        return -(x + mask + mask).softmax(-1)[:, -1].mean()

    for run in (attached, hooked):
        model = run(lambda: train(layers(), masked), loss_scale=scale)
        assert torch.equal(model[0].weight, layers()[0].weight) != moves


@pytest.mark.parametrize("is_subclass", [True, False])
def test_a_hook_file_steers_either_scaler(hooked, torch_npu, is_subclass):
    def script():
        npu = torch_npu().npu
        scaler = npu.amp.GradScaler() if is_subclass else torch.amp.GradScaler("cpu")
        return scaler.scale(torch.ones(())).item()

    assert hooked(script, loss_scale=128) == 128


@pytest.mark.parametrize(("knobs", "overflows"), [({}, []), ({"loss_scale": 2**30}, [1] * 4)])
def test_a_fixed_scaler_that_checks_nothing_reports_no_count(attached, trial, torch_npu, knobs, overflows):
    attached(lambda: nanogpt(scaler=partial(torch_npu().npu.amp.GradScaler, 128.0, dynamic=False)), **knobs)
    assert (trial.values("observed")[0]["start"]["loss_scale"], trial.values("overflows")) == (128, overflows)


@pytest.mark.parametrize(("dynamic", "own"), [(True, "dynamic"), (False, 128)])
def test_torch_npus_own_scaler_is_observed_and_steered(attached, trial, torch_npu, dynamic, own):
    losses, _ = attached(lambda: nanogpt(scaler=partial(torch_npu().npu.amp.GradScaler, 128.0, dynamic)), loss_scale=32)
    assert trial.values("observed")[0]["start"]["loss_scale"] == own
    assert (trial.values("loss"), trial.values("loss_scale")) == (pytest.approx(losses), [32] * 4)


@pytest.mark.parametrize(("gradient", "moves"), [(torch.inf, False), (1.0, True)])
def test_a_fused_optimizer_is_really_skipped(attached, torch_npu, gradient, moves):
    def script():
        weight = nn.Parameter(torch.ones(()))
        optimizer = torch_npu().optim.NpuFusedAdamW([weight])
        (weight * gradient).backward()
        optimizer.step()
        return weight.item()

    assert (attached(script, loss_scale=8) != 1) == moves


def test_the_kits_options_go_to_what_torch_npu_has(trial, torch_npu, monkeypatch):
    trial.set(precision_mode="must_keep_origin_dtype")
    npu = torch_npu().npu
    monkeypatch.delattr(npu, "matmul")
    configure_ascend(conv_allow_hf32=False)
    assert (npu.runtime.options, npu.conv.allow_hf32) == ({"ACL_PRECISION_MODE": "must_keep_origin_dtype"}, False)
    with pytest.raises(RecipeError, match="matmul_allow_hf32"):
        configure_ascend(matmul_allow_hf32=True)


def test_a_fused_optimizer_takes_the_knobs_and_is_probed(attached, trial, torch_npu):
    def script(kind):
        return nanogpt(dtype=None, optimizer=kind(), scaler=partial(torch.amp.GradScaler, "cpu", enabled=False))[0]

    expected = attached(partial(script, lambda: torch.optim.AdamW), lr_factor=0.1)
    fused = partial(script, lambda: torch_npu().optim.NpuFusedAdamW)
    assert attached(fused, probe=True, lr_factor=0.1, loss_scale=64) == pytest.approx(expected, rel=1e-3)
    assert not (trial.values("detached") or trial.values("probe")[-1].get("failure"))


def test_the_fp32_control_turns_hf32_off(attached, torch_npu):
    assert attached(lambda: torch_npu().npu.conv.allow_hf32, amp_level="O0") is False
    with emulated("ascend910b") as chip:
        attached(no_scaler, amp_level="O0")
        assert not chip.allow_hf32


def test_the_last_readings_are_taken_before_torch_npu_shuts_down(trial, monkeypatch):
    """The run also shows that a supplied scale clears the flag which the forward pass has set on a 910A."""
    monkeypatch.setenv("STAND_IN_CHIP", "910A")
    run = worker.run_attached([*PORT, "npu", "masked"], {"knobs": {"loss_scale": 128}}, lambda run: False)
    readings = [(record["loss_scale"], record["overflows"]) for record in run.records if "loss" in record]
    assert (readings, run.failure) == ([(128, 0)] * 12, None)


def test_compare_is_sharp_on_a_fused_port_and_keeps_its_checkpoint(trial, tmp_path, monkeypatch):
    compare.record(tmp_path / "reference.npz", PORT)
    (tmp_path / "best.pt").write_text("the user's")
    monkeypatch.setenv("STAND_IN_CHIP", "910B")
    assert compare.compare(tmp_path / "reference.npz", [*PORT, "npu"]).findings == ()
    assert compare.compare(tmp_path / "reference.npz", [*PORT, "npu", "slightly-off"]).findings
    assert (tmp_path / "best.pt").read_text() == "the user's"


def test_a_wrong_fused_kernel_is_named_and_a_hook_file_moves_it_to_the_cpu(trial, tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_CHIP", "910B")
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS), prepend=os.pathsep)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path.parent))
    monkeypatch.chdir(tmp_path)
    source = Path(shutil.copy(PORT[1], "port.py")).read_text()
    command = [sys.executable, "port.py", "npu", "GELU's gradient is 20% off"]
    status, out, _ = invoke("probe", "--steps", 1, "--json", "--", *command)
    found = json.loads(out)
    (suspect,) = found["suspects"]
    assert (status, suspect["kind"], suspect["op"], round(suspect["error"], 2)) == (1, "kernel", "npu_gelu", 0.2)
    assert (found["fix"], "npu_gelu" in suspect["source"]) == ({"cpu_ops": [suspect["line"]]}, True)
    assert torch.load(suspect["inputs"])["arguments"]["self"].shape == (32, 6, 8)

    Path("fix.py").write_text(hook_source({"cpu_ops": ["op:npu_gelu"]}, Observed("torch", {})))
    Path("port.py").write_text(f"import fix\n{source}")
    assert invoke("probe", "--steps", 1, "--", *command)[1].count("kernel calls against the CPU") == 1
