"""A study of the sleeping trainer."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.project import AUTOTUNE, Project

TRAINER = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("trainer.py"))])


class Study(Project):
    """The cards' lock files lie beside `path`, so that studies on one cluster share them."""

    def __init__(self, path, cards, **config):
        super().__init__(path, **config)
        self.edit({"trial.command": f"{TRAINER} {{config}} {{out}}", "trial.resources": {"NPU": cards}})
        if config.get("checkpoints"):
            self.edit({"trial.resume": {"checkpoint": "{out}/*.ckpt", "args": "{checkpoint}"}})

    def drive(self, *options, cluster=None, engine="ray", parallel):
        """Starts a driver, or resumes."""
        options += ("--address", cluster.address) if cluster else ()
        command = [*AUTOTUNE, *self.arguments(*options, engine=engine, parallel=parallel)]
        env = os.environ | (cluster.variables if cluster else {})
        with (self.path / "driver.log").open("ab") as log:
            return subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)

    def said(self):
        return (self.path / "driver.log").read_text()
