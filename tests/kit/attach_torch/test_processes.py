"""Whole commands, attached through their environment alone."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kit.conftest import ROOT
from tests.kit.test_attach_start import SITE

pytestmark = pytest.mark.xdist_group("torch")

RENDEZVOUS = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", *RENDEZVOUS]
ENGINES = ("ddp", "fsdp2", "zero2", "zero3", "megatron")
RANKS = """
import os, torch
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(2)))
for layer in model:
    torch.nn.init.ones_(layer.weight)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.module[0].parameters(), 0.1)
for x in torch.utils.data.DataLoader([1.0 + 2 * rank, 1.0 + 99 * rank], num_workers=1):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        y = model(x.float()[None])
    y.sum().backward()
    optimizer.step()
os.write(1, f"{y.dtype} {model.module[0].weight.item():.3f}\\n".encode())
"""


def run(tmp_path, script, *command, **request):
    (tmp_path / "train.py").write_text(script)
    variables = {"PYTHONPATH": f"{SITE}:{ROOT}", "AUTOTUNE_ATTACH": json.dumps(request), "GLOO_SOCKET_IFNAME": "lo"}
    env = {**os.environ, **variables}
    return subprocess.run([sys.executable, *command], env=env, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    command = [sys.executable, *TORCHRUN, Path(__file__).with_name("ranks.py"), *ENGINES]
    env = {**os.environ, "PYTHONPATH": str(ROOT / "autotune/kit"), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=tmp_path_factory.mktemp("ranks"), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    lines = [json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("RESULT ")]
    return {engine: {recipe: result for name, recipe, result in lines if name == engine} for engine in ENGINES}


@pytest.mark.parametrize("engine", ENGINES)
def test_each_fix_holds_under_a_real_engine_and_keeps_the_ranks_equal(engines, engine):
    results = dict(engines[engine])
    assert all(result["steps"] == 3 and result["attached"] for result in results.values())
    assert math.isnan(results.pop("none")["loss"])
    assert {result["apart"] for result in results.values()} == {0}
    assert results.pop("warmup")["loss"] == pytest.approx(results.pop("by-hand")["loss"], abs=1e-6)
    assert [result["loss"] for result in results.values()] == pytest.approx([results["O0"]["loss"]] * 7, abs=0.005)
    assert results["scale"]["scale"] == (64 if engine.startswith("zero") else None)


def test_two_ranks_under_torchrun_share_the_recipe_and_skip_together(trial, tmp_path):
    result = run(
        tmp_path, RANKS, *TORCHRUN, "train.py", knobs={"fp32_ops": ["1"], "loss_scale": 1024, "lr_factor": 0.5}
    )
    assert result.stdout.splitlines() == ["torch.float32 0.900"] * 2, result.stderr
    assert (trial.values("step"), trial.values("overflows")) == ([1, 2], [0, 1])
    assert trial.values("observed")[0]["ranks"] == 2


COMPILED_AFTER_THE_PIN = """\
import torch
def product(x):
    return x @ x
with torch.autocast("cpu", torch.bfloat16):
    print(torch.compile(product, backend="aot_eager", fullgraph=True)(torch.ones(2, 2)).dtype)
"""


def test_a_pinned_method_compiles_though_the_compiler_was_imported_after_it_was_patched(trial, tmp_path):
    done = run(tmp_path, COMPILED_AFTER_THE_PIN, tmp_path / "train.py", knobs={"fp32_ops": ["train.py:3"]})
    assert done.stdout == "torch.float32\n", done.stderr
