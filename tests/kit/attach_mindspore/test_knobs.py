import json
from functools import partial

import mindspore as ms
import numpy as np
import pytest
from autotune_kit import RecipeError
from autotune_kit._probe.mindspore import tracer
from mindspore import amp, nn, ops

from tests.kit.attach_mindspore.scripts import (
    Job,
    Line,
    Total,
    cell,
    eager_model,
    fragile,
    jit_loop,
    line,
    loop,
    model,
    scaler_loop,
    sgd,
)

pytestmark = [pytest.mark.xdist_group("mindspore"), pytest.mark.filterwarnings("error:autotune_kit")]
every_style = pytest.mark.parametrize("style", [model, cell, loop, jit_loop], ids=lambda style: style.__name__)


def faults(trial):
    return [each for each in trial.values("probe")[-1]["ranking"] if each["score"] >= 1]


def refused(trial):
    return [knob for each in trial.values("unsupported") for knob in each["knobs"]]


def moved(style, *gradients, **options):
    job = line(*gradients, **options)
    style(job)
    return -job.network.weight.asnumpy()[0]


@every_style
def test_watching_and_probing_change_no_digit_and_the_probes_pin_cures(attached, trial, style):
    plain = style(fragile())
    assert attached(lambda: style(fragile()), probe=True) == plain
    assert (trial.values("step"), trial.values("loss")) == ([1, 2, 3], plain)
    assert trial.values("lr") == pytest.approx([0.1] * 3)
    (observed,) = trial.values("observed")
    own = {"amp_level": "O2", "amp_dtype": "fp16", "loss_scale": 1, "drop_overflow": False, "optimizer_scale": 1}
    assert observed["start"] == {**own, "fp32_ops": [], "lr_factor": 1, "warmup": 0}
    assert [(each["module"], each["function"].split(":")[1]) for each in faults(trial)] == [
        ("body.1", "Gain.construct")
    ]

    cured = attached(lambda: style(fragile()), fp32_ops=["body.1"])
    assert cured == pytest.approx(loop(fragile(level="O0")), rel=0.01)
    assert cured != pytest.approx(plain, rel=0.05)
    proof = trial.values("in_force")[-1]
    assert (proof["pins"], proof["not_applied"]) == ({"body.1": "float32"}, {})


@every_style
def test_the_scale_the_factor_and_the_warm_up_each_apply_once(attached, trial, style):
    """A gradient of 1e-8 is 0 in fp16, and one of 100 overflows at this scale."""

    def script():
        job = Job(Line(), Total(), [([100], [1])] + [([1], [1e-8])] * 3, optimizer=partial(sgd, rate=1e8))
        style(job)
        return -job.network.weight.asnumpy()[0]

    assert attached(script, loss_scale=32768, lr_factor=0.5, warmup=2) == pytest.approx(0.5 * 2.5, rel=1e-3)
    assert (trial.values("overflows"), trial.values("loss_scale")) == ([1, 0, 0, 0], [32768] * 4)
    assert trial.values("lr") == pytest.approx([0.25e8, 0.5e8, 0.5e8])
    assert trial.values("observed")[0]["lr"] == 1e8


@pytest.mark.parametrize("style", [model, cell], ids=lambda style: style.__name__)
def test_a_scale_takes_the_place_of_the_one_that_the_optimizer_divides_by(attached, trial, style):
    script = partial(moved, style, 1.0, 1.0, scale=65536.0, optimizer=partial(sgd, loss_scale=65536.0))
    assert attached(script, loss_scale="dynamic") == pytest.approx(0.1)
    assert (trial.values("overflows"), trial.values("loss_scale")) == ([1, 0], [32768] * 2)
    assert trial.values("observed")[0]["start"]["loss_scale"] == 65536


def test_the_scripts_own_scaler_is_reported_or_replaced(attached, trial):
    script = partial(moved, scaler_loop, 100.0, 1.0, 1.0)
    assert attached(script) == pytest.approx(0.2)
    assert (trial.values("overflows"), trial.values("loss_scale")) == ([1, 0, 0], [512] * 3)
    assert trial.values("loss") == pytest.approx([0, 0, -0.1], abs=1e-3)
    assert attached(script, loss_scale=8) == pytest.approx(10.2, rel=1e-3)
    assert (trial.values("overflows"), trial.values("loss_scale")) == ([0, 0, 0], [8] * 3)


