"""A session's place in its process: how it starts, reports and ends."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from functools import lru_cache, partial

from autotune_kit import _events
from autotune_kit._compare.recorder import Recording
from autotune_kit._compare.replayer import Replaying
from autotune_kit._compare.session import Session
from autotune_kit._watch.run import Run


@lru_cache(maxsize=None)
def session_of(run: Run) -> Session:
    options = run.request.options
    report = partial(_report, exits=options.get("exits", False))
    if run.request.mode == "record":
        session: Session = Recording(options["result"], options["limit"], report)
    else:
        session = Replaying(options["recording"], options["result"], report)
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
