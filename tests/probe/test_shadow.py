import itertools
import math
from functools import partial

import pytest
import torch
from autotune_kit._probe.torch import operators, tracing
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from tests.probe import jobs
from tests.probe.jobs import BF16, FP16, mlp, through, train
from tests.probe.running import probe_job

pytestmark = pytest.mark.xdist_group("torch")


def text_of(line):
    path, _, number = line.rpartition(":")
    with open(path) as file:  # noqa: PTH123
        return file.read().splitlines()[int(number) - 1]


def names(probe, mark):
    first = probe.suspects[0]
    return any(text_of(line).endswith(f"# {mark}") for line in (first.line, first.rounded_at) if line)


def plain(job):
    torch.manual_seed(0)
    return job()


@pytest.mark.parametrize("mark", jobs.FAULTY)
def test_the_first_suspect_is_the_faulty_line(probed, mark):
    job, kind = jobs.FAULTY[mark]
    probe, _ = probed(job)
    assert (names(probe, mark), probe.suspects[0].kind, probe.failure) == (True, kind, None)


@pytest.mark.parametrize("name", jobs.SOUND)
def test_a_sound_job_is_clear_and_no_number_of_it_changes(probed, name):
    probe, result = probed(jobs.SOUND[name])
    assert (probe.suspects, probe.needed_scale, probe.unchecked, probe.failure) == ([], None, (), None)
    assert probe.updates >= 4
    assert 0 < probe.gradient_error < 0.1
    assert result == plain(jobs.SOUND[name])


@pytest.mark.parametrize("name", jobs.LOOPS)
def test_a_fault_is_found_in_each_kind_of_loop(probed, name):
    assert names(probed(partial(jobs.LOOPS[name], jobs.variance))[0], "variance")


@pytest.mark.parametrize("predicts", [True, False])
def test_a_job_in_fp32_is_asked_about_fp16_unless_a_fix_made_it_so(probed, predicts):
    probe, _ = probed(through(jobs.squares, amp=None), updates=4, options={"predicts": predicts})
    assert (probe.is_prediction, probe.has_fault) == (predicts, predicts)
    assert predicts or probe.gradient_error == 0


def test_lost_updates_are_cured_where_the_weights_were_cast(probed):
    probe, _ = probed(jobs.lost_updates)
    (suspect,) = probe.suspects
    assert suspect.kind == "state"
    assert text_of(suspect.name).strip() == "model = mlp().to(BF16)"
    assert probe.lost_updates > 0.9


def test_weights_that_were_loaded_in_half_have_no_cast_to_blame(probed):
    torch.manual_seed(0)
    model = mlp().to(BF16)
    probe, _ = probed(lambda: train(model, amp=None, optimizer=torch.optim.AdamW(model.parameters(), 1e-5)))
    assert [(each.kind, each.rounded_at, each.pins) for each in probe.suspects] == [("state", None, ())]


def test_lost_updates_are_seen_in_weights_that_are_also_read_flat_as_fsdp_reads_them(probed):
    def job():
        model = nn.Linear(8, 4, bias=False).to(BF16)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
        return train(model, amp=None, optimizer=optimizer, after=lambda: model.weight.data.view(-1).float())

    probe, _ = probed(job)
    assert (probe.unchecked, [each.kind for each in probe.suspects]) == ((), ["state"])


def test_underflow_blames_no_line_and_the_needed_scale_cures_it(probed):
    def job(scale):
        return train(mlp(), lambda model, x: jobs.squared_error(model, x) * 1e-8 * scale, amp=FP16)

    probe, _ = probed(partial(job, 1))
    assert (probe.suspects, "the gradients underflow at a loss scale of 1," in probe.scale_evidence) == ([], True)
    assert not probed(partial(job, probe.needed_scale))[0].has_fault


def test_a_late_overflow_has_the_next_updates_probed(probed):
    steps = itertools.count(1)

    def loss_of(model, x):
        step = next(steps)
        loss = jobs.squared_error(model, x) + (model(x).abs() + 12 * (step in (19, 23))).exp().mean()  # late
        probe_job.probe.see_loss(step, loss.item())
        return loss

    probe, _ = probed(lambda: train(mlp(), loss_of, amp=FP16, steps=30, scaler=torch.amp.GradScaler("cpu", 64)))
    assert (names(probe, "late"), probe.step, probe.updates) == (True, 23, 12)


def test_weights_that_are_ruined_unseen_name_the_update_to_probe(probed):
    steps = itertools.count(1)

    def loss_of(model, x):
        step = next(steps)
        loss = jobs.squared_error(model, x) * (math.nan if step == 20 else 1)
        probe_job.probe.see_loss(step, loss.item())
        return loss

    probe, _ = probed(lambda: train(mlp(), loss_of, steps=30))
    assert (probe.suspects, probe.missed_step, len(probe.unchecked)) == ([], 20, 1)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_sum_in_evaluation_is_judged(probed, dtype):
    def job():
        train(model := nn.Linear(8, 4).to(BF16), amp=None, steps=5)
        total = torch.zeros((), dtype=dtype)
        with torch.no_grad():
            for _ in range(400):
                total += model(torch.ones(1, 8, dtype=BF16)).cos().mean()  # evaluation
        return total.item()

    probe, _ = probed(job)
    assert "evaluation" in probe.covered
    assert names(probe, "evaluation") if dtype == BF16 else not probe.has_fault


