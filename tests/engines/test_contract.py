"""What the driver may expect of any engine."""

import os

import pytest

from autotune.core.errors import BrokenSetupError
from autotune.core.layout import TrialFolder
from autotune.core.serialize import from_json
from autotune.core.spec import ReplaySpec, Request
from autotune.core.trial import Ending, Fault, Outcome
from autotune.engines import open_engine
from tests.engines.bench import Bench
from tests.support.project import is_alive, wait_until
from tests.worker.support import changed

pytestmark = pytest.mark.xdist_group("engines")

RESOURCES = {"CPU": 2, "NPU": 8, "GPU": 2}


@pytest.fixture(scope="module", params=["local", "ray"])
def engine(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
        patch.delenv("OMP_NUM_THREADS", raising=False)
        patch.setenv("CUDA_VISIBLE_DEVICES", "10,9,3")
        patch.setenv("https_proxy", "http://127.0.0.1:9")
        with open_engine(request.param, address=None, resources=RESOURCES) as engine:
            yield engine


@pytest.fixture
def bench(engine, tmp_path):
    bench = Bench(engine, tmp_path)
    yield bench
    bench.end_all()


def test_a_trial_reports_while_it_runs_then_ends_with_its_score_and_its_files(bench):
    number = bench.start("held")
    wait_until(lambda: bench.listen() or any(progress.loss == ((1, 2.0),) for progress in bench.progress[number]))
    assert number not in bench.outcomes

    [outcome] = bench.release(number)

    folder = TrialFolder(bench.specs[number].launch.folder)
    assert (outcome.ending, outcome.metric, outcome.curve.last_step) == (Ending.FINISHED, 0.9, 5)
    assert bench.seen(number)["config"] == bench.specs[number].launch.files["config.yaml"]
    assert "accuracy 0.9" in folder.log.read_text()
    assert from_json(Outcome, folder.outcome.read_text()) == outcome


def test_poll_returns_for_news_rather_than_at_its_timeout(bench):
    assert bench.engine.poll(0) == []
    spec = bench.spec()
    number = bench.submit(ReplaySpec(spec.launch, spec.stop, {"mode": "replay"}))  # the other kind of job
    while number not in bench.outcomes:
        bench.listen(timeout=10**6)
    assert bench.outcomes[number].ending is Ending.FINISHED


def test_a_trainer_has_the_drivers_environment_priority_and_signals(bench):
    seen = bench.seen(bench.start(NPU=1))

    changed = {name for name in os.environ if seen["env"].get(name) != os.environ[name]}
    assert changed - {name for name in changed if name.startswith(("RAY_", "PYTEST_"))} <= {"PYTHONPATH", "PWD"}
    assert not [name for name in seen["env"].keys() - os.environ if name.startswith(("RAY_", "OMP_", "SPT_"))]
    assert (seen["nice"], seen["blocked"]) == (os.nice(0), [])


@pytest.mark.parametrize(
    ("resources", "trials"),
    [
        ({"CPU": 1}, 2),
        ({"CPU": 0.5}, 4),
        ({"NPU": 1}, 8),  # more than there are CPUs
        ({"NPU": 3}, 2),
        ({"NPU": 8}, 1),
        ({"NPU": 1, "CPU": 1}, 2),
        ({"GPU": 1}, 2),
    ],
)
def test_capacity(engine, resources, trials):
    assert engine.capacity(Request(resources)) == trials


@pytest.mark.parametrize("request_", [Request({"NPU": 16}), Request({"TPU": 1}), Request({"NPU": 1}, nodes=2)])
def test_a_request_that_no_node_can_meet_fails_at_once_listing_what_there_is(bench, request_):
    with pytest.raises(BrokenSetupError, match="2 CPU, 8 NPU, 2 GPU"):
        bench.engine.capacity(request_)

    outcome = bench.outcome(bench.submit(changed(bench.spec(), request=request_)))
    assert (outcome.ending, outcome.fault) == (Ending.INFRASTRUCTURE, Fault.SETUP)
    assert "8 NPU" in outcome.detail


def test_trials_run_side_by_side_on_their_own_cards_and_the_next_waits_for_the_last_process(bench):
    four = [bench.start("held", "stubborn", NPU=2) for _ in range(4)]
    cards = {number: bench.npus(number) for number in four}
    assert sorted(cards.values()) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert len({bench.seen(number)["port"] for number in four}) == 4

    fifth, sixth = bench.start(NPU=2), bench.start(NPU=2)
    assert "waiting" in bench.await_note(fifth)
    bench.engine.cancel(sixth)
    assert bench.outcome(sixth).ending is Ending.CANCELLED
    assert not bench.has_begun(fifth)
    bench.engine.cancel(four[1])

    assert bench.npus(fifth) == cards[four[1]]
    assert not set(bench.seen(fifth)["alive"]) & set(bench.seen(four[1])["pids"])
    assert bench.outcome(four[1]).ending is Ending.CANCELLED
    assert not bench.has_begun(sixth)


def test_groups_lie_within_one_half_when_the_first_free_cards_do_not(bench):
    assert bench.npus(bench.start("held", NPU=3)) == [0, 1, 2]

    pair = bench.start("held", NPU=2)
    assert bench.npus(pair) == [4, 5]
    bench.release(pair)
    assert bench.npus(bench.start(NPU=4)) == [4, 5, 6, 7]


def test_cards_come_from_the_users_mask_in_ascending_order(bench):
    assert bench.seen(bench.start(GPU=2))["env"]["CUDA_VISIBLE_DEVICES"] == "9,10"


def test_a_diverging_trial_ends_by_itself_with_no_process_left(bench):
    number = bench.start("diverging", "stubborn", NPU=8)

    assert bench.outcome(number).ending is Ending.DIVERGED
    assert not any(map(is_alive, bench.seen(number)["pids"]))
    bench.engine.cancel(number)  # too late, and harmless


def test_a_command_that_cannot_start_is_a_broken_setup(bench):
    spec = changed(bench.spec(), argv=("no-such-trainer",))

    [facts] = bench.engine.inspect(spec.launch)
    assert facts.resources == RESOURCES
    assert any("no-such-trainer" in problem for problem in facts.problems)
    assert bench.outcome(bench.submit(spec)).fault is Fault.SETUP


def test_leaving_the_engine_ends_running_and_waiting_trials(bench):
    """The last test, since it closes the engine that they share."""
    with pytest.raises(KeyboardInterrupt), bench.engine:
        running = bench.start("held", "stubborn", CPU=2)
        pids = bench.seen(running)["pids"]
        waiting = bench.start()
        bench.await_note(waiting)
        raise KeyboardInterrupt

    assert not any(map(is_alive, pids))
    assert [bench.outcome(number).ending for number in (running, waiting)] == [Ending.CANCELLED] * 2