@pytest.mark.parametrize(
    ("style", "own", "wanted"),
    [(eager_model, "O2", "O0"), (eager_model, "O0", "O2"), (cell, "O1", "O3"), (loop, "O2", "auto")],
)
def test_a_level_is_as_if_the_script_had_named_it(attached, trial, style, own, wanted):
    assert attached(lambda: style(fragile(100, level=own)), amp_level=wanted) == style(fragile(100, level=wanted))
    assert trial.values("observed")[0]["start"]["amp_level"] == own
    proof = trial.values("in_force")[-1]
    assert (proof["amp_level"], proof["not_applied"]) == (wanted, {})


def test_casts_made_by_hand_can_only_be_undone(attached, trial):
    def script():
        job = fragile(level="O0")
        job.network.to_float(ms.float16)
        return loop(job)

    assert attached(script, amp_level="O0") == loop(fragile(level="O0"))
    attached(script, amp_level="O1")
    assert trial.values("observed")[0]["levels"] == ["O0", "O3"]
    assert "O0 or O3" in trial.values("in_force")[-1]["not_applied"]["amp_level"]


@pytest.mark.parametrize("level", ["O1", "auto"])
def test_a_pin_and_the_probe_at_a_level_that_lists_operators(attached, trial, level):
    script = lambda: loop(fragile(1e5, level=level))  # noqa: E731
    assert np.isnan(attached(script, probe=True)).all()
    assert faults(trial)[0]["module"] == "body.0"
    assert faults(trial)[0]["module_class"] == "Dense"
    assert attached(script, fp32_ops=["body.0"]) == pytest.approx(loop(fragile(1e5, level="O0")), rel=0.01)


def test_a_script_in_fp32_is_asked_what_fp16_would_do(attached, trial):
    attached(lambda: loop(fragile(level="O0", steps=2)), probe=True)
    assert faults(trial) == []  # a trial judges only what it runs
    with pytest.raises(SystemExit):
        attached(lambda: loop(fragile(level="O0")), updates=2)
    assert trial.values("probe")[-1]["is_prediction"]
    assert [(each["module"], each["function"].split(":")[1]) for each in faults(trial)] == [
        ("body.1", "Gain.construct")
    ]


def test_a_bad_pin_names_the_nearest_paths(attached, trial):
    with pytest.raises(RecipeError, match=r"'body\.2' matches no module.*are: body\.[01]"):
        attached(lambda: model(fragile()), fp32_ops=["body.2"])
    assert trial.values("error")[0]["knob"] == "fp32_ops"


def test_a_pin_that_the_script_undoes_is_not_in_force(attached, trial):
    def cast_again(step):
        job.network.to_float(ms.float16)
        return step

    def script():
        nonlocal job
        job = fragile()
        loop(job, cast_again)

    job = None
    attached(script, fp32_ops=["head"])
    assert "float16 again" in trial.values("in_force")[-1]["not_applied"]["fp32_ops"]


def test_another_seed_gives_other_weights(attached, trial):
    def weights(seed):
        attached(lambda: loop(fragile(steps=1)), seed=seed)
        return trial.values("in_force")[-1]["weights"]

    assert weights(0) == weights(0) != weights(1)


def test_a_step_is_an_update_however_many_gradients_it_sums(attached, trial):
    def script():
        job = line(1.0, 2.0, 3.0, 4.0)
        network, batches = job.network, job.tensors()
        gradient = ms.grad(lambda x, y: (network(x) * y).sum(), None, job.optimizer.parameters)
        for first, second in (batches[:2], batches[2:]):
            job.optimizer((gradient(*first)[0] + gradient(*second)[0],))
        return -network.weight.asnumpy()[0]

    assert attached(script, loss_scale=128) == pytest.approx(1.0)
    assert trial.values("step") == [1, 2]


def test_gradients_that_are_asked_for_inside_a_graph_leave_the_other_knobs(attached, trial):
    def script():
        job = line(1.0, 1.0)
        network, optimizer = job.network, job.optimizer

        @ms.jit
        def step(x):
            optimizer(ms.grad(network, None, optimizer.parameters)(x))

        for x, _ in job.tensors():
            step(x)
        return -network.weight.asnumpy()[0]

    assert attached(script, loss_scale=128, lr_factor=2) == pytest.approx(0.4)
    assert refused(trial) == ["fp32_ops", "cpu_ops", "loss_scale", "drop_overflow"]
    assert list(trial.values("in_force")[-1]["not_applied"]) == ["loss_scale"]
    assert trial.values("step") == [1, 2]


