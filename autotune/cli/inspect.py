"""`autotune status`, `report` and `dashboard`: look at a study, running or finished."""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import Folder, Json, Storage


def status(folder: Folder, storage: Storage = None, as_json: Json = False) -> None:
    """Show what is running, what is known so far, and the budget left."""
    from autotune.report.terminal import print_verdict, status_json
    from autotune.study import read_snapshot

    snapshot = read_snapshot(folder, storage)
    if as_json:
        print(status_json(snapshot))
    else:
        print_verdict(snapshot, with_budget=True)


def report(
    folder: Folder,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a short form for a pull request.")] = False,
    storage: Storage = None,
    as_json: Json = False,
) -> None:
    """Write report.html, one self-contained page on the study."""
    from autotune.core.files import write_atomically, writing
    from autotune.core.layout import RunFolder
    from autotune.report.html import page
    from autotune.report.markdown import summary
    from autotune.study import read_snapshot

    snapshot, path = read_snapshot(folder, storage), RunFolder(folder).report
    if markdown:
        print(json.dumps({"markdown": summary(snapshot)}) if as_json else summary(snapshot).rstrip())
        return
    try:
        write_atomically(path, page(snapshot))
    except OSError as error:
        print(f"Cannot write {path}: {error.strerror}. The page goes to a temporary folder.", file=sys.stderr)
        with writing(Path(tempfile.gettempdir())):
            path = Path(tempfile.mkdtemp(prefix="autotune-"), path.name)
            write_atomically(path, page(snapshot, is_elsewhere=True))
    print(json.dumps({"report": str(path.resolve())}) if as_json else path)


def dashboard(
    folder: Folder,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="On 127.0.0.1; 0 takes a free one.")] = 8080,
    storage: Storage = None,
    as_json: Json = False,
) -> None:
    """Start optuna-dashboard on the study, on loopback."""
    from autotune.study.dashboard import open_dashboard

    server, url = open_dashboard(folder, port, storage)
    with server, suppress(KeyboardInterrupt):
        print(json.dumps({"url": url}) if as_json else f"{url}\nCtrl-C ends the dashboard, not the study.", flush=True)
        server.serve_forever()
