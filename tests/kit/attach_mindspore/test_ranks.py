import json
import os
import subprocess
from pathlib import Path

import autotune_kit
import pytest

from tests.worker.support import path_with_our_python
from tests.worker.test_launchers import OWN_NETWORK

SCRIPT = """
import mindspore as ms
from mindspore import communication, nn

communication.init("mccl")
ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
rank = communication.get_rank()
network = nn.SequentialCell(nn.Dense(1, 1, weight_init=0.0, has_bias=False), nn.Identity())
step = nn.TrainOneStepCell(ms.amp.auto_mixed_precision(network, "O2"), nn.SGD(network.trainable_params(), 0.1))
for gradient in (1.0, 100.0 if rank else 1.0, 1.0):
    step(ms.Tensor([[gradient]]))
open(f"weight{rank}", "w").write(str(network[0].weight.asnumpy().item()))
"""


def test_under_msrun_an_overflow_on_one_rank_skips_the_update_on_both(trial, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    environment = {
        **os.environ,
        "PATH": path_with_our_python(),
        "PYTHONPATH": str(Path(autotune_kit.__file__).with_name("_watch") / "site"),
        "AUTOTUNE_ATTACH": json.dumps({"knobs": {"loss_scale": 1024, "lr_factor": 2, "fp32_ops": ["1"]}}),
    }
    ranks = ["--worker_num=2", "--local_worker_num=2", "--join=True"]
    subprocess.run([*OWN_NETWORK, "msrun", *ranks, "train.py"], env=environment, check=True, timeout=600)
    assert [float((tmp_path / f"weight{rank}").read_text()) for rank in (0, 1)] == pytest.approx([-0.4] * 2)
    assert (trial.values("step"), trial.values("overflows")) == ([1, 2, 3], [0, 1, 0])
    assert (trial.values("observed")[0]["ranks"], trial.values("in_force")[-1]["pins"]) == (2, {"1": "float32"})
