"""Each case is the body of a `construct`, on which the probe names a line or nothing."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

from tests.kit.attach_mindspore.scripts import Job, Total, loop

pytestmark = [pytest.mark.xdist_group("mindspore"), pytest.mark.filterwarnings("error:autotune_kit")]

SCRIPT = """\
import mindspore as ms
import numpy as np
from mindspore import nn, ops

class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.table, self.head = nn.Dense(8, 8), nn.Embedding(64, 8), nn.Dense(8, 8)

    def construct(self, x):
        {body}
        return self.head(ops.tanh(self.first(x)))

ms.set_context(mode={mode})
ms.set_seed(0)
net = ms.amp.auto_mixed_precision(Net(), "{level}")
step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params(), 0.01))
for noise in np.random.default_rng(0).normal(size=(2, 32, 8)):
    step(ms.Tensor({offset} + noise, ms.{dtype}), ms.Tensor(noise, ms.float32))
"""
BODY = "train.py:11"
WIDENED = "x = x.astype(ms.float32); x = (x / ops.sqrt((x * x).mean())).astype(ms.float16)"


@pytest.fixture
def probed(attached, script_file, trial):
    def call(body, offset=0, level="O2", dtype="float32", mode=ms.PYNATIVE_MODE):
        with pytest.raises(SystemExit):
            attached(script_file(SCRIPT.format(**locals())), updates=2)
        found = trial.values("probe")[-1]
        return [(each["line"], each["op"], each["kind"]) for each in found["ranking"] if each["score"] >= 1]

    return call


def test_a_cast_inside_construct_is_found_in_a_script_with_no_level(probed, trial):
    assert probed("x = (x.half() - 3000).float()", 3000, level="O0") == [(BODY, "sub", "rounding")]
    assert trial.values("observed")[0]["levels"] == ["O0", "O1"]


def test_a_batch_that_was_rounded_before_the_step_is_no_all_clear(probed):
    assert probed("x = x - 3000", 3000, dtype="float16") == [(BODY, "sub", "rounding")]


def test_an_index_that_was_rounded_is_named_where_it_is_made(probed):
    assert probed("x = self.table((x[:, 0] * 1).astype(ms.int32) - 9000)", 9030)[0][0] == BODY


def test_a_cast_to_fp32_holds_in_a_graph_and_is_undone_in_pynative_mode(probed):
    assert probed(WIDENED, 300, mode=ms.GRAPH_MODE) == []
    assert probed(WIDENED, 300) == [(BODY, "mul", "overflow")]


def test_both_passes_draw_the_same_random_numbers(probed, trial):
    assert probed("x = ops.dropout(x, 0.5) + ops.standard_normal(x.shape) + np.random.rand()") == []
    found = trial.values("probe")[-1]
    assert found["gradient_error"] < 0.01
    assert (found["covered"], found["unchecked"]) == (["the forward pass", "the loss", "the backward pass"], [])


class RoundingProduct(nn.Cell):
    """Multiplies in fp16 in its backward pass whatever it is given, as a first-generation 910 does."""

    def construct(self, x, weight):
        return x * weight

    def bprop(self, x, weight, _, gradient):
        rounded = ms.Tensor(gradient.asnumpy().astype(np.float16).astype(np.float32))
        return rounded * weight, rounded * x


def test_the_fp32_pass_does_not_underflow_on_a_chip_that_multiplies_in_fp16(attached, trial):
    class Small(nn.Cell):
        def __init__(self):
            super().__init__()
            self.weight, self.product = ms.Parameter(ops.ones(32), name="weight"), RoundingProduct()

        def construct(self, x):
            return self.product(x, self.weight)

    attached(lambda: loop(Job(Small(), Total(), [(np.ones(32), np.full(32, 1e-9))] * 2, level="O0")), probe=True)
    assert trial.values("probe")[-1]["needed_scale"] > 1024