class Sink(nn.Cell):
    """A CPU has no sink mode. There too one call of a graph around the training cell takes no batch from the host."""

    def __init__(self, network, batches):
        super().__init__(auto_prefix=False)
        self.network, self.batches = network, batches

    def construct(self):
        loss = None
        for x, y in self.batches:
            loss = self.network(x, y)
        return loss


def test_a_call_that_runs_many_steps_counts_them_all(attached, trial):
    def script():
        ms.set_context(mode=ms.GRAPH_MODE)
        job = line(100.0, 1.0, 1.0)
        trainer = ms.train.Model(job.network, job.loss, job.optimizer, amp_level="O2", loss_scale_manager=None)
        Sink(trainer.train_network, tuple(job.tensors()))()

    attached(script, loss_scale=1024)
    assert (trial.values("step"), trial.values("overflows")) == ([3], [1])
    assert trial.values("loss") == pytest.approx([-0.1], abs=1e-3)


def test_in_sink_mode_the_first_batches_are_probed_before_the_training(attached, trial, monkeypatch):
    """MindSpore itself still sees a CPU."""
    get = ms.get_context
    monkeypatch.setattr(ms, "get_context", lambda key: "GPU" if key == "device_target" else get(key))
    attached(lambda: model(fragile(steps=2), sink=True), probe=True)
    kinds = [next(iter(json.loads(line))) for line in trial.path.read_text().splitlines()]
    assert kinds[:3] == ["probe", "probe", "observed"]
    assert faults(trial)[0]["module"] == "body.1"


class Dropping(nn.TrainOneStepWithLossScaleCell):
    """MindSpore's own check needs a card."""

    def get_overflow_status(self, status, gradients):
        return ops.logical_not(ops.isfinite(gradients[0]).all())


def test_the_updates_that_a_loss_scale_cell_skips_are_steps(attached, trial):
    def script():
        ms.set_context(mode=ms.GRAPH_MODE)
        job = line(100.0, 1.0)
        network = nn.WithLossCell(amp.auto_mixed_precision(job.network, "O2"), job.loss)
        step = Dropping(network, job.optimizer, nn.DynamicLossScaleUpdateCell(1024, 2, 1000))
        for batch in job.tensors():
            step(*batch)
        return -job.network.weight.asnumpy()[0]

    assert attached(script) == pytest.approx(0.1)
    assert (trial.values("overflows"), trial.values("loss_scale")) == ([1, 0], [512] * 2)
    assert attached(script, loss_scale=8) == pytest.approx(10.1, rel=1e-3)


class Functional(nn.TrainOneStepCell):
    def __init__(self, network, optimizer):
        super().__init__(network, optimizer)
        self.gradient = ms.value_and_grad(self.forward, None, self.weights)

    def forward(self, x, y):
        return self.network(x, y)

    def construct(self, x, y):
        self.optimizer(self.gradient(x, y)[1])


def test_a_training_cell_that_leaves_its_inherited_gradient_unused_is_scaled_once(attached):
    def script():
        job = line(1.0)
        Functional(nn.WithLossCell(job.network, job.loss), job.optimizer)(*job.tensors()[0])
        return -job.network.weight.asnumpy()[0]

    assert attached(script, loss_scale=8) == pytest.approx(0.1)


def test_an_optimizer_of_the_other_family_trains_without_the_rate_knobs(attached, trial):
    from mindspore.experimental import optim

    script = partial(moved, loop, 100.0, 1.0, optimizer=lambda network: optim.SGD(network.trainable_params(), 0.1))
    assert attached(script, loss_scale=1024) == pytest.approx(0.1)
    assert refused(trial) == ["lr_factor", "warmup"]


def test_a_failure_of_ours_in_a_graph_detaches_and_training_goes_on(attached, trial, monkeypatch):
    def broken(self, optimizer):
        return lambda gradients: gradients.no_such_attribute

    monkeypatch.setattr("autotune_kit._watch.mindspore.training.TrainingWatcher._noting_rates", broken)
    assert attached(partial(moved, model, 1.0, 1.0), may_detach=True) == pytest.approx(0.2)
    assert "no_such_attribute" in trial.values("detached")[0]["reason"]


