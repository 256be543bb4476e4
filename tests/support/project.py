"""A user's repo around the scripted trainer, and the `autotune` command run on it."""

import io
import json
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import psutil
import yaml

from autotune.cli.main import main

AUTOTUNE = [sys.executable, "-m", "autotune"]
TRAINER = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("trainer.py"))])
_EMPTY_DATABASE = bytearray()


def autotune(*args, **options):
    done = subprocess.run([*AUTOTUNE, *map(str, args)], capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def shared_empty_database():
    """Optuna is slow to make its tables, so the studies of one process all start from a copy of the first one's."""
    from autotune.study.storage import create_database

    def copy(path):
        if not _EMPTY_DATABASE:
            create_database(path)
            _EMPTY_DATABASE.extend(path.read_bytes())
        path.write_bytes(_EMPTY_DATABASE)

    with mock.patch("autotune.study.storage.create_database", copy):
        yield


class Project:
    """Keyword arguments override the trainer's config. While a file `hold` exists, trials pause part-way."""

    def __init__(self, path, **config):
        path.mkdir(parents=True, exist_ok=True)
        self.path, self.out = path, path / "run"
        self.target, self.config = path / "target.yaml", path / "config.json"
        start = {"amp_level": "O2", "fp32_ops": [], "loss_scale": 1024, "lr": 0.1, "warmup": 0, "seed": 0}
        script = {"failure": "nan", "steps": 100, "pace": 0.002, "ranks": 0}
        self.config.write_text(json.dumps(start | script | config, indent=2) + "\n")
        target = {
            "name": "scripted",
            "reference": {"metric": "accuracy", "mode": "max", "value": 0.9, "tolerance": 0.02},
            "trial": {
                "command": f"{TRAINER} {{config}}",
                "config": "config.json",
                "steps": (script | config)["steps"],
                "knobs": {knob: {"key": knob} for knob in start},
                "log": {"step": r"step (\d+)", "loss": r"loss (\S+)$", "metric": r"accuracy (\S+)"},
            },
            "search": {"amp_level": {"choices": ["O0", "O2"]}, "fp32_ops": {"subset_of": ["Dense", "Softmax"]}},
        }
        self.target.write_text(yaml.safe_dump(target, sort_keys=False))

    def edit(self, changes):
        """Set dotted keys of the target file; None removes one."""
        target = yaml.safe_load(self.target.read_text())
        for dotted, value in changes.items():
            *parents, key = dotted.split(".")
            section = target
            for parent in parents:
                section = section.setdefault(parent, {})
            if value is None:
                del section[key]
            else:
                section[key] = value
        self.target.write_text(yaml.safe_dump(target, sort_keys=False))
        return self

    def arguments(self, *options, engine="local", parallel=1):
        common = ["run", self.target, "--out", self.out, "--engine", engine, "--parallel", parallel]
        return [str(word) for word in (*common, *options)]

    @shared_empty_database()
    def run(self, *options, **keywords):
        """In this process, which saves seconds of imports. `start` gives a process of its own."""
        arguments, stdout, stderr = self.arguments(*options, **keywords), io.StringIO(), io.StringIO()
        with mock.patch("sys.argv", ["autotune", *arguments]), redirect_stdout(stdout), redirect_stderr(stderr):
            try:
                main()
            except SystemExit as end:
                return subprocess.CompletedProcess(arguments, end.code or 0, stdout.getvalue(), stderr.getvalue())

    def start(self, *options, **keywords):
        command = [*AUTOTUNE, *self.arguments(*options, **keywords)]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, start_new_session=True)

    def journal(self, event):
        """What the trainer itself recorded at each `start` or `end`."""
        path = self.path / "journal.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    def survivors(self):
        return [pid for entry in self.journal("start") for pid in entry["pids"] if is_alive(pid)]

    def result(self):
        return json.loads((self.out / "result.json").read_text())

    def study(self):
        import optuna

        return optuna.load_study(study_name=None, storage=f"sqlite:///{self.out / 'study.db'}")
