"""A trial's environment, files, evaluation and clean-up."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from autotune.core.secrets import redact, secrets_in
from autotune.core.spec import Evaluation, Request
from autotune.core.trial import Ending, Fault
from autotune.worker import placement
from autotune.worker.placement import lease_ports
from tests.support.project import wait_until
from tests.worker.support import run, spec_for

SHOW = """
import json, signal
seen = {"env": dict(os.environ), "args": sys.argv[1:], "cwd": os.getcwd(), "stdin": sys.stdin.read()}
seen["blocked"] = list(signal.pthread_sigmask(signal.SIG_BLOCK, []))
seen["ignored"] = signal.getsignal(signal.SIGQUIT) == signal.SIG_IGN
seen["descriptors"] = len(os.listdir("/proc/self/fd"))
json.dump(seen, open(sys.argv[0] + ".json", "w"))
"""


def seen_by(spec):
    return json.loads((spec.launch.workdir / f"train{spec.number}.py.json").read_text())


def test_placeholders_files_and_variables_arrive_and_the_script_repeats_them(tmp_path):
    folder = tmp_path / "训练 a'b $HOME [1] lr=1"
    spec = spec_for(
        folder,
        SHOW,
        args=["--config={config}", "{out}", "{devices}", "{seed}", "{node_rank}@{master_addr}", "$(id); *", ""],
        files={"net.yaml": "\ufefflr: 1\r\n"},
        config_name="net.yaml",
        env={"SAVE": "{dir}/x", "ASCEND_RT_VISIBLE_DEVICES": "0"},
        request=Request({"NPU": 4}),
    )
    run(spec, cards=(10, 9, 11, 8))
    seen = seen_by(spec)
    config, out = spec.launch.folder / "net.yaml", spec.launch.folder / "out"
    assert seen["args"] == [f"--config={config}", str(out), "4", "7", "0@127.0.0.1", "$(id); *", ""]
    assert (seen["cwd"], seen["env"]["SAVE"]) == (str(folder), f"{spec.launch.folder}/x")
    assert seen["env"]["ASCEND_RT_VISIBLE_DEVICES"] == "8,9,10,11"
    assert (config.read_bytes(), list(out.iterdir())) == ("\ufefflr: 1\r\n".encode(), [])

    subprocess.run([spec.launch.folder / "command.sh"], stdin=subprocess.DEVNULL, check=True)
    again = seen_by(spec)
    assert (again["args"], again["cwd"]) == (seen["args"], seen["cwd"])
    differing = {name for name, value in seen["env"].items() if again["env"].get(name) != value}
    assert differing - {"_", "OLDPWD", "SHLVL"} == {"AUTOTUNE_TRIAL"}


def test_a_trainer_gets_nothing_of_what_ray_gives_its_workers(tmp_path, monkeypatch):
    spec = spec_for(tmp_path, SHOW)
    with subprocess.Popen(["sleep", "300"], env={"PYTHONBREAKPOINT": "the node's own"}) as raylet:
        wait_until(Path(f"/proc/{raylet.pid}/environ").read_bytes)  # It is empty until the exec is complete.
        rays = {"RAY_RAYLET_PID": str(raylet.pid), "RAY_JOB_ID": "1", "OMP_NUM_THREADS": "1", "PYTHONBREAKPOINT": "ray"}
        for name, value in {**rays, "RANK": "3", "PYTHONPATH": "/cann/python"}.items():
            monkeypatch.setenv(name, value)
        mask, handler = (
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]),
            signal.signal(signal.SIGQUIT, signal.SIG_IGN),
        )
        try:
            run(spec)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            signal.signal(signal.SIGQUIT, handler)
            raylet.kill()
    seen = seen_by(spec)
    assert {name: value for name, value in seen["env"].items() if name in (*rays, "RANK")} == {
        "PYTHONBREAKPOINT": "the node's own"
    }
    assert (seen["blocked"], seen["ignored"], seen["stdin"], seen["descriptors"]) == ([], False, "", 4)
    assert seen["env"]["PYTHONPATH"].endswith("/kit:/cann/python")
    assert seen["env"]["ASCEND_RT_VISIBLE_DEVICES"] == seen["env"]["CUDA_VISIBLE_DEVICES"] == ""


def test_trials_side_by_side_share_no_port_and_no_compile_cache(tmp_path):
    specs = [spec_for(tmp_path, SHOW, "wait_for('go')", args=["{port}"], number=number) for number in range(3)]
    shared = {"MS_COMPILER_CACHE_PATH": "/shared", "HCCL_HOST_SOCKET_PORT_RANGE": "60000-60050"}
    with ThreadPoolExecutor(3) as pool:
        for spec in specs:
            pool.submit(run, spec, environ=shared)
        wait_until(lambda: len(list(tmp_path.glob("*.json"))) == 3)
        (tmp_path / "go").touch()
    seen = list(map(seen_by, specs))
    bases = [int(one["env"]["HCCL_IF_BASE_PORT"]) for one in seen]
    assert len({int(one["args"][0]) for one in seen}.union(*(range(base, base + 32) for base in bases))) == 3 * 33
    assert [one["env"]["HCCL_HOST_SOCKET_PORT_RANGE"] for one in seen] == [f"{base}-{base + 31}" for base in bases]
    assert len({one["env"]["MS_COMPILER_CACHE_PATH"] for one in seen}) == 3


def test_a_block_that_is_leased_or_has_a_port_in_use_is_passed_over(monkeypatch):
    with ExitStack() as held:
        first, second, third = (held.enter_context(closing(lease_ports("a"))) for _ in range(3))
        held.enter_context(socket.create_server(("127.0.0.1", second.port - 5)))
        second.close()
        third.close()
        monkeypatch.setattr(placement, "_PORTS", [first.port, second.port, third.port])
        for _ in range(8):
            with closing(lease_ports("b")) as lease:
                assert lease.port == third.port


def test_no_secret_reaches_a_file_or_the_outcome_and_the_script_still_passes_it(tmp_path, monkeypatch):
    inherited = {"HF_TOKEN": "hf_inherited123", "DATABASE": "postgresql://me:p%40ssword9@db/x"}
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    code = """
        for letter in os.environ["HF_TOKEN"]:
            print(letter, end="")
            time.sleep(0.005)
        print(os.environ, "p@ssword9", file=open("rank.log", "w"), flush=True)
        raise RuntimeError(f"{sys.argv[1]} {os.environ['WANDB_API_KEY']} {os.environ['DATABASE']}")
    """
    env = {"WANDB_API_KEY": "from-the-target"}
    spec = spec_for(tmp_path, SHOW, code, args=["--token=hf_inherited123"], env=env, log_files=("rank.log",))
    outcome = run(spec)
    assert "--token=*** *** postgresql://me:***@db/x" in outcome.detail
    written = "".join(path.read_text() for path in spec.launch.folder.glob("*.*"))
    assert "rank.log <==" in written
    assert [text for text in ("hf_inh", "ssword9", "from-the-target") if text in written + repr(outcome)] == []

    subprocess.run([spec.launch.folder / "command.sh"], env=os.environ | env, input=b"", capture_output=True)
    assert seen_by(spec)["args"] == ["--token=hf_inherited123"]


def test_ordinary_settings_are_not_taken_for_secrets():
    env = {"TOKENIZERS_PARALLELISM": "disabled", "MAX_TOKEN": "100000", "TOKEN_PATH": "/etc/token", "PWD": "/home/me"}
    env["METRIC_KEY"] = "accuracy"
    text = " ".join(env.values())
    assert redact(f"{text} redis://:pw@host", secrets_in(env)) == f"{text} redis://:***@host"


def evaluation(code, checkpoint="{out}/*.ckpt"):
    return Evaluation(
        (sys.executable, "-S", "-c", f"import os, sys\n{code}", "{checkpoint}"), r"top1=(\S+)", checkpoint
    )


SAVE = """
open("trained", "a").write("once")
train(accuracy=0.1)
for epoch in (9, 10):
    open(f"{sys.argv[1]}/{epoch}.ckpt", "w").write(f"top1=0.5\\ntop1=0.9{epoch}")