def test_a_probe_that_fails_within_a_cell_leaves_the_training_as_it_was(attached, trial, monkeypatch):
    def look(tensor):
        if tensor.dtype == ms.float16:
            raise ValueError("no look")
        return original(tensor)

    original = tracer.sample_of
    monkeypatch.setattr(tracer, "sample_of", look)
    plain = loop(fragile(1))
    with pytest.warns(UserWarning, match="the probe stops"):
        assert attached(lambda: loop(fragile(1)), probe=True) == plain
    assert (ops.ones(1) * 1.0001).dtype == ms.float32


@pytest.mark.parametrize("way", ["graph", "jit"])
def test_a_scripts_keywords_may_be_named_as_our_own_parameters_are(attached, way):
    def total(x, **terms):
        return x + terms["cell"] + terms["original"] + terms["executor"]

    class Adding(nn.Cell):
        def construct(self, x, **terms):
            return total(x, **terms)

    def script():
        ms.set_context(mode=ms.GRAPH_MODE if way == "graph" else ms.PYNATIVE_MODE)
        one = ms.Tensor(1.0)
        return float((ms.jit(total) if way == "jit" else Adding())(one, cell=one, original=one, executor=one))

    assert attached(script) == 4


@pytest.mark.parametrize("compiled", [lambda step: step, ms.jit], ids=["eager", "jit"])
def test_the_factor_does_not_compound_when_the_script_decays_its_rate_from_get_lr(attached, trial, compiled):
    def script():
        job = line(1.0, 1.0, 1.0)
        network, optimizer = job.network, job.optimizer
        gradient = ms.grad(network, None, optimizer.parameters)

        def decaying_step(x):
            optimizer(gradient(x))
            ops.assign(optimizer.learning_rate, optimizer.get_lr() * 0.5)
            return x

        step = compiled(decaying_step)
        for x, _ in job.tensors():
            step(x)
        return -network.weight.asnumpy()[0]

    assert attached(script, lr_factor=0.1) == pytest.approx(0.1 * (0.1 + 0.05 + 0.025))
    assert trial.values("lr") == pytest.approx([0.01, 0.005, 0.0025])
    assert trial.values("in_force")[-1]["script_lr"] == pytest.approx(0.05)


def dropping_cell(job):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    network = nn.WithLossCell(amp.auto_mixed_precision(job.network, job.level), job.loss)
    step = Dropping(network, job.optimizer, nn.FixedLossScaleUpdateCell(1024))
    return [step(*batch) for batch in job.tensors()]


@pytest.mark.parametrize("style", [scaler_loop, dropping_cell], ids=lambda style: style.__name__)
def test_a_gradient_that_is_divided_twice_is_named_with_its_cure(attached, trial, style):
    script = partial(moved, style, 1.0, optimizer=partial(sgd, loss_scale=128.0))
    assert attached(script, loss_scale=8) == pytest.approx(0.1 / 128)
    (pitfall,) = trial.values("pitfall")
    assert "divided twice: by 1024 in the step, and by the optimizer's loss_scale of 128" in pitfall["message"]
    assert attached(script, **pitfall["recipe"]) == pytest.approx(0.1)
    assert (trial.values("pitfall"), trial.values("observed")[0]["start"]["optimizer_scale"]) == ([], 128)


def test_a_scale_that_only_the_optimizer_removes_is_no_pitfall(attached, trial):
    script = partial(moved, cell, 1.0, scale=128.0, optimizer=partial(sgd, loss_scale=128.0))
    assert attached(script) == pytest.approx(0.1)
    assert trial.values("pitfall") == []


def test_whether_an_overflowed_update_is_dropped_is_a_knob(attached, trial):
    script = partial(moved, cell, 100.0, 1.0, scale=1024.0, optimizer=partial(sgd, loss_scale=1024.0))
    assert attached(script, drop_overflow=True) == pytest.approx(0.1)
    assert (trial.values("overflows"), trial.values("loss_scale")) == ([1, 0], [1024] * 2)
    assert attached(partial(moved, dropping_cell, 100.0)) == 0
    assert trial.values("observed")[0]["start"]["drop_overflow"] is True
    assert not np.isfinite(attached(partial(moved, dropping_cell, 100.0), drop_overflow=False))


