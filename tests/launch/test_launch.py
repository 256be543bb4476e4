"""The launch scripts, run with the real Ray where they can be, and linted where they cannot."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import yaml

from tests.support.project import TRAINER, Project

ROOT = Path(__file__).parents[2]
LAUNCH = ROOT / "launch"
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# Its own network with no way out, its own names, and its own processes, which all end with it.
# Ray learns a node's address from the route to 8.8.8.8, so in here that is one more address of ours.
SET_UP = """
ip link set lo up
ip addr add 10.0.0.1/32 dev lo
ip addr add 10.0.0.2/32 dev lo
ip route add local 8.8.8.8 dev lo src 10.0.0.1
printf '127.0.0.1 localhost\\n10.0.0.1 n1 %s\\n10.0.0.2 n2\\n' "$HOSTNAME" >hosts
printf 'passwd: files\\nhosts: files\\n' >nsswitch.conf
mount --bind hosts /etc/hosts
mount --bind nsswitch.conf /etc/nsswitch.conf
"$@"
exit
"""
ISOLATED = ("unshare", "-rn", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-ec", SET_UP, "bash")


def program(path, text):
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def environment(tmp_path):
    cann = tmp_path / "set env.sh"
    cann.write_text('export CANN_LIBRARIES=/cann/lib64:$CANN_LIBRARIES\n[ "$#" = 0 ] || exit 9\n')
    return {"PATH": PATH, "HOME": str(tmp_path), "CANN_ENV": str(cann)}


def node(tmp_path, env, *words):
    """With a stand-in for Ray, which prints what it was given."""
    ray = program(tmp_path / "ray", 'printf "%s\\n" "$@" "$RAY_AUTH_MODE" "$CANN_LIBRARIES"')
    return subprocess.run([LAUNCH / "node.sh", *words], env={"RAY": ray, **env}, capture_output=True, text=True)


def test_a_head_makes_one_private_token_and_never_prints_it(tmp_path, environment):
    first = node(tmp_path, environment | {"ASCEND_RT_VISIBLE_DEVICES": "4,5,6,7"}, "head", "--num-cpus=3")
    path = tmp_path / ".ray" / "auth_token"
    token = path.read_text()
    assert (len(token), path.stat().st_mode & 0o777) == (64, 0o600)
    assert token not in first.stdout + first.stderr
    assert {'{"NPU": 4, "TPU": 0}', "--num-cpus=3", "token", "/cann/lib64:"} <= set(first.stdout.splitlines())
    assert node(tmp_path, environment, "head").returncode == 0
    assert path.read_text() == token


@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        ([], {}, "usage"),
        (["worker", "no-port"], {}, "usage"),
        (["worker", "127.0.0.1:6379"], {}, "no token"),
        (["head"], {"CANN_ENV": "/no/set_env.sh"}, "CANN_ENV"),
        (["head"], {"NPUS": "eight"}, "whole number"),
        (["head"], {"RAY": "/no/ray"}, "Set RAY"),
    ],
)
def test_a_node_that_cannot_work_says_why_and_starts_nothing(tmp_path, environment, words, env, message):
    done = node(tmp_path, environment | env, *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def slurm_job(tmp_path, environment, *words):
    """Slurm's two commands are stand-ins, which run every step on this machine."""
    tools = tmp_path / "slurm"
    tools.mkdir()
    program(tools / "scontrol", "printf '%s\\n' n1 n2")
    program(tools / "srun", 'while [[ $1 == --* ]]; do shift; done; exec "$@" --num-cpus=1')
    job = {"SLURM_SUBMIT_DIR": str(ROOT), "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_CPUS_ON_NODE": "1", "NPUS": "8"}
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path
        env = (
            job | environment | {"PATH": f"{tools}:{PATH}", "RAY_TMPDIR": short, "RAY_raylet_start_wait_time_s": "300"}
        )
        command = [*ISOLATED, LAUNCH / "slurm.sbatch", *words]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=500)


