"""What depends on the nodes: the chip, the packages, and the switches that apply to them."""

import subprocess

import pytest
import yaml

from autotune.core.errors import BadInputError
from autotune.core.spec import NodeFacts
from autotune.target import load_target
from autotune.target.spaces import on_nodes
from tests.target.project import render

MINDSPEED = "--fp16 --use-flash-attn --use-fused-rmsnorm --overlap-grad-reduce --overlap-param-gather --lr 0.1"
OF_MINDSPEED = ("no-flash-attention", "no-fused-rmsnorm", "no-overlap-param-gather", "no-overlap-grad-reduce")
VARIABLES = ("no-matmul-k-shift", "compatible-kernels")


@pytest.fixture
def load(tmp_path):
    def load(command, device="NPU", search=None, **trial):
        target = {"reference": {"metric": "acc", "mode": "max", "value": 80, "tolerance": 1}}
        target["trial"] = {"command": command, "resources": {device: 1}, **trial}
        (tmp_path / "target.yaml").write_text(yaml.safe_dump(target | ({"search": search} if search else {})))
        return load_target(tmp_path / "target.yaml")

    return load


def on(target, **versions):
    """The head node has no cards, and other packages."""
    head = NodeFacts("head", {"CPU": 4}, {"transformers": "9.0"})
    return on_nodes(target, (head, NodeFacts("worker", {"CPU": 4, "NPU": 8}, versions)))


def offered(target):
    return target.space["switches"].subset_of if "switches" in target.space else ()


@pytest.mark.parametrize(("version", "flag"), [("4.46.3", "--warmup_ratio"), ("5.1.0", "--warmup_steps")])
def test_a_fraction_of_warm_up_goes_by_the_nodes_transformers_and_starts_no_process(load, monkeypatch, version, flag):
    target = on(load("python run.py --num_train_epochs 2", stack="huggingface"), transformers=version)
    monkeypatch.setattr(subprocess, "Popen", None)
    assert render(target, {"warmup": 0.1}).argv[-2:] == (flag, "0.1")


def test_only_the_switches_that_apply_to_the_job_and_the_chip_are_offered(load):
    megatron = load(f"python t.py {MINDSPEED}", stack="megatron")
    assert offered(on(megatron, chip="910B3", torch_npu="2.7")) == OF_MINDSPEED + VARIABLES
    assert offered(on(megatron, chip="910ProB", torch_npu="2.1")) == OF_MINDSPEED
    assert (
        offered(load(f"python t.py {MINDSPEED} --context-parallel-size 2", "GPU", stack="megatron")) == OF_MINDSPEED[1:]
    )
    assert offered(load("python t.py", stack="mindcv")) == VARIABLES[:1]
    assert offered(on(load("python t.py", attach=True), chip="910B1", mindspore="2.5")) == VARIABLES[:1]
    attached = load("CLOSE_MATMUL_K_SHIFT=1 python t.py", attach=True)
    assert offered(on(attached, chip="910B3", torch_npu="2.7")) == ("compatible-kernels", "no-hf32")
    assert offered(on(attached, chip="910A", torch_npu="2.1")) == ("no-private-formats",)
    assert not offered(on(attached, chip="910A", mindspore="2.2"))
    spec = render(attached, {"switches": ("compatible-kernels", "no-hf32")})
    assert (dict(spec.attach), spec.env["TORCH_NPU_USE_COMPATIBLE_IMPL"]) == ({"switches": ("no-hf32",)}, "1")
    assert not offered(load("python t.py", "CPU", attach=True))


