"""The real optuna-dashboard on a study. It can fail trials and delete studies, so it listens on loopback only."""

from __future__ import annotations

import gzip
import json
import re
from collections.abc import Iterable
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
from autotune.study import notes
from autotune.study.manifest import Manifest, has_driver, load_manifest
from autotune.study.snapshot import snapshot_of, study_id
from autotune.study.storage import is_writable, storage_faults, storage_for

if TYPE_CHECKING:
    from _typeshed.wsgi import StartResponse, WSGIApplication, WSGIEnvironment

_LOOPBACK = "127.0.0.1"
_JSON = [("Content-Type", "application/json")]
# The dashboard keeps each attr on one line, so a long one would push "Fail Trial" off the screen.
_WRAP_LONG_LINES = b"""<style>
:where(main.MuiBox-root, main .MuiBox-root) { min-width: 0; }
main p, main li { white-space: normal; overflow-wrap: anywhere; }
main pre code { white-space: pre-wrap !important; overflow-wrap: anywhere !important; }
</style>"""
# In optuna-dashboard 0.21, three messages leave out the server's reason, and a rename is announced as a deletion.
_MESSAGE_EDITS = {
    rb"(\.catch\((\w+)=>\{\w+\(`Failed to [a-z ]+ study [^`]*)`": rb"\1. ${\2.message}`",
    rb"(\.renameStudy\([^`]{1,200}`Success to )delete": rb"\1rename",
}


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
        if reason := self._refusal(request):
            respond("403 Forbidden", _JSON)
            return [json.dumps({"reason": reason}).encode()]
        started: list[Any] = []
        body = b"".join(self.app(environ, lambda *response: started.extend(response)))  # type: ignore[arg-type]
        status, headers = started[:2]
        if status.startswith("204"):  # The page parses every answer as JSON, so it takes an empty one for a failure.
            status, headers, body = "200 OK", _JSON, b"{}"
        elif status.startswith("200"):
            body = self._edited(request, body)
        respond(status, [(name, value) for name, value in headers if name.lower() != "content-length"])
        return [body]

    def _refusal(self, request: str) -> str | None:
        if not request.startswith("GET") and self.manifest.storage is None and not is_writable(self.folder):
            return f"You cannot write to {self.folder.path}, so its study can only be read."
        match = re.fullmatch(r"DELETE /api/studies/(\d+)|POST /api/studies/(\d+)/rename", request)
        if match and has_driver(self.folder) and self._is_ours(int(match[1] or match[2])):
            return "autotune run is at work on this study. Wait until it ends."
        return None

    def _is_ours(self, study: int) -> bool:
        try:
            return study == study_id(self.storage, self.folder, self.manifest)
        except BadInputError:  # Ours was deleted, and the database holds others.
            return False

    def _edited(self, request: str, body: bytes) -> bytes:
        if request.startswith("GET /dashboard"):
            return body.replace(b"</head>", _WRAP_LONG_LINES + b"</head>")
        if request == "GET /static/bundle.js":
            return _with_true_messages(body)
        if match := re.fullmatch(r"GET /api/studies/(\d+)/param_importances", request):
            return self._of_varied_params(body, int(match[1]))
        match = re.fullmatch(r"GET /api/studies/(\d+)", request)
        return self._in_present_state(body) if match and self._is_ours(int(match[1])) else body

    def _in_present_state(self, body: bytes) -> bytes:
        """The stored notes go stale when the tolerance changes, and when a driver is killed."""
        study, snapshot = json.loads(body), snapshot_of(self.storage, self.folder, load_manifest(self.folder))
        study["note"]["body"] = notes.merged(study["note"]["body"], notes.of_study(snapshot))
        for attr in study["user_attrs"]:
            if attr["key"] == "verdict":
                attr["value"] = snapshot.verdict.kind if snapshot.verdict else "none yet"
        ours = {trial.number: trial for trial in snapshot.history}
        for shown in (*study["trials"], *study["best_trials"]):
            if trial := ours.get(shown["number"]):
                shown["note"]["body"] = notes.with_present_ending(shown["note"]["body"], trial, snapshot)
                if trial.outcome is None and not snapshot.live:
                    shown["state"] = "Fail"
        return json.dumps(study).encode()

    def _of_varied_params(self, body: bytes, study: int) -> bytes:
        """Optuna gives a share of the importance even to a param that had the same value in every trial."""
        trials = self.storage.get_all_trials(study, deepcopy=False, states=[TrialState.COMPLETE])
        rankings = [
            [row for row in ranking if len({trial.params.get(row["name"]) for trial in trials}) > 1]
            for ranking in json.loads(body)["param_importances"]
        ]
        return json.dumps({"param_importances": rankings}).encode()


def _with_true_messages(script: bytes) -> bytes:
    if script.startswith(b"\x1f\x8b"):
        return gzip.compress(_with_true_messages(gzip.decompress(script)), compresslevel=1)
    for pattern, replacement in _MESSAGE_EDITS.items():
        script = re.sub(pattern, replacement, script)
    return script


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
