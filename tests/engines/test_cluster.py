"""`--address`: one cluster, whose nodes do not share the run folder. The later tests take it apart."""

import importlib.metadata
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

import autotune
from autotune.core.errors import BadInputError, BrokenSetupError
from autotune.core.layout import TrialFolder
from autotune.core.serialize import from_json
from autotune.core.spec import Request
from autotune.core.trial import Ending, Fault, Outcome
from autotune.driver.options import Options
from autotune.engines import open_engine
from autotune.engines.ray.engine import RayEngine
from tests.engines.bench import Bench, runners_below
from tests.engines.cluster import Cluster
from tests.support.project import is_alive, wait_until

pytestmark = pytest.mark.xdist_group("cluster")

WHOLE_NODE = Request({"NPU": 4})


@pytest.fixture(scope="module")
def run_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def cluster(run_folder):
    with Cluster() as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.variables.items():
            patch.setenv(name, value)
        cluster.add("a", "b", npus=4, hidden=run_folder, ASCEND_RT_VISIBLE_DEVICES="8,9,10,11")
        patch.setenv("ONLY_THE_DRIVERS", "1")
        yield cluster


@pytest.fixture(scope="module")
def engine(cluster):
    with open_engine("ray", address=cluster.address, resources=None) as engine:
        yield engine


@pytest.fixture
def bench(engine, run_folder, tmp_path):
    bench = Bench(engine, tmp_path, run_folder)
    yield bench
    bench.end_all()


def node_of(bench, number, rank=0):
    return bench.seen(number, rank)["env"]["TEST_NODE_NAME"]


def test_configs_go_out_and_logs_come_back(bench, cluster):
    spec = bench.spec("held", "chatty", NPU=4)
    folder = TrialFolder(spec.launch.folder)
    for name in "ab":
        cluster.nodes[name].sees(folder.out).mkdir(parents=True)
        cluster.nodes[name].sees(folder.out / "of-an-earlier-study.ckpt").touch()

    seen = bench.seen(bench.submit(spec))
    wait_until(lambda: folder.log.exists() and b"00008999" in folder.log.read_bytes())
    [outcome] = bench.release(spec.number)

    there = cluster.nodes[node_of(bench, spec.number)].sees
    assert (outcome.metric, outcome.nodes) == (0.9, (node_of(bench, spec.number),))
    assert (seen["config"], seen["found_in_out"]) == (spec.launch.files["config.yaml"], [])
    assert bench.npus(spec.number) == [8, 9, 10, 11]
    assert "ONLY_THE_DRIVERS" not in seen["env"]
    for path in (folder.log, folder.command, folder.outcome, spec.launch.folder / "config.yaml"):
        assert path.read_bytes() == there(path).read_bytes()
    assert there(folder.out / "weights.ckpt").exists()
    assert not (folder.out / "weights.ckpt").exists()


def test_the_default_cards_are_the_clusters_and_not_this_machines(cluster):
    assert Options(address=cluster.address).default_device() == "NPU"


def test_each_node_is_inspected_and_one_that_lacks_the_command_is_left_out(bench, cluster, run_folder):
    cluster.nodes["b"].sees(run_folder / "repo").mkdir()

    facts = bench.engine.inspect(replace(bench.spec(NPU=4).launch, workdir=run_folder / "repo"))

    assert [(node.name, node.resources.get("NPU"), bool(node.problems)) for node in facts] == [
        ("a", 4, True),
        ("b", 4, False),
        ("head", None, False),  # too small for the trial, so it need not have the command
    ]
    assert bench.engine.capacity(WHOLE_NODE) == 1
    assert not any(node.problems for node in bench.engine.inspect(bench.spec(NPU=4).launch))


def test_a_trial_of_two_nodes_starts_on_both_or_neither_and_is_scored_from_the_one_that_prints(bench):
    assert bench.engine.capacity(Request({"NPU": 2}, nodes=2)) == 2
    blocker = bench.start("held", NPU=1)
    bench.seen(blocker)
    number = bench.start("mute0", NPU=4, nodes=2)
    bench.await_note(number)
    assert not bench.has_begun(number, 0) and not bench.has_begun(number, 1)

    bench.release(blocker)

    outcome, folder = bench.outcome(number), TrialFolder(bench.specs[number].launch.folder)
    first, second = bench.seen(number, 0), bench.seen(number, 1)
    assert (outcome.ending, outcome.metric, outcome.cost.devices) == (Ending.FINISHED, 0.9, 8)
    assert sorted(outcome.nodes) == ["a", "b"]
    assert (first["master"], first["port"]) == (second["master"], second["port"])
    assert "accuracy 0.9" in (folder.path / "train.node1.log").read_text()
    assert from_json(Outcome, folder.outcome.read_text()) == outcome


def test_a_trial_of_two_nodes_ends_on_both_together(bench):
    number = bench.start("held", "stubborn", NPU=4, nodes=2)
    pids = bench.seen(number, 0)["pids"] + bench.seen(number, 1)["pids"]

    assert bench.crash(number, rank=1).fault is Fault.HARDWARE
    assert not any(map(is_alive, pids))


def test_a_dead_workers_trial_is_lost_and_its_retry_goes_elsewhere(bench, cluster):
    bench.release(bench.start(NPU=4, nodes=2))  # a good run clears both nodes' health
    first = bench.start("held", "stubborn", lr=0.5, NPU=1)
    [actor] = runners_below(cluster.nodes[node_of(bench, first)].process.pid)

    actor.kill()

    assert bench.outcome(first).fault is Fault.LOST
    retries = [bench.start("held", lr=0.5, NPU=2) for _ in range(2)]
    assert node_of(bench, first) not in {node_of(bench, number) for number in retries}
    wait_until(lambda: not any(map(is_alive, bench.seen(first)["pids"])))
    # With no room elsewhere, it does not wait for days.
    assert bench.outcome(bench.start(lr=0.5, NPU=4)).nodes == (node_of(bench, first),)


