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
        self.edit({"trial.command": f"{TRAINER} {{config}}", "trial.resources": {"NPU": cards}})

    def drive(self, cluster, parallel):
        """Starts a driver, or resumes."""
        arguments = self.arguments("--address", cluster.address, engine="ray", parallel=parallel)
        with (self.path / "driver.log").open("ab") as log:
            return subprocess.Popen([*AUTOTUNE, *arguments], env=os.environ | cluster.variables, stdout=log, stderr=log)

    def said(self):
        return (self.path / "driver.log").read_text()
