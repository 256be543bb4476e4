import importlib.util
import json
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import mindspore as ms
import pytest
from mindspore import amp, nn, ops

from autotune.core.attach import Observed
from autotune.core.serialize import from_json
from autotune.export.hook import hook_source
from tests.kit.attach_mindspore.scripts import by_keyword, cell, fragile, jit_loop, loop, model, scaler_loop

pytestmark = pytest.mark.xdist_group("mindspore")

EVERYTHING = {"amp_level": "O3", "fp32_ops": ["Gain"], "loss_scale": "dynamic", "lr_factor": 0.5, "warmup": 2}


@contextmanager
def imported(text, path):
    """Undoes the file's patches afterwards."""
    converters = [
        (module, name) for module in (amp, ms.train.amp) for name in ("auto_mixed_precision", "build_train_network")
    ]
    others = [(ms, "value_and_grad"), (ops, "value_and_grad"), (nn.Cell, "__setattr__"), (nn.Optimizer, "__init__")]
    with ExitStack() as undo:
        for owner, name in converters + others:
            undo.enter_context(mock.patch.object(owner, name, getattr(owner, name)))
        path.write_text(text)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        undo.enter_context(mock.patch.dict(sys.modules, {path.stem: module}))  # the compiler looks there
        spec.loader.exec_module(module)
        yield


def by_hand(job):
    job.network.to_float(ms.float16)
    return loop(job)


@pytest.mark.parametrize(
    ("style", "level", "changes"),
    [
        (model, "O2", EVERYTHING),
        (jit_loop, "O2", EVERYTHING),
        (by_keyword, "O2", EVERYTHING),
        (cell, "O2", {"fp32_ops": ["body.*"], "loss_scale": 8}),
        (scaler_loop, "O2", {"loss_scale": 1}),
        (loop, "auto", {"fp32_ops": ["head"]}),
        (by_hand, "O0", {"amp_level": "O0"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_hook_file_gives_the_losses_of_attach(attached, trial, tmp_path, style, level, changes):
    def script():
        return style(fragile(steps=4, level=level))

    expected = attached(script, **changes)
    text = hook_source(changes, from_json(Observed, json.dumps(trial.values("observed")[0])))
    assert len(text.splitlines()) <= 80
    assert "autotune" not in text
    with imported(text, tmp_path / f"fix_{style.__name__}.py"):
        assert script() == expected
    assert len(set(expected)) > 1
