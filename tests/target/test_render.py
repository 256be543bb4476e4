import json
import subprocess

import pytest
import yaml

from autotune.core.spec import Evaluation
from autotune.target import load_target
from tests.target.project import CONFIG, MINDCV, load, on_mindcv, render, spec_of

PRECISION = """precision:
  values:
    fp32: {}
    fp16: {args: [--amp], env: {HALF: 1}}
    bf16: {args: --amp --amp-dtype bfloat16, keys: {scale.type: none}}
"""


def with_flags(flags):
    return {"{config}": f"{{config}} {flags}"}


def config_of(spec):
    return spec.files[spec.config_name]


def test_the_baseline_is_the_users_own_job(tmp_path):
    spec = render(load(tmp_path))
    assert spec.files == {"config.yaml": CONFIG}
    assert spec.argv == ("python", "train.py", "--config", str(tmp_path / "7/config.yaml"))


def test_a_recipe_and_a_seed_reach_the_config_and_the_kit(tmp_path):
    spec = render(load(tmp_path), {"lr": 2e-5}, seed=9, probe=True)
    assert config_of(spec) == CONFIG.replace("1e-3", "2.0e-05").replace("42", "9")
    assert json.loads(spec.env["AUTOTUNE_RECIPE"]) == {"amp_level": "O2", "lr": 2e-5, "seed": 9}
    assert spec.env["AUTOTUNE_PROBE"] == "1"


@pytest.mark.parametrize(
    ("flags", "start", "value", "after"),
    [
        ("--x 1e-3 --y 2", 0.001, 0.5, ("--x", "0.5", "--y", "2")),
        ("--x=3", 3, "dynamic", ("--x=dynamic",)),
        ("--y 2", None, "a b; c", ("--y", "2", "--x", "a b; c")),
        ("--x A --y 2", ("A",), ("A", "B"), ("--x", "A", "B", "--y", "2")),
        ("--x A B --y 2", ("A", "B"), (), ("--y", "2")),
    ],
)
def test_a_flag_gives_the_starting_value_and_is_replaced(tmp_path, flags, start, value, after):
    target = load(tmp_path, with_flags(flags), knobs="x: {flag: --x}", search=f"x: {{choices: {json.dumps([value])}}}")
    assert target.start["x"] == start
    assert render(target, {"x": value}).argv[4:] == after


def test_variables_arrive_as_they_were_typed(tmp_path):
    trial = "env: {MASK: 010, V: 1.10, SWITCH: on, OPS: 'A,B'}\nstart: {mode: INFNAN}"
    knobs = "ops: {env: OPS}\nmode: {env: MODE}"
    target = load(tmp_path, {"python": "FRONT=1 python"}, trial=trial, knobs=knobs, search="ops: {subset_of: [C]}")
    spec = render(target, {"ops": (*target.start["ops"], "C")})
    expected = {"MASK": "010", "V": "1.10", "SWITCH": "on", "OPS": "A,B,C", "MODE": "INFNAN", "FRONT": "1"}
    assert expected.items() <= spec.env.items()
    assert spec.argv[0] == "python"


def test_a_choice_replaces_what_the_other_choices_set(tmp_path):
    search = "precision: [fp32, fp16, bf16]"
    target = load(tmp_path, with_flags("--amp --y 2"), knobs=PRECISION, trial="env: {HALF: 1}", search=search)
    assert target.start["precision"] == "fp16"
    fp32, bf16 = (render(target, {"precision": choice}) for choice in ("fp32", "bf16"))
    assert (fp32.argv[4:], "HALF" in fp32.env, config_of(fp32)) == (("--y", "2"), False, CONFIG)
    assert bf16.argv[4:] == ("--y", "2", "--amp", "--amp-dtype", "bfloat16")
    assert config_of(bf16) == CONFIG.replace("fixed", "none")


def test_a_choice_without_values_goes_by_the_knobs_key(tmp_path):
    knobs = "loss_scale: {key: scale.value, values: {dynamic: {keys: {scale.type: dynamic}}}}"
    target = load(tmp_path, knobs=knobs, search="loss_scale: [128, dynamic]")
    assert target.start["loss_scale"] == 1024
    assert config_of(render(target, {"loss_scale": 128})) == CONFIG.replace("1024", "128")
    assert config_of(render(target, {"loss_scale": "dynamic"})) == CONFIG.replace("fixed", "dynamic")


def test_a_knob_can_send_output_to_the_trials_folder(tmp_path):
    target = load(tmp_path, knobs="save: {key: save_to}", trial="start: {save: '{out}/ckpt'}")
    assert "save" not in target.start
    assert yaml.safe_load(config_of(render(target, folder="a: #b")))["save_to"] == f"{tmp_path}/a: #b/out/ckpt"


