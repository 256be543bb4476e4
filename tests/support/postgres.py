"""A PostgreSQL server of a test's own, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

PASSWORD = "correct-horse-91"


@contextmanager
def postgres():
    """Gives the server's URL, with its password."""
    programs = Path(shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"))).parent
    user = "nobody" if os.geteuid() == 0 else None  # The server refuses to run as root.
    with tempfile.TemporaryDirectory() as home, socket.socket() as free:
        Path(home, "password").write_text(PASSWORD)
        if user:
            shutil.chown(home, user)
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()

        def call(program, *args):
            subprocess.run([programs / program, "-D", "data", *args], cwd=home, user=user, check=True)

        call("initdb", "-U", "tuner", "--pwfile", "password", "-A", "scram-sha-256", "-E", "UTF8", "--no-sync")
        call("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {home} -F")
        try:
            yield f"postgresql://tuner:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            call("pg_ctl", "stop", "-m", "immediate")
