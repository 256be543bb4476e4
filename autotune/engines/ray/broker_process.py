"""Starts and ends the broker, with the settings that keep Ray quiet, and defines what it and the driver exchange."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path

from autotune.core.errors import BrokenSetupError
from autotune.core.spec import MASKS, Ended, JobSpec, LaunchSpec, NodeFacts, Progress
from autotune.engines.devices import Node
from autotune.worker.orphans import kill_session

_ENDING_TRIALS_SECONDS = 180
_HANGING_UP_SECONDS = 20


@dataclass(frozen=True)
class Open:
    where: str | Node  # a cluster's address, or the machine to embed one on
    environ: Mapping[str, str]  # the driver's, which the trainers of an embedded Ray get
    patience: float  # seconds of silence after which a worker, or the cluster's head, counts as lost


@dataclass(frozen=True)
class Cancel:
    number: int


@dataclass(frozen=True)
class Inspect:
    launch: LaunchSpec | None


@dataclass(frozen=True)
class Members:
    """The live nodes: sent once Ray is ready, and after each change."""

    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class Inspected:
    facts: tuple[NodeFacts, ...]


Order = JobSpec | Cancel | Inspect
Report = Members | Inspected | Progress | Ended | BrokenSetupError  # An error is the broker's last report.


class BrokerProcess:
    """It has a session of its own, so that Ctrl-C reaches only the driver. It ends when its connection does."""

    def __init__(self, opening: Open) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="autotune-ray-", dir=_temp_root()))
        self.connection, theirs = Pipe()
        with theirs, (self._folder / "broker.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", "from autotune.engines.ray.broker import main; main()"],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env=_environment(opening.where),
                start_new_session=True,
            )
        self.send(opening)

    def send(self, message: Open | Order) -> None:
        with suppress(OSError):  # whoever reads the connection learns that the broker has gone
            self.connection.send(message)

    def last_message(self) -> str:
        with suppress(OSError, IndexError):
            return (self._folder / "broker.log").read_text(errors="replace").strip().splitlines()[-1]
        return "it was killed"

    def stop(self, *, has_trials: bool) -> None:
        """SIGTERM asks it to end its trials first. Hanging up ends it at once, even while Ray is still connecting."""
        try:
            if has_trials:
                self._process.terminate()
                self._wait(_ENDING_TRIALS_SECONDS)
        finally:  # after a Ctrl-C too: it then ends its Ray whether or not anyone waits
            with suppress(OSError), socket.socket(fileno=os.dup(self.connection.fileno())) as line:
                line.shutdown(socket.SHUT_WR)
        self._wait(_HANGING_UP_SECONDS)
        if self._folder.exists():  # it was killed before it had cleared up, or is stuck
            kill_session(self._process.pid)
            shutil.rmtree(self._folder, ignore_errors=True)
        self._process.wait()

    def _wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)


def _temp_root() -> str:
    """Ray's sockets lie there, and a socket's path holds 107 bytes. Ray also splits paths at spaces."""
    root = tempfile.gettempdir()
    return root if re.fullmatch(r"[\w/.-]{1,48}", root, re.ASCII) else "/tmp"


def _import_path() -> str:
    """Our import path without folders inside packages. MindSpore adds its own, and one of them has a `math.py`."""
    folders = (Path(entry).absolute() for entry in sys.path)
    return os.pathsep.join(str(folder) for folder in folders if not (folder / "__init__.py").exists())


def _environment(where: str | Node) -> dict[str, str]:
    quiet = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: take 127.0.0.1, and probe no route for an address
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONPATH": _import_path(),
    }
    if isinstance(where, str):
        # The broker has another working directory.
        paths = ("RAY_AUTH_TOKEN_PATH", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT")
        absolute = {name: str(Path(os.environ[name]).absolute()) for name in paths if os.environ.get(name)}
        return {"RAY_AUTH_MODE": "token", **os.environ, **absolute, **quiet}
    # Settings meant for another Ray, or a proxy, would take this one off loopback.
    own = {name: value for name, value in os.environ.items() if not re.match(r"RAY_|(?i:.*_proxy$)", name)}
    return {
        **own,
        **quiet,
        **{mask: ",".join(where.cards[kind]) for kind, mask in MASKS.items()},
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",
    }
