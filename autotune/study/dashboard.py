"""The real optuna-dashboard on a study. It can fail trials and delete studies, so it listens on loopback only."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from socketserver import ThreadingMixIn
from typing import TYPE_CHECKING, Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from optuna.storages import BaseStorage
from optuna.trial import TrialState
from optuna_dashboard import wsgi

from autotune.core.errors import BadInputError
from autotune.core.layout import RunFolder
from autotune.study.lock import has_driver
from autotune.study.manifest import Manifest, load_manifest
from autotune.study.snapshot import study_id
from autotune.study.storage import storage_faults, storage_for

if TYPE_CHECKING:
    from _typeshed.wsgi import StartResponse, WSGIApplication, WSGIEnvironment

_LOOPBACK = "127.0.0.1"
# The dashboard keeps each attr on one line, so a long one would push "Fail Trial" off the screen.
_WRAP_LONG_LINES = b"""<style>
:where(main.MuiBox-root, main .MuiBox-root) { min-width: 0; }
main p, main li { white-space: normal; overflow-wrap: anywhere; }
main pre code { white-space: pre-wrap !important; overflow-wrap: anywhere !important; }
</style>"""


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


@dataclass(frozen=True)
class _Middleware:
    """Amends the few answers of the dashboard that would mislead, or would take the study from under its driver."""

    app: WSGIApplication
    storage: BaseStorage
    folder: RunFolder
    manifest: Manifest

    def __call__(self, environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO'].rstrip('/')}"
        if request.startswith("GET /dashboard"):
            return self._edited(environ, respond, lambda page: page.replace(b"</head>", _WRAP_LONG_LINES + b"</head>"))
        if match := re.fullmatch(r"GET /api/studies/(\d+)/param_importances", request):
            study = int(match[1])
            return self._edited(environ, respond, lambda body: self._of_varied_params(body, study))
        match = re.fullmatch(r"DELETE /api/studies/(\d+)|POST /api/studies/(\d+)/rename", request)
        if match and self._is_in_use(int(match[1] or match[2])):
            respond("409 Conflict", [("Content-Type", "application/json")])
            return [json.dumps({"reason": "`autotune run` is at work on this study. Wait until it ends."}).encode()]
        return self.app(environ, respond)

    def _is_in_use(self, study: int) -> bool:
        return has_driver(self.folder) and study == study_id(self.storage, self.folder, self.manifest)

    def _edited(self, environ: WSGIEnvironment, respond: StartResponse, edit: Callable[[bytes], bytes]) -> list[bytes]:
        started: list[Any] = []
        body = b"".join(self.app(environ, lambda *response: started.extend(response)))  # type: ignore[arg-type]
        status, headers = started[:2]
        respond(status, [(name, value) for name, value in headers if name.lower() != "content-length"])
        return [edit(body) if status.startswith("200") else body]

    def _of_varied_params(self, body: bytes, study: int) -> bytes:
        """Optuna gives a share of the importance even to a param that had the same value in every trial."""
        trials = self.storage.get_all_trials(study, deepcopy=False, states=[TrialState.COMPLETE])
        rankings = [
            [row for row in ranking if len({trial.params.get(row["name"]) for trial in trials}) > 1]
            for ranking in json.loads(body)["param_importances"]
        ]
        return json.dumps({"param_importances": rankings}).encode()


def open_dashboard(path: Path, port: int, url: str | None) -> tuple[WSGIServer, str]:
    """A server that is ready to serve, and the address of the study's page."""
    folder = RunFolder(path)
    manifest = load_manifest(folder)
    with storage_faults(folder):
        storage = storage_for(folder, manifest, url)
        page = f"dashboard/studies/{study_id(storage, folder, manifest)}"
    app = _Middleware(wsgi(storage), storage, folder, manifest)
    try:
        server = make_server(_LOOPBACK, port, app, _Server, _QuietHandler)
    except OSError as error:
        raise BadInputError(f"--port {port}: {error.strerror}. Choose another, or 0 for any free one.") from error
    return server, f"http://{_LOOPBACK}:{server.server_port}/{page}"
