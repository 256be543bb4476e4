"""A session's place in its process: how it reports, and how the script is ended before it can change a file."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import traceback
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Callable

from autotune_kit import _events
from autotune_kit._compare.recorder import Recording
from autotune_kit._compare.replayer import Replaying
from autotune_kit._compare.session import Session
from autotune_kit._watch.run import Run

SAVING = {  # functions that write their files from native code
    "torch": "save",
    "mindspore": "save_checkpoint",
    "mindspore.train.serialization": "save_checkpoint",
    "mindspore.train.callback._checkpoint": "save_checkpoint",
    "safetensors.torch": "save_file",
}
SCRATCH = ("/dev/", "/proc/", "__pycache__", "pymp-", "torch-shm")


@lru_cache(maxsize=None)
def session_of(run: Run) -> Session:
    options = run.request.options
    report = partial(_report, exits=options.get("exits", False))
    if run.request.mode == "record":
        session: Session = Recording(options["result"], options["limit"], report)
    else:
        session = Replaying(options["recording"], options["result"], report)
    for name, function in SAVING.items():
        run.on_import(name, partial(_guard_saving, run, session, function))
    if hasattr(sys, "addaudithook"):  # from Python 3.8
        sys.addaudithook(partial(_end_before_a_write, session, os.getpid(), time.time()))
    atexit.register(session.end)
    return session


def _report(session: Session, failure: BaseException | None, *, exits: bool) -> None:
    """Never returns. Where it can, it waits to be ended, as a shell script would go on after an exit."""
    if failure:
        traceback.print_exception(type(failure), failure, failure.__traceback__)
        _events.announce({"replay": {"failure": f"{type(failure).__name__}: {failure}"}})
    elif _events.listening():
        try:
            session.write()
        except OSError as error:
            _events.write({"replay": {"unwritable": error.strerror or str(error)}})
        else:
            _events.write({"replay": {}})
    sys.stdout.flush()
    sys.stderr.flush()
    if exits:
        os._exit(0)
    threading.Event().wait()


def _guard_saving(run: Run, session: Session, function: str, module: Any) -> None:
    run.patch(module, function, partial(_save, session))


def _save(session: Session, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Before training, a script may write new files, as it may want to read them again."""
    session.end()
    paths = [str(each) for each in (*args[1:], *kwargs.values()) if isinstance(each, (str, os.PathLike))]
    if paths and any(Path(paths[0] + suffix).is_file() for suffix in ("", ".ckpt")):
        return None
    return save(*args, **kwargs)


def _end_before_a_write(session: Session, pid: int, started: float, event: str, args: Any) -> None:
    """Until the first update, only for the user's own files: libraries write their caches then."""
    if event == "open":
        changes = args[2] & (os.O_WRONLY | os.O_RDWR) and not args[2] & os.O_APPEND and not isinstance(args[0], int)
    else:
        changes = event in ("os.remove", "os.rename", "os.truncate", "shutil.rmtree")
    if changes and session.has_begun and not any(part in str(args[0]) for part in SCRATCH) and _is_training_thread(pid):
        paths = args[:2] if event == "os.rename" else args[:1]
        if session.updates or event == "shutil.rmtree" or any(_is_older(path, started) for path in paths):
            session.end()


def _is_older(path: Any, moment: float) -> bool:
    try:
        return Path(os.fsdecode(path)).stat().st_ctime < moment
    except (OSError, TypeError, ValueError):  # no such file, or a descriptor
        return False


def _is_training_thread(pid: int) -> bool:
    return os.getpid() == pid and threading.current_thread() is threading.main_thread()