def test_a_stack_isolates_the_trial_and_yields_to_the_users_own_knob(tmp_path):
    spec = spec_of(on_mindcv(tmp_path, knobs="lr: {env: LR}"), {"lr": 0.01, "loss_scale": 128}, seed=3)
    changes = {"loss_scale": 128, "seed": 3, "ckpt_save_dir": str(tmp_path / "7/out")}
    assert yaml.safe_load(config_of(spec.launch)) == yaml.safe_load(MINDCV) | changes
    assert (spec.launch.env["LR"], spec.read.log_format) == ("0.01", "mindcv")
    assert spec.read.refusals


def test_the_keys_of_real_jobs_reach_the_worker(tmp_path):
    trial = """wait: all
hang_minutes: 45
cleanup: ['*.ckpt', '{out}/logs/**']
evaluate: {command: 'python eval.py {checkpoint}', checkpoint: '{out}/*.ckpt', metric: 'top1 (\\S+)'}
from_checkpoint: {args: --resume 'my run/a.ckpt', until: 500}"""
    edits = {"log: {": "log: {files: '{out}/worker_*.log', "}
    target = load(tmp_path, edits, trial=trial, top="budget: {min_free_gb: 200}")
    spec = spec_of(target)
    assert (spec.stop.wait_for_all, spec.stop.hang_minutes, spec.launch.min_free_gb) == (True, 45, 200)
    assert (spec.cleanup, spec.read.log_files) == (("{out}/*.ckpt", "{out}/logs/**"), ("{out}/worker_*.log",))
    assert spec.launch.evaluation == Evaluation(("python", "eval.py", "{checkpoint}"), r"top1 (\S+)", "{out}/*.ckpt")
    assert render(target, from_checkpoint=True).argv == (*spec.launch.argv, "--resume", "my run/a.ckpt")


def test_the_seed_placeholder_falls_back_to_the_users_seed(tmp_path):
    target = load(tmp_path, with_flags("--seed={seed}"))
    assert [render(target, seed=seed).argv[-1] for seed in (None, 5)] == ["--seed=42", "--seed=5"]


@pytest.mark.parametrize("style", ["|", ">"])
def test_a_command_may_run_over_several_lines(tmp_path, style):
    command = f"{style}\n    python train.py \\\n    --config {{config}} \\\n      --tag 'a b'"
    argv = load(tmp_path, {"python train.py --config {config}": command}).job.argv
    assert argv == ("python", "train.py", "--config", "{config}", "--tag", "a b")


def test_braces_of_a_snippet_stay_text(tmp_path):
    spec = render(load(tmp_path, with_flags("""-c "print(f'{step}') | x" '{print}' '${HOME}'""")))
    assert spec.argv[4:] == ("-c", "print(f'{step}') | x", "{print}", "${HOME}")


def test_a_path_stays_one_word_inside_the_users_own_shell(tmp_path):
    script = """printf '%s|' {config} "{out}" '{dir}'"""
    target = load(tmp_path, {"python train.py --config {config}": json.dumps(["sh", "-c", script])})
    folder = tmp_path / 'Li\'s "$5" run'
    printed = subprocess.run(render(target, folder=folder.name).argv, capture_output=True, text=True).stdout
    assert printed == f"{folder}/config.yaml|{folder}/out|{folder}|"


def test_a_stacks_whole_way_to_resume_reaches_the_worker(tmp_path):
    target = on_mindcv(tmp_path)
    resume, preset = spec_of(target, {"loss_scale": 128}).resume, target.stack.resume
    config = yaml.safe_load(resume.files["config.yaml"])
    assert (config["loss_scale"], config["ckpt_path"]) == (128, str(tmp_path / "7/out/{checkpoint}"))
    assert preset.shared_state and preset.last_line
    assert (resume.shared_state, resume.last_line) == (preset.shared_state, preset.last_line)


@pytest.mark.parametrize("name", ["command.sh", "evaluate.sh"])
def test_a_configs_copy_never_takes_the_name_of_a_trials_own_file(tmp_path, name):
    (tmp_path / name).write_text("python train.py --lr 0.1\n")
    trial = f"trial: {{command: 'bash {{config}}', config: {name}, attach: true}}"
    (tmp_path / "target.yaml").write_text(f"reference: {{metric: acc, mode: max, value: 1, tolerance: 0.1}}\n{trial}")
    assert list(render(load_target(tmp_path / "target.yaml")).files) == [f"config-{name}"]