def test_a_table_that_is_rewritten_between_probed_updates_has_no_stale_shadow(probed):
    def job():
        table, steps = torch.randn(16).to(BF16), itertools.count(1)
        return through(lambda x: x + table, steps=8, after=lambda: next(steps) == 5 and table.neg_())()

    assert not probed(job)[0].has_fault


def test_a_loss_that_makes_the_script_give_up_is_explained(probed):
    def job():
        with torch.autocast("cpu", FP16):
            return mlp(jobs.Applies(lambda x: jobs.squares(x) / jobs.squares(x)))(torch.randn(4, 8)).mean().item()

    assert names(probed(job)[0], "squares")


@torch.library.custom_op("jobs::half_only", mutates_args=())
def half_only(x: torch.Tensor) -> torch.Tensor:
    if x.dtype != BF16:
        raise RuntimeError("it takes bf16")
    return x * 2


class Outside(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return torch.from_numpy(x.detach().numpy() * 2)

    @staticmethod
    def backward(_, gradient):
        return gradient * 2


@pytest.mark.parametrize(
    ("job", "gap"),
    [
        (through(lambda x: x + half_only(x.detach())), "half_only at"),
        (through(Outside.apply, amp=FP16), "Outside before"),
    ],
)
def test_what_has_no_shadow_is_unchecked(probed, job, gap):
    probe, _ = probed(job)
    assert (probe.suspects, [each.startswith(gap) for each in probe.unchecked]) == ([], [True])


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_cpu_kernel_that_a_library_has_replaced_is_checked(probed):
    operators.operator_of.cache_clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("softplus", lambda x, *_: x.relu(), "CPU")
        probe, _ = probed(through(nn.functional.softplus, amp=None))
    operators.operator_of.cache_clear()
    assert [(each.kind, each.op) for each in probe.suspects] == [("kernel", "softplus")]


def test_a_failed_loss_ends_a_probe_before_its_backward_pass(probed):
    probe, _ = probed(through(lambda x: jobs.squares(x) / jobs.squares(x), amp=FP16), updates=4)
    assert (names(probe, "squares"), probe.updates, probe.covered) == (True, 1, ())


def test_a_literal_still_goes_to_the_default_device(probed):
    def job():
        with torch.device("meta"):
            is_meta = torch.tensor([1.0]).is_meta
        return train(mlp(), steps=1) and is_meta

    torch.utils._device._device_constructors.cache_clear()
    assert probed(job)[1]


def test_an_lstm_whose_workspace_has_no_shadow_does_not_stop_the_probe(probed):
    memory = nn.LSTM(16, 16)
    layer = jobs.Applies(lambda x: memory(x[:, None].float())[0][:, 0])
    layer.memory = memory
    probe, _ = probed(lambda: train(mlp(layer), amp=None), updates=4)
    assert (probe.failure, probe.updates) == (None, 4)


def test_a_compiled_model_stays_compiled_and_needs_a_run_of_its_own(probed):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    probe, _ = probed(lambda: train(torch.compile(mlp(), backend=backend, fullgraph=True)))
    assert (probe.needs_own_run, len(probe.unchecked), len(graphs)) == (True, 1, 1)


def test_a_failure_of_the_probe_does_not_touch_the_training(probed, monkeypatch):
    monkeypatch.setattr(tracing, "derive", None)
    probe, result = probed(jobs.closure)
    assert ("TypeError" in probe.failure, result) == (True, plain(jobs.closure))


class FullCard(TorchDispatchMode):
    """Has no room for the shadow of the second linear layer."""

    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += func is torch.ops.aten.addmm.default
        if self.calls == 4 and func is torch.ops.aten.addmm.default:
            raise torch.OutOfMemoryError("NPU out of memory")
        return func(*args, **(kwargs or {}))


class FirstGeneration(TorchDispatchMode):
    """Multiplies in fp16 whatever it is given."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            args = tree_map(lambda x: x.half().float() if x.dtype == torch.float32 else x, args)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def on_chip(monkeypatch):
    """Puts a mode below the probe's, where a chip's kernels are."""

    def install(chip):
        dispatch = operators.Shadows.with_room
        run = operators.OperatorCall._run

        def under(function):
            def call(*args, **kwargs):
                with chip:
                    return function(*args, **kwargs)

            return call

        monkeypatch.setattr(operators.Shadows, "with_room", under(dispatch))
        monkeypatch.setattr(operators.OperatorCall, "_run", under(run))
        monkeypatch.setattr(operators, "product_type", under(operators.product_type.__wrapped__))

    return install


def test_when_the_card_is_full_the_shadows_move_to_the_host(probed, on_chip):
    on_chip(FullCard())
    job, is_on_host = through(jobs.variance), []
    probe, _ = probed(lambda: (job(), is_on_host.append(probe_job.probe._tracer.shadows.is_on_host)))
    assert (names(probe, "variance"), probe.unchecked, is_on_host) == (True, (), [True])


@pytest.mark.parametrize(("amp", "scale", "is_needed"), [(None, 1, True), (FP16, 2.0**30, False)])
def test_a_chip_that_multiplies_in_fp16_does_not_mislead_the_shadow(probed, on_chip, amp, scale, is_needed):
    on_chip(FirstGeneration())
    probe, _ = probed(lambda: train(mlp(), lambda model, x: jobs.squared_error(model, x) * scale * 1e-8, amp=amp))
    assert (probe.suspects, bool(probe.needed_scale)) == ([], is_needed)