"""


def test_a_failed_evaluation_is_retried_without_retraining_on_the_newest_checkpoint(tmp_path):
    flaky = (
        "os.path.exists('tried') or (os.mkdir('tried'), print('top1=1'), sys.exit(1)); print(open(sys.argv[1]).read())"
    )
    outcome = run(spec_for(tmp_path / "[a]", SAVE, args=["{out}"], evaluation=evaluation(flaky)))
    assert (outcome.ending, outcome.metric) == (Ending.FINISHED, 0.91)
    assert (tmp_path / "[a]" / "trained").read_text() == "once"


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (evaluation("print('top1=1'); raise KeyError('data')"), "KeyError: 'data'"),
        (evaluation("print('top5=1')"), "trial.evaluate.metric"),
        (evaluation("print('top1=n/a')"), "no number"),
        (evaluation("", "{out}/*.pt"), "trial.evaluate.checkpoint"),
    ],
)
def test_an_evaluation_that_keeps_failing_is_a_broken_setup_and_keeps_the_checkpoints(tmp_path, broken, words):
    spec = spec_for(tmp_path, SAVE, args=["{out}"], evaluation=broken, cleanup=("*",))
    outcome = run(spec)
    assert (outcome.fault, outcome.metric) == (Fault.EVALUATION, None)
    assert words in outcome.detail
    assert len(list(spec.launch.folder.glob("out/*.ckpt"))) == 2


def test_another_trials_checkpoint_is_never_scored(tmp_path):
    (tmp_path / "last").mkdir()
    (tmp_path / "last" / "weights").write_text("top1=0.9")
    os.utime(tmp_path / "last" / "weights", (0, 0))
    os.utime(tmp_path / "last", (0, 0))
    shared = evaluation("print(open(sys.argv[1] + '/weights').read())", "last")
    assert run(spec_for(tmp_path, "train()", evaluation=shared)).fault is Fault.EVALUATION
    assert (
        run(spec_for(tmp_path, "train(); open('last/weights', 'w').write('top1=0.4')", evaluation=shared)).metric == 0.4
    )


def test_a_short_run_is_not_evaluated(tmp_path):
    spec = spec_for(tmp_path, "train(3)", evaluation=evaluation("print('top1=1')", None))
    assert run(spec).metric is None
    assert not (spec.launch.folder / "evaluate.log").exists()


@pytest.mark.parametrize(
    ("accuracy", "left"), [(0.9, ["a.ckpt", "deep", "link", "link.ckpt", "notes"]), (0.5, ["link", "notes"])]
)
def test_cleanup_touches_losers_only_and_stays_inside_out(tmp_path, accuracy, left):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "best.ckpt").touch()
    code = f"""
        os.chdir(sys.argv[1])
        os.makedirs("deep/er")
        [open(name, "w") for name in ("a.ckpt", "notes", "deep/er/b.ckpt")]
        os.symlink("{tmp_path}/mine", "link")
        os.symlink("{tmp_path}/mine/best.ckpt", "link.ckpt")
        train(accuracy={accuracy})
    """
    globs = ("**/*.ckpt", "link/*", "../*.log", "..", "deep/..", "{dir}/*", f"{tmp_path}/mine/*", "{out}/deep")
    spec = spec_for(tmp_path, code, args=["{out}"], cleanup=globs)
    run(spec)
    assert sorted(os.listdir(spec.launch.folder / "out")) == left  # noqa: PTH208
    assert (tmp_path / "mine" / "best.ckpt").exists() and (spec.launch.folder / "train.log").exists()


def test_cleanup_does_not_follow_an_out_that_became_a_link(tmp_path):
    (tmp_path / "best.ckpt").touch()
    code = "os.rmdir(sys.argv[1]); os.symlink(os.getcwd(), sys.argv[1]); train(accuracy=0.1)"
    run(spec_for(tmp_path, code, args=["{out}"], cleanup=("*.ckpt",)))
    assert (tmp_path / "best.ckpt").exists()


def test_a_low_disk_pauses_the_trial_before_it_starts(tmp_path):
    news = []
    outcome = run(spec_for(tmp_path, "open('started', 'w')", min_free_gb=1e9), lambda: bool(news), news)
    assert outcome.ending is Ending.CANCELLED
    assert "paused" in news[0].note
    assert not (tmp_path / "started").exists()
