import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from autotune import check
from autotune.cli.main import app
from autotune.core.errors import BadInputError
from autotune.core.layout import bundled
from autotune.target import load_target
from tests.target.project import CONFIG, MINDCV


def mindcv_log(*accuracies):
    prefix, lines = "[2025-01-01 00:00:00] mindcv.utils.callbacks INFO - ", []
    for epoch, top1 in enumerate(accuracies, 1):
        lines.append(f"Epoch: [{epoch}/{len(accuracies)}], batch: [20/20], loss: {2 / epoch:.6f}, lr: 0.05, time: 1.0s")
        lines.append(f"Validation Top_1_Accuracy: {top1:.4f}%, Top_5_Accuracy: 95.0000%, time: 1.0s")
    return "".join(f"{prefix}{line}\n" for line in lines)


def init(line):
    return CliRunner().invoke(app, ["init", *shlex.split(line)], catch_exceptions=False).stdout


@pytest.fixture(autouse=True)
def checkout():
    """The user stands beside a mindcv checkout."""
    Path("我的 repo/configs").mkdir(parents=True)
    Path("我的 repo/train.py").touch()
    Path("我的 repo/configs/net.yaml").write_text(MINDCV)
    Path("gpu.log").write_text(mindcv_log(60, 78.2, 78.3))


NET = "'我的 repo/configs/net.yaml'"


@pytest.mark.parametrize("output", ["target.yaml", "tuning/a b.yaml"])
def test_a_checkout_needs_no_edit(tmp_path, output):
    init(f"{NET} --reference gpu.log -o '{output}'")
    target = load_target(Path(output))
    reference = target.reference
    assert (target.name, target.stack.name, target.workdir) == ("net", "mindcv", tmp_path / "我的 repo")
    assert (target.job.argv[1:], target.request.resources) == (("train.py", "--config", "{config}"), {"CPU": 1})
    assert (reference.metric, reference.mode, reference.values) == ("Top_1_Accuracy", "max", (78.3,))
    assert reference.tolerance == pytest.approx(78.3 * 0.005)
    assert len(reference.curves) == 1
    assert check.compare(target) == ()


@pytest.mark.parametrize(
    ("runs", "tolerance"), [([(10, 50)], 10), ([(69.9, 70), (71.9, 72), (73.9, 74)], 6), ([(80, 80)] * 2, 0.4)]
)
def test_the_tolerance_follows_the_references_noise(runs, tolerance):
    for seed, accuracies in enumerate(runs):
        Path(f"{seed}.log").write_text(mindcv_log(*accuracies))
    init(NET + "".join(f" --reference {seed}.log" for seed in range(len(runs))))
    assert load_target(Path("target.yaml")).reference.tolerance == pytest.approx(tolerance)


def test_options_override_every_guess(tmp_path):
    command = f"python 'my run.py' -c {NET} --tag 'a: #b'"
    init(
        f"{NET} --reference gpu.log --metric Top_5_Accuracy --tolerance 1% --resources NPU=4 --name mine "
        f"--workdir . --command {shlex.quote(command)} --reference-config {NET} --reference-devices 8"
    )
    target = load_target(Path("target.yaml"))
    assert target.job.argv == ("python", "my run.py", "-c", "{config}", "--tag", "a: #b")
    assert (target.name, target.workdir, target.request.resources) == ("mine", tmp_path, {"NPU": 4})
    assert (target.reference.value, target.reference.tolerance, target.file.reference.devices) == (95, 0.95, 8)


def test_a_distributed_config_gets_a_launcher():
    Path("我的 repo/configs/net.yaml").write_text(MINDCV + "distribute: True\n")
    assert "assumes a server of NPUs" in init(f"{NET} --reference gpu.log")
    target = load_target(Path("target.yaml"))
    assert (target.job.argv[0], target.request.resources) == ("msrun", {"NPU": 8})
    assert "--join=True" in target.job.argv


def test_an_unknown_repo_gets_knobs_by_their_usual_names():
    Path("config.yaml").write_text(CONFIG)
    init("config.yaml --metric val_loss --value 0.25")
    target = load_target(Path("target.yaml"))
    assert (target.start["amp_level"], target.start["lr"], target.has_seed_knob) == ("O2", 0.001, True)
    assert (target.reference.mode, target.reference.value) == ("min", 0.25)


@pytest.mark.parametrize("options", ["", "--take curve", "--metric score"])
def test_a_log_with_no_known_names_still_gives_a_file_to_put_patterns_in(options):
    Path("config.yaml").write_text(CONFIG)
    Path("own.log").write_text("".join(f"[it {n}/9] J={1 / n:.3f}\n>> held {n / 10}\n" for n in range(1, 10)))
    said = init(f"config.yaml --reference own.log {options}")
    assert r"J=(\S+)" in said
    assert "Next: edit it" in said
    written = yaml.safe_load(Path("target.yaml").read_text())
    written["trial"]["log"] = {"step": r"it (\d+)", "loss": r"J=(\S+)", "metric": r"held (\S+)"}
    written["reference"] |= {"metric": "score"} if "curve" in options else {"metric": "score", "mode": "max"}
    Path("target.yaml").write_text(yaml.dump(written))
    assert load_target(Path("target.yaml")).reference.value == (0 if "curve" in options else 0.9)


def test_a_log_of_no_known_format_is_read_by_its_names():
    Path("config.yaml").write_text(CONFIG)
    Path("own.log").write_text("".join(f"it {n}/9 loss={1 / n:.3f}\nval_acc {n / 10}\n" for n in range(1, 10)))
    assert "`it` as the step, `val_acc` as the metric" in init("config.yaml --reference own.log")
    assert load_target(Path("target.yaml")).reference.value == 0.9


