from contextlib import nullcontext
from types import SimpleNamespace

import torch

from torch_npu import device as card
from torch_npu.npu import amp, utils  # noqa: F401


class _Convolutions:
    """The switch is the chip's own, if there is one."""

    _idle = SimpleNamespace(allow_hf32=True)
    allow_hf32 = property(
        lambda self: (card.chip or self._idle).allow_hf32,
        lambda self, value: setattr(card.chip or self._idle, "allow_hf32", value),
    )


conv, matmul = _Convolutions(), SimpleNamespace(allow_hf32=False)
config, runtime = SimpleNamespace(allow_internal_format=True), card.runtime
set_option, device = runtime.options.update, nullcontext


def is_available():
    return bool(card.NAME)


is_initialized = is_available


def device_count():
    return int(is_available())


def current_device():
    return 0


def get_amp_supported_dtype():
    return [torch.float16] if card.NAME == "910A" else [torch.float16, torch.bfloat16]


def _is_in_bad_fork():
    return False


def manual_seed(seed):
    card.generator.manual_seed(seed)


def manual_seed_all(seed):
    card.generator.manual_seed(seed)


def get_rng_state(device="npu"):
    return card.generator.get_state()


def set_rng_state(state, device="npu"):
    card.generator.set_state(state)


def current_stream(device=None):
    return SimpleNamespace(record_event=Event)


def shut_down():
    runtime.is_up = False


class Event:
    """The device always lags behind the host, and cannot be waited for once it has been shut down."""

    def query(self):
        return False

    def synchronize(self):
        if not runtime.is_up:
            raise RuntimeError("the runtime has been finalized")
