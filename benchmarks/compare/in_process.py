"""`record` and `compare` on functions or files, many to a process: importing the frameworks costs more than a case."""

import gc
import runpy
import tempfile
from importlib import import_module
from pathlib import Path

import mindspore as ms
from autotune_kit._apply.patcher import Patcher
from autotune_kit._compare.recorder import Recording
from autotune_kit._compare.replayer import Replaying
from autotune_kit._step.mindspore import MindSporeAdapter
from autotune_kit._step.torch import TorchAdapter

from autotune.compare import findings_of, read_recording


class Ended(BaseException):
    pass


def _end(session, failure):
    if failure:
        raise failure
    session.write()
    raise Ended


class Comparing:
    def __init__(self):
        ms.device_context.cpu.op_tuning.threads_num(1)  # more only wait for each other, on models this small
        self._folder = tempfile.TemporaryDirectory()
        self.folder = self._folder.name
        self._recordings = 0
        import_module("torch._dynamo")  # as the first optimizer would
        gc.freeze()  # each case searches the heap for its model

    def close(self):
        gc.unfreeze()
        self._folder.cleanup()

    def record(self, script, mebibytes=1024):
        self._recordings += 1
        path = Path(self._folder.name, f"{self._recordings}.npz")
        self._attach(script, Recording(str(path), _end, int(mebibytes * 2**20)))
        return path

    def compare(self, recording, script):
        result = Path(self._folder.name, "replay.json")
        self._attach(script, Replaying(str(result), _end, str(recording)))
        return findings_of(read_recording(recording), result)

    def _attach(self, script, session):
        gc.collect()  # The case before has left its model behind.
        patcher = Patcher()
        for adapter in TorchAdapter, MindSporeAdapter:
            adapter(patcher, session)
        try:
            runpy.run_path(str(script), run_name="__main__") if isinstance(script, Path) else script()
            session.end(is_finished=True)
        except Ended:
            return
        finally:
            patcher.undo.close()
        raise AssertionError("no training step was seen")