@pytest.mark.parametrize("config", ["", "config.yaml"])
def test_flags_with_the_usual_names_become_knobs_and_beat_keys(config):
    Path("config.yaml").write_text(CONFIG)
    init(f"{config} --metric acc --value 80 --command 'python run.py {config} --learning-rate=0.5 --seed 3'")
    target = load_target(Path("target.yaml"))
    assert (target.start["lr"], target.own_seed) == (0.5, 3)


def test_a_log_with_no_metric_is_matched_by_its_curve():
    Path("gpu.log").write_text("".join(line for line in mindcv_log(1, 2).splitlines(True) if "loss" in line))
    init(f"{NET} --reference gpu.log")
    assert load_target(Path("target.yaml")).reference.take == "curve"


def test_with_no_reference_no_figure_is_made_up():
    assert "Fill in reference.metric and reference.mode and reference.value" in init(NET)
    assert yaml.safe_load(Path("target.yaml").read_text())["reference"]["value"] is None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name your training config"),
        ("gone.yaml", "cannot read gone.yaml"),
        (f"{NET} --reference gone.log", "gone.log"),
        (f"{NET} --reference gpu.log --metric Top_9", "Top_9.*Top_1_Accuracy"),
        (f"{NET} --reference gpu.log --tolerance wide", "not written.*reference.tolerance"),
        (f"{NET} --command 'python train.py'", "never reads the trial's config"),
        (f"{NET} --metric err --mode min --value 0", "Give --tolerance"),
        (f"{NET} -o gpu.log", "overwrites nothing"),
        ("--demo downsampler -o '我的 repo'", "overwrites nothing"),
        ("--demo downsample", "Did you mean 'downsampler'"),
    ],
)
def test_a_mistake_writes_nothing(tmp_path, line, message):
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(BadInputError, match=message):
        init(line)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_demo_is_copied_to_run_on_this_interpreter():
    init("--demo downsampler")
    copy, original = (load_target(folder / "downsampler/target.yaml") for folder in (Path(), bundled("targets")))
    assert copy.job.argv == (sys.executable, *original.job.argv[1:])
    assert copy.problem() == original.problem()


def test_an_example_for_a_real_repo_is_one_file():
    init("--demo modelzoo-alexnet")
    assert Path("modelzoo-alexnet.yaml").read_bytes() == (bundled("targets") / "modelzoo-alexnet.yaml").read_bytes()


def reference_for(lines, options=""):
    """Of a log with these lines after each of five epochs. `{up}` rises, and `{down}` falls."""
    epochs = (
        f"epoch {n} loss {2 / n:.3f}\n{lines}\n".format(n=n, up=90 - 2**-n, down=10 + 8 / n**3) for n in range(1, 6)
    )
    Path("own.log").write_text("".join(epochs))
    said = init(f"--reference own.log {options} -- python '我的 repo/train.py' --lr 0.1")
    return yaml.safe_load(Path("target.yaml").read_text())["reference"], said


@pytest.mark.parametrize(
    ("line", "options", "mode"),
    [
        ("epoch {n} val_mape {down}", "", "min"),
        ("epoch {n} val_score {down}", "", "min"),  # the trend outranks the name
        ("epoch {n} val_acc 0.5", "", "max"),
        ("epoch {n} val_zeta 0.5", "--metric val_zeta", None),
    ],
)
def test_the_mode_is_the_trends_or_else_the_names_or_else_blank(line, options, mode):
    reference, said = reference_for(line, options)
    assert (reference["mode"], "Fill in reference.mode" in said, "Next: edit it" in said) == (mode, not mode, not mode)


@pytest.mark.parametrize(
    ("lines", "blanks"),
    [
        ("[easy] test acc {up}\n[hard] test acc 6{n}", ["value"]),
        ("epoch {n} eval_easy_acc {up} eval_hard_acc 6{n}", ["metric", "value"]),
        ("epoch {n} eval_easy_acc {up} eval_hard_acc 89.9", []),
        ("epoch {n} val_acc {up} test_acc 6{n}", []),
        ("epoch {n} val_psnr {up} val_ssim 0.{n}", []),
    ],
)
def test_two_series_that_could_be_the_metric_and_disagree_are_asked_about(lines, blanks):
    reference, said = reference_for(lines)
    assert [key for key, value in reference.items() if value is None] == blanks
    assert ("they disagree" in said and "hard" in said, "Next: edit it" in said) == (bool(blanks), bool(blanks))


@pytest.mark.parametrize(
    "command",
    [
        "python train.py --hub-token {}",
        "HF_TOKEN={} python train.py",
        "python train.py --data https://me:{}@example.com/set",
        "bash -c 'python train.py api_key={}'",
    ],
)
def test_a_typed_secret_is_not_written_and_comes_from_a_variable(command, monkeypatch):
    secret = "hf_Zq81kLmw02TTx9"
    Path("train.py").touch()
    said = init(f"--reference gpu.log -- {command.format(secret)}")
    assert secret not in said + Path("target.yaml").read_text()
    (name,) = re.findall(r"Export it as (\w+)", said)
    with pytest.raises(BadInputError, match=f"Export {name} before"):
        load_target(Path("target.yaml"))
    monkeypatch.setenv(name, secret)
    job = load_target(Path("target.yaml")).job
    assert [*(f"{k}={v}" for k, v in job.env.items()), *job.argv] == shlex.split(command.format(secret))


def test_a_secret_that_the_shell_expanded_goes_back_to_its_variable(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0a1b2c3d4e5f")
    assert "Next: autotune run" in init("--reference gpu.log -- python '我的 repo/train.py' --login 0a1b2c3d4e5f")
    assert "--login {env:WANDB_API_KEY}" in Path("target.yaml").read_text()
