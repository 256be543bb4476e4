"""Starts and ends the keeper, with the settings that keep Ray quiet. None of them touches the driver's process."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from autotune.engines.messages import Open, Order
from autotune.engines.nodes import Node
from autotune.values.spec import MASKS

_ENDING_TRIALS_SECONDS = 180
_HANGING_UP_SECONDS = 20


class KeeperProcess:
    """In a session of its own, so that Ctrl-C reaches only the driver. It ends when its connection does."""

    def __init__(self, opening: Open) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="autotune-ray-", dir=_temp_root()))
        self.connection, theirs = Pipe()
        with theirs, (self._folder / "keeper.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", "from autotune.engines.cluster.keeper import main; main()"],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env=_environment(opening.where),
                start_new_session=True,
            )
        self.send(opening)

    def send(self, message: Open | Order) -> None:
        with suppress(OSError):  # whoever reads the connection learns that the keeper has gone
            self.connection.send(message)

    def last_words(self) -> str:
        with suppress(OSError, IndexError):
            return (self._folder / "keeper.log").read_text(errors="replace").strip().splitlines()[-1]
        return "it was killed"

    def stop(self, *, has_trials: bool) -> None:
        """SIGTERM asks it to end its trials first. Hanging up ends it at once, even while Ray is still connecting."""
        try:
            if has_trials:
                self._process.terminate()
            else:
                with suppress(OSError), socket.socket(fileno=os.dup(self.connection.fileno())) as line:
                    line.shutdown(socket.SHUT_WR)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_ENDING_TRIALS_SECONDS if has_trials else _HANGING_UP_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)


def _temp_root() -> str:
    """Ray's sockets lie there, and a socket's path holds 107 bytes. Ray also splits paths at spaces."""
    root = tempfile.gettempdir()
    return root if re.fullmatch(r"[\w/.-]{1,48}", root, re.ASCII) else "/tmp"


def _environment(where: str | Node) -> dict[str, str]:
    quiet = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: take 127.0.0.1, and probe no route for an address
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
    }
    if isinstance(where, str):
        # The keeper has another working directory.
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