def test_a_step_that_is_compiled_before_its_first_call_gets_the_recipe_and_is_counted(attached, trial):
    def script():
        ms.set_context(mode=ms.GRAPH_MODE)
        job = line(1.0, 1.0)
        step = Sink(nn.TrainOneStepCell(nn.WithLossCell(job.network, job.loss), job.optimizer), tuple(job.tensors()))
        step.compile()
        step()
        return -job.network.weight.asnumpy()[0]

    assert attached(script, lr_factor=2) == pytest.approx(0.4)
    assert trial.values("step") == [2]


def test_an_update_that_is_made_in_spite_of_an_overflow_is_one_step(attached, trial):
    def script():
        job, scaler = line(100.0, 1.0, 100.0), amp.StaticLossScaler(1024)
        network = amp.auto_mixed_precision(job.network, "O2")
        gradient = ms.grad(lambda x: scaler.scale(network(x).sum()), None, job.optimizer.parameters)
        for x, _ in job.tensors():
            gradients = scaler.unscale(gradient(x))
            amp.all_finite(gradients)
            job.optimizer(gradients)

    attached(script)
    assert (trial.values("step"), trial.values("overflows")) == ([1, 2, 3], [1, 0, 1])


class TwoLosses(nn.Cell):
    def __init__(self, network, optimizer):
        super().__init__(auto_prefix=False)
        self.network, self.optimizer = network, optimizer
        self.grad = ops.GradOperation(get_by_list=True, sens_param=True)

    def both(self, x):
        return self.network(x), self.network(x) * 3

    def construct(self, x):
        sens = (ops.ones(1) * 2, ops.zeros(1))
        self.optimizer(self.grad(self.both, self.optimizer.parameters)(x, sens))
        return x


def test_a_scale_keeps_the_weights_in_a_sens_that_is_a_tuple(attached):
    def script():
        job = line(1.0)
        TwoLosses(job.network, job.optimizer)(job.tensors()[0][0])
        return -job.network.weight.asnumpy()[0]

    assert attached(script, loss_scale=1024) == pytest.approx(0.2)


def test_a_scale_does_not_repeat_the_forward_pass(attached):
    def statistics():
        ms.set_seed(0)
        network = nn.SequentialCell(nn.Dense(4, 4), nn.BatchNorm1d(4))
        eager_model(Job(network, nn.MSELoss(), [(np.eye(4), np.eye(4))]))
        return [each.asnumpy().tolist() for each in network.untrainable_params()]

    assert attached(statistics, loss_scale=8) == statistics()


CASTS = """
    import mindspore as ms
    import mindspore.common.dtype as mstype
    from mindspore import nn, ops

    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.inner = nn.ReLU().to_float(ms.float16)

        def construct(self, x):
            return x.astype(ms.float16), ops.cast(x, mstype.float16), x.half(), self.inner(x)

    ms.set_context(mode=MODE)
    results = [float(each) for each in Net()(ms.Tensor([2049.0]))]
"""


@pytest.mark.parametrize("mode", [ms.GRAPH_MODE, ms.PYNATIVE_MODE], ids=["graph", "pynative"])
def test_at_o0_no_cast_is_left(attached, script_file, mode):
    script = script_file(CASTS.replace("MODE", str(mode)))
    assert attached(script, amp_level="O0")["results"] == [2049] * 4
    assert script()["results"] == [2048] * 4


def test_the_half_type_is_a_knob(attached, trial):
    """bf16 rounds 259 to 260, and fp16 holds it."""
    assert attached(partial(moved, loop, 259.0), amp_dtype="bf16") == pytest.approx(26.0)
    assert trial.values("in_force")[-1]["not_applied"] == {}
    assert attached(partial(moved, loop, 259.0)) == pytest.approx(25.9)


def test_a_pinned_cell_that_only_an_evaluation_calls_is_not_proven(attached, trial):
    def script():
        job = line(1.0, 1.0)
        job.network.spare = nn.Tanh()

        def evaluate(step):
            job.network.spare(ops.ones(1))
            return step

        loop(job, evaluate)

    attached(script, fp32_ops=["spare"])
    assert "no training step called spare" in trial.values("in_force")[-1]["not_applied"]["fp32_ops"]
