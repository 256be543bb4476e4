"""`record` and `compare` on functions or files, many to a process: importing the frameworks costs more than a case."""

import gc
import runpy
import tempfile
from importlib import import_module
from pathlib import Path

import mindspore as ms
from autotune_kit._compare import mindspore, torch
from autotune_kit._compare.recorder import Recording
from autotune_kit._compare.replayer import Replaying
from autotune_kit._watch.request import parse_request
from autotune_kit._watch.run import Run

from autotune.compare import findings_of, read_recording


class Ended(BaseException):
    pass


def _end(session, failure):
    if failure:
        raise failure
    session.write()
    raise Ended


class Comparing:
    """The frameworks are patched until this is closed."""

    def __init__(self):
        ms.device_context.cpu.op_tuning.threads_num(1)  # more only wait for each other, on models this small
        self._folder = tempfile.TemporaryDirectory()
        self.folder = self._folder.name
        self._run = Run(parse_request('{"mode": "replay"}'))
        idle = Recording("", 0, _end)
        self._hooks = [each.Hooks(self._run, idle) for each in (torch, mindspore)]
        self._recordings = 0
        import_module("torch._dynamo")  # as the first optimizer would
        gc.freeze()  # each case searches the heap for its model

    def close(self):
        gc.unfreeze()
        self._run.remove_hooks()
        self._folder.cleanup()

    def record(self, script, mebibytes=1024):
        self._recordings += 1
        path = Path(self._folder.name, f"{self._recordings}.npz")
        self._attach(script, Recording(str(path), int(mebibytes * 2**20), _end))
        return path

    def compare(self, recording, script):
        result = Path(self._folder.name, "replay.json")
        self._attach(script, Replaying(str(recording), str(result), _end))
        return findings_of(read_recording(recording), result)

    def _attach(self, script, session):
        for hooks in self._hooks:
            hooks.start(session)
        try:
            runpy.run_path(str(script), run_name="__main__") if isinstance(script, Path) else script()
            session.end(is_finished=True)
        except Ended:
            return
        finally:
            for hooks in self._hooks:
                hooks.start(Recording("", 0, _end))
            gc.collect()
        raise AssertionError("no training step was seen")
