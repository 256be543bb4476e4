"""Records a script's first updates, or replays recorded ones on it, for `autotune record` and `autotune compare`.

An adapter of `_step` turns each training step into a function of the batch, which a session calls as often as it needs
to. Only what needs the arrays happens here: `autotune.compare` judges and words the result.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

from autotune_kit import _events
from autotune_kit._frameworks import FRAMEWORKS
from autotune_kit._watch.run import AttachedProcess


def install(process: AttachedProcess) -> None:
    for name in FRAMEWORKS:
        process.on_import(name, partial(_adapt, process))


def _adapt(process: AttachedProcess, framework: Any) -> None:
    import_module(f"autotune_kit._step.{framework.__name__}").ADAPTER(process, _session_of(process))


@lru_cache(maxsize=None)
def _session_of(process: AttachedProcess) -> Any:
    from autotune_kit._compare.recorder import Recording  # These import NumPy, which a launcher may lack.
    from autotune_kit._compare.replayer import Replaying

    options = process.request.options
    kind, given = (Recording, "limit") if process.request.mode == "record" else (Replaying, "recording")
    session = kind(options["result"], partial(_report, exits=options.get("exits", False)), options[given])
    atexit.register(session.end)
    return session


def _report(session: Any, failure: BaseException | None, *, exits: bool) -> None:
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
