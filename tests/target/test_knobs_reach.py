"""A knob means what it says: it reaches the trainer, a loss scale is no learning rate, and fp32 is fp32."""

from dataclasses import replace

import pytest
import yaml

from autotune.core.errors import BadInputError
from autotune.target import load_target
from tests.target.project import MINDCV, render

ZOO = "enable_modelarts: False\nlr: 0.1\nloss_scale: 1024.0\n"
BY_KEY = {"knobs": {"loss_scale": {"key": "loss_scale"}}}
BY_FLAG = {"knobs": {"loss_scale": {"flag": "--scale"}}}


@pytest.fixture
def load(tmp_path):
    def load(command, config=None, script="", search=None, **trial):
        (tmp_path / "run.sh").write_text(script)
        if config:
            (tmp_path / "c.yaml").write_text(config)
            trial["config"] = "c.yaml"
        target = {"reference": {"metric": "acc", "mode": "max", "value": 80, "tolerance": 1}}
        target |= {"trial": {"command": command, **trial}} | ({"search": search} if search else {})
        (tmp_path / "target.yaml").write_text(yaml.safe_dump(target))
        return load_target(tmp_path / "target.yaml")

    return load


@pytest.mark.parametrize("trial", [{"stack": "modelzoo"}, BY_KEY])
@pytest.mark.parametrize(
    ("other", "moves", "is_named"),
    [
        ("FixedLossScaleManager: 1024.0", True, True),
        ("sens: 1024.0", True, True),
        ("amp: {scale: 1024.0}", True, True),
        ("optimizer: {grad_scale: 1024.0}", True, True),
        ("FixedLossScaleManager: 8.0", False, True),
        ("backward_scaling: 1024.0", False, True),
        ("loss_scale_window: 1024", False, False),
        ("init_loss_scale: 1024", False, False),
        ("img_scale: 1024", False, False),
        ("hidden: 1024", False, False),
    ],
)
def test_a_second_key_for_the_loss_scale_moves_with_it_or_is_named(load, trial, other, moves, is_named):
    target = load("python t.py {config}", f"{ZOO}{other}\n", search={"loss_scale": [128]}, **trial)
    text = render(target, {"loss_scale": 128}).files["c.yaml"]
    assert text.endswith(f"{other.replace('1024', '128') if moves else other}\n")
    assert [("moves with" in note, "not moved" in note) for note in target.notes] == [(moves, not moves)] * is_named


def test_a_second_flag_moves_too_unless_it_is_a_knob_of_its_own(load):
    command, search = "GRAD_SCALE=8 python t.py --scale 8 --loss-scale=8", {"loss_scale": [2]}
    spec = render(load(command, search=search, **BY_FLAG), {"loss_scale": 2})
    assert (spec.argv[2:], spec.env["GRAD_SCALE"]) == (("--scale", "2", "--loss-scale=2"), "2")
    apart = load(command, search=search, knobs=BY_FLAG["knobs"] | {"weight": {"flag": "--loss-scale"}})
    assert render(apart, {"loss_scale": 2}).argv[-1] == "--loss-scale=8"


@pytest.mark.parametrize(
    ("command", "script", "trial", "message"),
    [
        ("bash run.sh", "python t.py --scale 1", BY_FLAG, r'run\.sh does not pass on.*Add "\$@"'),
        ("bash run.sh data", 'echo "got $@"\npython t.py --data "$1"  # "$@"', BY_FLAG, "does not pass on"),
        ("torchrun --no-python run.sh", "source set_env.sh; python t.py", BY_FLAG, "does not pass on"),
        ("bash -c 'bash run.sh --scale 1'", "python t.py", BY_FLAG, "does not pass on"),
        ("bash run.sh {config}", "python t.py c.yaml", BY_KEY | {"config": ZOO}, "does not pass on"),
        ("bash run.sh", "python t.py", {"stack": "mindcv"}, "does not pass on"),
        ("bash run.sh --scale 1 {seed}", "python t.py $1 $2", BY_FLAG, "so seed would never"),
        ("bash run.sh", 'python t.py "$@" --scale 1', BY_FLAG, "sets --scale to 1 itself"),
        ("bash run.sh", "export S=4\npython t.py", {"knobs": {"loss_scale": {"env": "S"}}}, "sets S to 4 itself"),
    ],
)
def test_a_script_that_keeps_a_knob_from_the_trainer_is_refused(load, command, script, trial, message):
    with pytest.raises(BadInputError, match=message):
        load(command, script=script, search={"loss_scale": [1, 128]}, **trial)