def test_a_node_that_keeps_failing_is_set_aside_but_never_the_last(cluster, run_folder, tmp_path):
    with RayEngine(cluster.address, patience=12) as engine:
        bench = Bench(engine, tmp_path, run_folder)
        holder = bench.start("held", NPU=4)
        good = node_of(bench, holder)
        three = [bench.start("held", NPU=1) for _ in range(3)]
        details = [bench.crash(number).detail for number in three]

        assert ["set aside" in detail for detail in details] == [False, False, True]
        assert engine.capacity(WHOLE_NODE) == 1
        assert engine.capacity(Request({"NPU": 4}, nodes=2)) == 1

        # A worker that freezes on a live node is something that Ray never notices.
        [actor] = runners_below(cluster.nodes[good].process.pid)
        actor.suspend()
        waiting = bench.start(NPU=4)
        assert bench.outcome(holder).fault is Fault.LOST
        assert bench.outcome(waiting).nodes == (good,)
        assert not set(bench.seen(waiting)["alive"]) & set(bench.seen(holder)["pids"])


@pytest.mark.parametrize("token", ["0" * 64, None])
def test_a_wrong_or_missing_token(cluster, monkeypatch, tmp_path, token):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", token) if token else monkeypatch.delenv("RAY_AUTH_TOKEN")

    tells_why = not (token and importlib.metadata.version("ray").startswith("2.60."))
    with pytest.raises(BrokenSetupError, match=r"needs its token.*auth_token" if tells_why else "the cluster's token"):
        open_engine("ray", address=cluster.address, resources=None)
    assert list(tmp_path.iterdir()) == []


def test_nobody_there():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and it does not listen
        with pytest.raises(BrokenSetupError, match="No Ray cluster answers at"):
            open_engine("ray", address=f"127.0.0.1:{ours.getsockname()[1]}", resources=None)


def test_ctrl_c_while_ray_waits_for_a_port_that_is_not_its_own():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        options = f"address='127.0.0.1:{silent.getsockname()[1]}'"
        driver = subprocess.Popen(
            [sys.executable, "-c", f"from autotune.engines import open_engine; open_engine({options})"],
            env=os.environ | {"RAY_AUTH_TOKEN": "0"},
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job starts with it ignored
        )
        silent.settimeout(120)
        with silent.accept()[0], silent.accept()[0]:  # the driver's require_reachable, then Ray
            [broker] = psutil.Process(driver.pid).children()

            driver.send_signal(signal.SIGINT)

            assert driver.communicate(timeout=120)[1].endswith(b"KeyboardInterrupt\n")
    assert not is_alive(broker.pid)


@pytest.mark.parametrize("address", ["localhost", "localhost:port", "localhost:99999", "ray://localhost:1", ":1", "["])
def test_a_malformed_address(address):
    with pytest.raises(BadInputError, match="HOST:PORT"):
        open_engine("ray", address=address, resources=None)


def test_a_node_with_another_autotune_is_refused_at_first_and_left_out_later(cluster, engine, tmp_path):
    assert engine.capacity(WHOLE_NODE) == 2
    (tmp_path / "autotune.py").write_text("__version__ = '0.0.1'")

    cluster.add("old", npus=4, PYTHONPATH=str(tmp_path))

    with open_engine("ray", address=cluster.address, resources=None) as another:
        message = f"old: it has autotune 0.0.1, .* Install ascend-autotune=={autotune.__version__}"
        with pytest.raises(BrokenSetupError, match=message):
            another.capacity(WHOLE_NODE)
    wait_until(lambda: [node for node in engine.inspect(None) if node.name == "old" and node.problems])
    assert engine.capacity(WHOLE_NODE) == 2


def test_a_dead_raylet_and_a_frozen_node_lose_their_trials_and_then_there_is_no_room(bench, cluster):
    both = [bench.start("held", "stubborn", NPU=4) for _ in range(2)]
    on = {node_of(bench, number): number for number in both}
    waiting = bench.start(NPU=4)
    [actor] = runners_below(cluster.nodes["a"].process.pid)

    cluster.nodes["b"].send(signal.SIGSTOP)
    cluster.nodes["a"].raylet().kill()

    assert [bench.outcome(number).fault for number in both] == [Fault.LOST] * 2
    assert bench.outcome(waiting).fault is Fault.SETUP
    with pytest.raises(BrokenSetupError, match=r"(?s)needs 4 NPU on one node.*head: nothing"):
        bench.engine.capacity(WHOLE_NODE)
    wait_until(lambda: not any(map(is_alive, [actor.pid, *bench.seen(on["a"])["pids"]])))
    cluster.nodes["b"].send(signal.SIGCONT)
    wait_until(lambda: not any(map(is_alive, bench.seen(on["b"])["pids"])))


def test_a_head_that_dies_is_an_error_and_not_the_end_of_the_drivers_process(cluster):
    with RayEngine(cluster.address, patience=3) as engine:
        head = psutil.Process(cluster.nodes["head"].process.pid)
        next(child for child in head.children() if child.name() == "gcs_server").kill()

        with pytest.raises(BrokenSetupError, match=r"No Ray cluster answers|has stopped answering"):
            wait_until(lambda: not engine.inspect(None))
