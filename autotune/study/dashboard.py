"""The real optuna-dashboard on a study. It can fail trials and delete studies, so it listens on loopback only."""

from __future__ import annotations

from pathlib import Path
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from optuna_dashboard import wsgi

from autotune.study.manifest import load_manifest
from autotune.study.reading import study_id
from autotune.study.storage import storage_faults, storage_for
from autotune.values.errors import BadInputError
from autotune.values.layout import RunFolder

_LOOPBACK = "127.0.0.1"


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _Quiet(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


def open_dashboard(path: Path, port: int, url: str | None) -> tuple[WSGIServer, str]:
    """A server that is ready to serve, and the address of the study's page."""
    folder = RunFolder(path)
    manifest = load_manifest(folder)
    with storage_faults(folder):
        storage = storage_for(folder, manifest, url)
        page = f"dashboard/studies/{study_id(storage, folder, manifest)}"
    try:
        server = make_server(_LOOPBACK, port, wsgi(storage), _Server, _Quiet)
    except OSError as error:
        raise BadInputError(f"--port {port}: {error.strerror}. Choose another, or 0 for any free one.") from error
    return server, f"http://{_LOOPBACK}:{server.server_port}/{page}"
