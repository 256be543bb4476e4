"""A job of 40 steps whose script a test can rewrite. It reaches 90 only at loss scale 1024; else its loss rises."""

import json
import math
import shlex
import sys
from unittest import mock

from tests.support.project import Project

SCRIPT = """\
import json, os, random, sys, time
config = json.load(open(sys.argv[1]))
good, steps, learnt = config["loss_scale"] == 1024, 40, 0
random.seed(repr(config))
print(json.dumps({"event": "start", "pids": [], **config}), file=open("journal.jsonl", "a"))
# before
for step in range(1, steps + 1):
    loss = 0.2 + 2 * 0.9 ** (step + learnt) + (0 if good else 0.2 * max(0, step - 15))
    # loss
    print(f"step {step} loss {loss * random.gauss(1, 0.002):.5f}", flush=True)
    # step
acc = random.gauss(90 if good else 70, 0.1)
# after
print(f"acc {acc:.4f}")
"""


class Toy(Project):
    """Keyword arguments are lines of code for the places that the script marks."""

    def __init__(self, path, **lines):
        super().__init__(path)
        self.script = path / "train.py"
        self.script.write_text(SCRIPT)
        for place, code in lines.items():
            self.replace(self.script, f"# {place}\n", f"{code}\n")
        self.config.write_text(json.dumps({"loss_scale": 1, "seed": 1}))
        self.edit(
            {
                "reference": {"metric": "acc", "mode": "max", "value": 90, "tolerance": 1},
                "trial.command": f"{shlex.quote(sys.executable)} -S train.py {{config}}",
                "trial.steps": 40,
                "trial.knobs": {"loss_scale": {"key": "loss_scale"}, "seed": {"key": "seed"}},
                "trial.log.metric": r"acc (\S+)",
                "search": {"loss_scale": [1, 1024]},
            }
        )

    def replace(self, path, old, new):
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def by_curve(self, factor=1.0, steps=40):
        lines = (f"step {step} loss {factor * (0.2 + 2 * math.pow(0.9, step)):.5f}\n" for step in range(1, steps + 1))
        (self.path / "reference.log").write_text("".join(lines))
        return self.edit({"reference": {"take": "curve", "log": "reference.log", "tolerance": "2%"}})

    def run(self, *options, **keywords):
        """It copies fewer losses into Optuna, which takes a transaction for each. No verdict rests on that copy."""
        with mock.patch("autotune.study.trial_store._GRID_POINTS", 4):
            return super().run(*options, **keywords)

    def answer(self, *options, **keywords):
        """The verdict with its changes, or the exit status with the message."""
        done = self.run(*options, **keywords)
        if done.returncode > 1:
            return done.returncode, done.stderr
        result = self.result()
        return result["verdict"], {change["knob"]: change["to"] for change in result["changes"]}

    @property
    def runs(self):
        return len(self.journal("start"))

    @property
    def said(self):
        result = self.result()
        return " ".join([result["summary"], *result["cautions"], *result["next_steps"]])


CURED = ("recovered", {"loss_scale": 1024})