@pytest.mark.parametrize(
    ("command", "script", "trial"),
    [
        ("bash run.sh", 'python t.py --scale 1 "$@"', BY_FLAG),
        ("bash run.sh a", "python t.py ${@:2}", BY_FLAG),
        ("bash run.sh --scale 1", "python t.py --loss-scale $2", BY_FLAG),
        ("bash run.sh", "scale=1\n. parse_options.sh\npython t.py --scale $scale", BY_FLAG),
        ("bash run.sh", 'for word; do A="$A $word"; done\npython t.py $A', BY_FLAG),
        ("bash run.sh", "while [ $# -gt 0 ]; do S=$2; shift 2; done\npython t.py --scale $S", BY_FLAG),
        ("bash run.sh {config}", "python t.py $1", BY_KEY | {"config": ZOO}),
        ("bash run.sh", "S=${S:-4}\npython t.py --scale $S", {"knobs": {"loss_scale": {"env": "S"}}}),
        ("bash run.sh", '[ -z "$S" ] && S=4\npython t.py --scale $S', {"knobs": {"loss_scale": {"env": "S"}}}),
        ("bash run.sh", "python t.py", {"attach": True}),
    ],
)
def test_a_script_that_may_pass_it_on_is_let_be(load, command, script, trial):
    assert list(load(command, script=script, search={"loss_scale": [1, 128]}, **trial).space) == ["loss_scale"]


@pytest.mark.parametrize(
    ("stack", "half", "full"),
    [
        ("huggingface", "python t.py --bf16 --dtype bfloat16", "python t.py --dtype float32"),
        ("huggingface", "python t.py --torch_dtype=torch.float16 --fp16", "python t.py --torch_dtype=torch.float32"),
        ("huggingface", "python t.py --model_dtype bf16", "python t.py --model_dtype fp32"),
        ("huggingface", "python t.py --bf16 --dtype auto --tf32 true", "python t.py --dtype float32 --tf32 False"),
        ("huggingface", "accelerate launch --mixed_precision bf16 t.py", "accelerate launch --mixed_precision no t.py"),
        ("timm", "python t.py --model-dtype bfloat16", "python t.py --model-dtype float32"),
        ("timm", "python t.py --amp --amp-dtype bfloat16", "python t.py --amp-dtype bfloat16"),
        ("megatron", "python t.py --bf16 --exp-avg-dtype bf16", "python t.py --exp-avg-dtype fp32"),
    ],
)
def test_fp32_leaves_no_setting_that_keeps_weights_in_half(load, stack, half, full):
    target = load(half, stack=stack)
    assert target.wiring.dtype == target.start["amp_level"] != "fp32"
    assert target.wiring.write({"amp_level": "fp32"}, isolated=False).argv == tuple(full.split())


def test_weights_that_the_script_halves_itself_are_left_to_attach(load):
    wiring = load("python t.py --bf16", stack="huggingface", attach=True).wiring
    control = {"amp_level": "fp32"}
    assert wiring.write(control, isolated=False).attached == {}
    draft = replace(wiring, half_weights=True).write(control, isolated=False)
    assert (draft.argv, draft.attached) == (("python", "t.py"), {"amp_level": "O0"})


@pytest.mark.parametrize(("stack", "config"), [("huggingface", None), ("mindcv", MINDCV.replace("O2", "O0"))])
def test_a_config_that_says_fp32_is_not_believed_when_attach_can_look(load, stack, config):
    target = load("python t.py" + " {config}" * bool(config), config, stack=stack, attach=True)
    assert target.start["amp_level"] is None
    assert dict(render(target, {"amp_level": "O0"}).attach) == {"amp_level": "O0"}


def test_lines_functions_and_operators_are_pinned_by_attach_beside_a_stacks_list(load):
    pins = ("train.py:24", "train.py:ssim", "op:softmax")
    search = {"fp32_ops": {"subset_of": ["softmax", *pins]}}
    target = load("python t.py --fp16", stack="megatron", attach=True, search=search)
    spec = render(target, {"fp32_ops": ("softmax", *pins)})
    assert (spec.argv[-1], dict(spec.attach)) == ("--attention-softmax-in-fp32", {"fp32_ops": pins})
    assert target.forbids(target.start | {"fp32_ops": pins}) is None
