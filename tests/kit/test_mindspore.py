import importlib
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
from autotune_kit import RecipeError
from autotune_kit._events import number
from autotune_kit._probe.mindspore.tracer import sample_of, sample_on_device
from autotune_kit.mindspore import configure_ascend, prepare
from mindspore import nn, ops

pytestmark = [
    pytest.mark.xdist_group("mindspore"),
    pytest.mark.usefixtures("trial"),
    pytest.mark.filterwarnings("error:autotune_kit"),
]


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    ms.runtime.launch_blocking()


@pytest.fixture(params=[ms.PYNATIVE_MODE, ms.GRAPH_MODE], ids=["pynative", "graph"])
def mode(request):
    ms.set_context(mode=request.param)
    yield request.param
    ms.set_context(mode=ms.PYNATIVE_MODE)


class Product(nn.Cell):
    """Gives 2049 in fp32 and 2048 in fp16: what it really computed in."""

    def __init__(self):
        super().__init__()
        self.weight = ms.Parameter(ms.Tensor([[2048.0], [1.0]]))
        self.matmul = ops.MatMul()

    def construct(self, x):
        return self.matmul(x, self.weight) - 2048


class Special(Product):
    pass


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.inner = Product()

    def construct(self, x):
        return self.inner(x)


class Products(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first = Product()
        self.blocks = nn.SequentialCell([Block()])
        self.last = Special()
        self.one = ms.Parameter(ms.Tensor([[1.0]]))
        self.matmul = ops.MatMul()

    def construct(self, x):
        one = self.one * self.first.weight.shape[1]  # a pinned cell keeps its attributes
        bare = self.matmul(self.first(x), one)  # graph mode refuses mixed dtypes
        return bare, self.blocks(x), self.last(x)


class Line(nn.Cell):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = ms.Parameter(ms.Tensor([0.0]), name="weight")

    def construct(self, x):
        return (self.weight * x).sum()


class Exp(nn.Cell):
    def construct(self, x):
        return ops.exp(12 * x)


class Span(nn.Cell):
    def __init__(self):
        super().__init__()
        self.exp = Exp()

    def construct(self, x):
        return ops.log(1 + self.exp(x))


class Noise(nn.Cell):
    def construct(self, x):
        return ops.dropout(x, 0.5) + ops.rand(x.shape) + np.random.rand()


def sgd(network, lr=0.1, **options):
    return nn.SGD(network.trainable_params(), lr, **options)


def moved(inputs, optimizer=sgd, **knobs):
    network = Line()
    training = prepare(network, optimizer(network), amp_level="O2", report_every=1, **knobs)
    for value in inputs:
        training.step(ms.Tensor([value]))
    return -network.weight.asnumpy()[0]


def batch(seed=0):
    return tuple(ms.Tensor(part, ms.float32) for part in np.random.default_rng(seed).normal(size=(2, 16, 8)))


@pytest.mark.parametrize("level", ["O1", "O2", "O3", "auto"])
@pytest.mark.parametrize(("pins", "wide"), [(["first"], [1, 0, 0]), (["Special", "blocks.*"], [0, 1, 1])])
def test_each_cell_computes_in_the_dtype_of_the_recipe(mode, level, pins, wide):
    network = Products()
    names = [weight.name for weight in network.get_parameters()]
    converted = prepare(network, sgd(network), amp_level=level, fp32_ops=pins).network
    outputs = converted(ops.ones((1, 2)))
    assert [output.asnumpy().item() for output in outputs] == wide
    assert {output.dtype for output in outputs} == {ms.float32}
    assert sorted(weight.name for weight in converted.get_parameters()) == sorted(names)


def test_at_o1_a_pin_holds_for_one_layer_among_its_like(mode):
    def dense():
        return nn.Dense(1, 1, weight_init=1.0, bias_init=0.25)

    network = nn.SequentialCell([nn.SequentialCell([dense()]), nn.SequentialCell([dense()])])
    prepare(network, sgd(network), amp_level="O1", fp32_ops=["1.0"])
    exact = [block[0](ms.Tensor([[1024.0]])).asnumpy().item() == 1024.25 for block in network]
    assert exact == [False, True]


def test_a_pinned_block_does_not_round_after_its_norm(mode):
    class Gap(nn.Cell):
        def construct(self, x):
            return x - 2048

    def gap(pins):
        block = nn.SequentialCell([nn.LayerNorm((2,), beta_init=2048.5, gamma_init=0), Gap()])
        network = nn.SequentialCell([block])
        return prepare(network, sgd(network), amp_level="O2", fp32_ops=pins).network(ops.eye(2)).asnumpy()[0, 0]

    assert (gap([]), gap(["0"])) == (0, 0.5)


def test_mistakes_are_refused():
    network = Products()
    with pytest.raises(RecipeError, match=r"'blocks\.0\.iner' matches no module.*are: blocks\.0\.inner"):
        prepare(network, sgd(network), amp_level="O2", fp32_ops=["blocks.0.iner"])
    with pytest.raises(RecipeError, match="already converted"):
        prepare(ms.amp.auto_mixed_precision(network, "O2"), sgd(network))


@pytest.mark.parametrize(
    ("knobs", "change"),
    [
        ({"loss_scale": 1}, 0.3),
        ({"loss_scale": 1024, "drop_overflow": False}, 0.3),
        ({"loss_scale": 1024, "optimizer": lambda network: sgd(network, loss_scale=128.0)}, 0.3),
        ({"loss_scale": "dynamic", "loss_scale_start": 1024, "loss_scale_window": 1}, 0.3),
        ({"loss_scale": 1024, "clip_norm": 0.5, "warmup": 2}, 0.125),
        ({"loss_scale": 1024, "warmup": 2, "optimizer": lambda network: sgd(network, [0.1, 0.2, 0.3])}, 0.55),
        ({"loss_scale": 1, "warmup": 2, "optimizer": lambda n: nn.SGD([{"params": [n.weight], "lr": 1.0}], 0.1)}, 2.5),
    ],
)
def test_the_real_weight_change_under_each_policy(mode, knobs, change):
    assert moved([1.0] * 3, **knobs) == pytest.approx(change, rel=1e-4)


def test_an_overflow_halves_the_scale_and_is_no_warm_up_step(mode, trial):
    assert moved([100.0, 1.0, 1.0], loss_scale="dynamic", loss_scale_start=1024, warmup=2) == pytest.approx(0.15)
    assert (trial.values("overflows"), trial.values("loss_scale")) == ([1, 0, 0], [512] * 3)


def test_the_device_is_read_only_at_the_interval_and_no_overflow_is_lost(trial, monkeypatch):
    readings = []
    monkeypatch.setattr("autotune_kit.mindspore.number", lambda value: readings.append(value) or number(value))
    network = Line()
    training = prepare(network, sgd(network), amp_level="O2", loss_scale=1024, steps=25)
    for _ in range(25):
        training.step(ms.Tensor([100.0]))
    assert (trial.values("step"), trial.values("overflows")) == ([1, 10, 20, 25], [1, 9, 10, 5])
    assert len(readings) == 2 * 4  # of the loss and the overflows


def test_a_fixed_scale_skips_only_if_the_policy_says_so(trial):
    assert moved([100.0], loss_scale=1024) == 0
    assert not np.isfinite(moved([100.0], loss_scale=1024, drop_overflow=False))
    assert trial.values("overflows") == [1, 1]


@pytest.mark.parametrize("block", [0, 1], ids=["model", "loop"])
def test_the_documented_lines(mode, trial, documented, block):
    trial.set(probe=True, fp32_ops=["1"], warmup=2)
    ms.set_seed(0)
    data = np.random.default_rng(0).normal(size=(160, 4)).astype(np.float32)
    dataset = ms.dataset.NumpySlicesDataset((data, (data[:, 0] > 0).astype(np.int32)), shuffle=False).batch(16)
    network = nn.SequentialCell([nn.Dense(4, 4), nn.Dense(4, 2)])
    names = {"network": network, "optimizer": sgd(network, 0.5), "loss_fn": nn.CrossEntropyLoss()}
    names.update(dataset=dataset, validation=dataset, epochs=1)
    exec(documented("MindSpore")[block], names)
    first, last = trial.values("loss")
    assert last < first / 2
    assert trial.suspects(0) == dict.fromkeys("01", "nothing wrong was seen")
    if "model" in names:
        assert trial.values("metric")[0] > 0.9
        assert names["model"].predict(ms.Tensor(data)).shape == (160, 2)


def test_a_callback_that_sees_one_step_in_many_still_probes_and_counts(trial):
    """A CPU has no sink mode, so this makes its calls by hand."""
    trial.set(probe=True)
    network = nn.SequentialCell([Line()])
    training = prepare(network, sgd(network), amp_level="O2", loss_scale=1024)
    dataset = ms.dataset.NumpySlicesDataset((np.full((5, 1), 100, np.float32),))
    run = SimpleNamespace(dataset_sink_mode=True, train_dataset=dataset, cur_step_num=5)
    context, callback = SimpleNamespace(original_args=lambda: run), training.callback()
    callback.on_train_begin(context)
    for items in dataset:
        run.net_outputs = training.model().train_network(*items)
    callback.on_train_step_end(context)
    assert (trial.values("step"), trial.values("overflows")) == ([5], [5])
    assert trial.values("probe")[-1]["needed_scale"] < 65504 / 100


def test_the_probe_names_the_line_of_an_overflow(mode, trial):
    trial.set(probe=True)
    ms.set_seed(0)
    network = nn.SequentialCell([nn.Dense(8, 8), Span(), nn.Dense(8, 8), nn.ReLU()])
    prepare(network, sgd(network), nn.MSELoss(), amp_level="O2").step(*batch())
    (suspect,) = (each for each in trial.values("probe")[-1]["ranking"] if each["score"] >= 1)
    assert (suspect["source"], suspect["op"], suspect["module"]) == ("return ops.exp(12 * x)", "exp", "1.exp")
    assert ms.get_context("mode") == mode


@pytest.mark.parametrize("level", ["O1", "auto"])
def test_the_listing_levels_train_and_are_probed(mode, trial, level):
    trial.set(probe=True)
    ms.set_seed(0)
    network = nn.SequentialCell([nn.Dense(8, 8), nn.ReLU(), nn.Dense(8, 8)])
    training = prepare(network, sgd(network), nn.MSELoss(), amp_level=level, loss_scale=8, fp32_ops=["2"])
    first, second = (float(training.step(*batch())) for _ in range(2))
    assert second < first
    assert trial.suspects(0) == dict.fromkeys("012", "nothing wrong was seen")


def test_the_probe_reads_the_same_on_a_device_as_on_the_host(trial):
    values = np.random.default_rng(0).normal(size=(80, 30)).astype(np.float16)
    assert sample_of(ms.Tensor(values)).tolist() == sample_on_device(ms.Tensor(values)).tolist()
    values[3, 4] = np.nan
    assert np.isnan(sample_on_device(ms.Tensor(values))[-1])


def test_the_probe_leaves_the_training_as_it_was(trial):
    def trained(probe):
        trial.set(probe=probe)
        ms.set_seed(1)
        ms.manual_seed(1)
        network = nn.SequentialCell([nn.Dense(8, 8), nn.BatchNorm1d(8), nn.Dropout(p=0.5), Noise(), nn.Dense(8, 8)])
        training = prepare(network, sgd(network), nn.MSELoss(), amp_level="O2", loss_scale=8)
        for step in range(3):
            training.step(*batch(step))
        return [weight.asnumpy().tolist() for weight in network.get_parameters()]

    assert trained(probe=True) == trained(probe=False)
    assert len(trial.values("probe")) == 3


@pytest.mark.parametrize("has_setters", [True, False])
def test_ascend_options_go_to_whichever_interface_exists(trial, monkeypatch, has_setters):
    trial.set(precision_mode="force_fp32")
    calls = []
    setters = SimpleNamespace(precision_mode=calls.append) if has_setters else None
    monkeypatch.setattr(ms, "device_context", SimpleNamespace(ascend=SimpleNamespace(op_precision=setters)))
    monkeypatch.setattr(ms, "set_context", lambda ascend_config: calls.append(ascend_config))
    configure_ascend()
    assert calls == []
    monkeypatch.setattr(ms, "get_context", lambda key: "Ascend")
    configure_ascend()
    assert calls == ["force_fp32" if has_setters else {"precision_mode": "force_fp32"}]


def test_prepare_pins_a_function_that_is_already_imported(mode, tmp_path, monkeypatch):
    name = f"squares_{mode}"
    text = "import mindspore as ms\nclass Mean(ms.nn.Cell):\n    def construct(self, x):\n        return x * x / 300\n"
    (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    network = nn.SequentialCell([importlib.import_module(name).Mean()])
    converted = prepare(network, sgd(Line()), amp_level="O2", fp32_ops=[f"{name}.py:Mean.construct"]).network
    assert float(converted(ms.Tensor([300.0]))) == 300
