import json
import shlex
import subprocess
from dataclasses import replace

import pytest
import yaml

from autotune.core.attach import Observed
from autotune.core.recipe import Recipe
from autotune.export import best_text, command_line, config_patch, write_hook
from tests.export.support import export
from tests.target.project import CONFIG, MINDCV, load, log_of, on_mindcv

WINDOWS = "\ufeff" + CONFIG.replace("\n", "\r\n")


def test_with_no_change_it_is_the_users_file(tmp_path):
    knobs, trial = "save: {key: save_to}\nmode: {env: MODE}", "start: {save: '{out}', mode: A}"
    target = load(tmp_path, config=WINDOWS, knobs=knobs, trial=trial)
    answer = export(target)
    assert (best_text(answer), answer.patch) == (WINDOWS, "")
    assert command_line(answer) == "MODE=A python train.py --config config.yaml"


def test_a_stacks_export_keeps_the_users_output_folder(tmp_path):
    target = on_mindcv(tmp_path)
    assert best_text(export(target, {"loss_scale": 1024})).replace("1024.0", "1024") == MINDCV.replace(
        "65536.0", "1024"
    )


def test_flags_and_variables_are_listed_in_the_header(tmp_path):
    edits = {"{config}": "{config} --warmup 0 -n {devices} --save {out}"}
    knobs, search = "warmup: {flag: --warmup}\nmode: {env: MODE}", "warmup: [5]\nmode: [a b]"
    target = load(tmp_path, edits, knobs=knobs, search=search, config=WINDOWS, trial="resources: {NPU: 8}")
    answer = export(target, {"warmup": 5, "mode": "a b"})
    assert best_text(answer) == (
        "\ufeff# This recipe also changes how training is started:\r\n"
        "#   use --warmup 5 in place of --warmup 0\r\n#   set MODE='a b'\r\n" + WINDOWS[1:]
    )
    assert answer.patch == ""
    assert shlex.split(command_line(answer)) == [
        "MODE=a b",
        *("python", "train.py", "--config", "config.yaml", "--warmup", "5", "-n", "8", "--save", "output"),
    ]


def test_a_value_with_a_line_break_cannot_leave_the_header(tmp_path):
    target = load(tmp_path, knobs="mode: {env: MODE}")
    assert yaml.safe_load(best_text(export(target, {"mode": "a\nextra: 1"}))) == yaml.safe_load(CONFIG)


def test_a_json_config_stays_json(tmp_path):
    data = {"amp_level": "O2", "optimizer": {"lr": 0.1}, "seed": 1}
    (tmp_path / "c.json").write_text(json.dumps(data))
    target = load(tmp_path, {"config.yaml": "c.json"}, knobs="mode: {env: MODE}")
    answer = export(target, {"amp_level": "O0", "mode": "A"})
    assert (json.loads(best_text(answer)), answer.elsewhere) == (data | {"amp_level": "O0"}, ("set MODE=A",))


def test_with_no_config_it_is_the_changes(tmp_path):
    edits = {"  config: config.yaml\n": "", " --config {config}": "", "    amp_level: {key: amp_level}\n": ""}
    edits |= {"    lr: {key: optimizer.lr}\n": "", "    seed: {key: seed}\n": ""}
    target = load(tmp_path, edits, trial="stack: kit\nstart: {lr: 1e-3, fp32_ops: [], warmup: 0}")
    answer = export(target, {"lr": 1e-5, "fp32_ops": ["loss"]})
    assert yaml.safe_load(best_text(answer)) == {"lr": 1e-5, "fp32_ops": ["loss"]}
    assert answer.uses_kit


@pytest.mark.parametrize("config", [CONFIG, WINDOWS, "optimizer: {lr: 1}  # a\u2028\nseed: 1\namp_level: O2"], ids=len)
@pytest.mark.parametrize("inside", ["", "configs/我的 模型", 'a"b'])
def test_git_applies_the_patch(tmp_path, config, inside):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    target = load(tmp_path / inside, config=config)
    answer = export(target, {"amp_level": "O0"})
    subprocess.run(["git", "apply"], input=config_patch(answer).encode(), cwd=tmp_path, check=True)
    assert target.config.path.read_bytes() == config.replace("O2", "O0").encode() == best_text(answer).encode()


def test_under_a_window_the_config_and_the_hook_say_which_steps_were_tried(tmp_path):
    (tmp_path / "gpu.log").write_text(log_of([1.0] * 40))
    reference = "  metric: acc\n  mode: max\n  value: 80\n  tolerance: 0.5"
    edits = {reference: "  {log: gpu.log, window: [100, 300], tolerance: 2%}"}
    answer = export(load(tmp_path, edits, trial="attach: true"), {"fp32_ops": ["head"]})
    observed = Observed("torch", Recipe({"amp_level": "O1", "loss_scale": 1}), device="cpu", amp_dtype="fp16")
    write_hook(replace(answer, observed=observed), tmp_path / "fix.py")
    for text in (best_text(answer), (tmp_path / "fix.py").read_text()):
        assert "This recipe was tried on steps 100 to 300 only, and not on the whole run.\n" in text