def test_the_slurm_script_runs_a_study_on_a_real_head_and_worker(tmp_path, environment):
    record = 'echo "$ASCEND_RT_VISIBLE_DEVICES $CANN_LIBRARIES $(nice) $(env | grep -c -e ^RAY_ -e ^OMP_)" >>seen'
    command = program(tmp_path / "train.sh", f'{record}\nexec {TRAINER} "$1"')
    project = Project(tmp_path, amp_level="O0", steps=20)
    project.edit({"trial.command": f"{command} {{config}}", "trial.resources": {"NPU": 8}})
    done = slurm_job(tmp_path, environment, project.target, "--out", project.out)
    assert done.returncode == 0, done.stdout + done.stderr
    assert project.result()["verdict"] == "recovered"
    assert len(json.loads((project.out / "study.json").read_text())["nodes"]) == 2
    assert set((tmp_path / "seen").read_text().splitlines()) == {f"0,1,2,3,4,5,6,7 /cann/lib64: {os.nice(0)} 0"}


def test_the_slurm_script_gives_up_when_a_node_does(tmp_path, environment):
    done = slurm_job(tmp_path, environment | {"CANN_ENV": "/no/set_env.sh"}, "target.yaml")
    assert done.returncode == 3
    assert "CANN_ENV" in done.stderr and "a Ray node ended" in done.stderr


def test_the_scripts_and_the_container_file_pass_their_linters():
    subprocess.run(["shellcheck", LAUNCH / "node.sh", LAUNCH / "slurm.sbatch"], env={"PATH": PATH}, check=True)
    subprocess.run(["hadolint", LAUNCH / "Containerfile"], env={"PATH": PATH}, check=True)


def test_the_wheel_builds_from_the_files_that_the_container_copies(tmp_path):
    for line in re.findall(r"^COPY (.*) [^/]\S*$", (LAUNCH / "Containerfile").read_text(), re.MULTILINE):
        for name in line.split():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "--target", "wheel"], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    assert {"autotune/search_spaces/mindcv.yaml", "autotune_kit/__init__.py"} <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.parametrize("home", ["cann", "ascend-toolkit"])
def test_a_node_and_a_pod_find_cann_at_either_usual_path(tmp_path, home):
    (tmp_path / "Ascend" / home).mkdir(parents=True)
    (tmp_path / "Ascend" / home / "set_env.sh").write_text(f"export CANN_LIBRARIES={home}\n")
    ray = program(tmp_path / "ray", 'echo "$CANN_LIBRARIES"')
    (workers,) = yaml.safe_load((LAUNCH / "kuberay.yaml").read_text())["spec"]["workerGroupSpecs"]
    pod = workers["template"]["spec"]["containers"][0]["args"][0]
    env = {"PATH": os.defpath, "HOME": str(tmp_path), "RAY": ray, "KUBERAY_GEN_RAY_START_CMD": ray}
    for script in ((LAUNCH / "node.sh").read_text(), pod):
        command = ["bash", "-c", script.replace("/usr/local", str(tmp_path)), "node.sh", "head"]
        assert subprocess.run(command, env=env, capture_output=True, text=True).stdout == f"{home}\n"


def test_the_kuberay_manifest_agrees_with_itself():
    cluster = yaml.safe_load((LAUNCH / "kuberay.yaml").read_text())["spec"]
    assert tuple(map(int, cluster["rayVersion"].split("."))) >= (2, 53)  # or the pods need wget
    (workers,) = cluster["workerGroupSpecs"]
    (declared,) = shlex.split(workers["rayStartParams"]["resources"])
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert json.loads(declared)["NPU"] == limits["huawei.com/Ascend910"]
    for group in (cluster["headGroupSpec"], workers):
        pod = group["template"]["spec"]
        (container,) = pod["containers"]
        assert {mount["name"] for mount in container["volumeMounts"]} == {volume["name"] for volume in pod["volumes"]}
        assert {"name": "RAY_AUTH_MODE", "value": "token"} in container["env"]
        lint = ["shellcheck", "--shell=bash", "--exclude=SC1091", "-"]
        subprocess.run(lint, input=container["args"][0], text=True, env={"PATH": PATH}, check=True)