def test_a_switch_changes_its_flags_keys_or_variable_and_nothing_else(load, tmp_path):
    target = load(f"python t.py {MINDSPEED}", stack="megatron")
    spec = render(target, {"switches": ("no-overlap-grad-reduce", "no-matmul-k-shift")})
    assert " ".join(spec.argv[2:]) == "--fp16 --use-flash-attn --use-fused-rmsnorm --lr 0.1"
    assert spec.env["CLOSE_MATMUL_K_SHIFT"] == "1"
    (tmp_path / "run.sh").write_text(f"python t.py {MINDSPEED}")
    script = load("bash {config}", stack="megatron", config="run.sh")
    assert render(script, {"switches": OF_MINDSPEED}).files["run.sh"].split()[2:] == ["--fp16", "--lr", "0.1"]
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"overlap_comm": true}}')
    zero = load("python t.py --deepspeed {config}", stack="huggingface", config="ds.json")
    assert "false" in render(zero, {"switches": ("no-overlap-grad-reduce",)}).files["ds.json"]


def test_only_a_fused_adamw_gives_way_to_the_plain_one(load):
    fused = load("python t.py --optim adamw_torch_npu_fused", stack="huggingface")
    assert render(fused, {"switches": ("no-fused-optimizer",)}).argv[2:4] == ("--optim", "adamw_torch")
    assert offered(load("python t.py --optim adafactor", stack="huggingface")) == VARIABLES


def test_a_pytorch_repo_on_an_npu_has_torch_npu_although_its_node_lists_none(load):
    assert offered(on(load("python t.py", stack="timm"), chip="910B3")) == VARIABLES


def test_launch_blocking_is_a_control_of_torch_npu_and_never_a_candidate(load):
    target = load("python t.py --fp16", stack="huggingface", search={"lr": [0.1]})
    assert len(target.problem().diagnostics) == 1
    assert not target.forbids(target.start | {"switches": ("launch-blocking",)})
    assert render(target, {"switches": ("launch-blocking",)}).env["ASCEND_LAUNCH_BLOCKING"] == "1"
    assert not load("ASCEND_LAUNCH_BLOCKING=1 python t.py", attach=True).problem().diagnostics
    assert not load("python t.py", stack="mindcv").problem().diagnostics
    assert not load(f"python t.py {MINDSPEED}", "GPU", stack="megatron").problem().diagnostics


def test_a_named_space_has_an_overflow_mode_only_on_an_npu(load):
    assert "overflow_mode" in load("python t.py", stack="mindcv").space
    assert "overflow_mode" not in load("python t.py", "GPU", stack="mindcv").space
    assert (
        "overflow_mode" in load("python t.py", "CPU", stack="mindcv", search={"overflow_mode": ["INFNAN_MODE"]}).space
    )


def test_a_space_of_ones_own_names_its_switches(load):
    assert offered(load("python t.py", search={"switches": "auto"})) == VARIABLES
    with pytest.raises(BadInputError, match="no-matmul-k-shift"):
        load("python t.py", search={"switches": {"subset_of": ["no-fused-swiglu"]}})


@pytest.mark.parametrize("changes", [{"amp_level": "bf16"}, {"overflow_mode": "INFNAN_MODE"}])
@pytest.mark.parametrize(
    ("chip", "is_first"), [("910A", True), ("910B", True), ("910B2C", False), ("Ascend910", False)]
)
def test_a_first_generation_910_is_given_no_run_that_it_cannot_do(load, changes, chip, is_first):
    target = on(load("python t.py --fp16", stack="huggingface"), chip=chip)
    assert bool(target.forbids(target.start | changes)) == is_first


@pytest.mark.parametrize(("chip", "is_first"), [("ascend910a", True), ("ascend910b", False)])
def test_an_emulated_chip_has_the_same_limits(load, chip, is_first):
    target = load("python t.py --fp16", "CPU", stack="huggingface", attach=True, emulate=chip)
    assert bool(target.forbids(target.start | {"amp_level": "bf16"})) == is_first


def test_mindyolo_logs_often_enough_to_be_stopped_early(load):
    assert render(load("python t.py --log_interval 100", stack="mindyolo")).argv[2:4] == ("--log_interval", "10")
    assert "100" in render(load("python t.py --log_interval 100 --ms_datasink True", stack="mindyolo")).argv
