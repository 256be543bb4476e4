from types import SimpleNamespace

from torch_npu.npu import amp  # noqa: F401

conv, matmul = SimpleNamespace(allow_hf32=True), SimpleNamespace(allow_hf32=False)
config, runtime = SimpleNamespace(allow_internal_format=True), SimpleNamespace(is_up=True, seed=None)


def is_available():
    return False


def manual_seed(seed):
    runtime.seed = seed


def manual_seed_all(seed):
    runtime.seed = seed


def shut_down():
    runtime.is_up = False


class Event:
    """The device always lags behind the host, and cannot be waited for once it has been shut down."""

    def query(self):
        return False

    def synchronize(self):
        if not runtime.is_up:
            raise RuntimeError("the runtime has been finalized")
