"""No process outlives its trial."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from autotune.core.spec import Request
from autotune.core.trial import Ending, Fault
from autotune.worker import Placement, sweep
from autotune.worker.placement import lease_cards
from tests.support.project import wait_until
from tests.worker.support import STUBBORN_RANKS, living, ranks, run, spec_for, supervisor_of

FOREVER = "open('ready', 'w').close(); time.sleep(300)"
DRIVER = """
import pickle, sys
from autotune.worker import Placement, run_trial
spec = pickle.load(sys.stdin.buffer)
run_trial(spec, lambda news: None, lambda: False, Placement(str(spec.launch.workdir), (3,)))
"""


def start_driver(spec, **env):
    driver = subprocess.Popen(
        [sys.executable, "-c", DRIVER],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, **env},
        start_new_session=True,
    )
    with driver.stdin:
        pickle.dump(spec, driver.stdin)
    wait_until((spec.launch.workdir / "ready").exists)
    return driver


def card_is_free(folder):
    lease = lease_cards(Placement(str(folder), (3,)), "NPU")
    if lease:
        lease.close()
    return bool(lease)


def test_stubborn_ranks_are_gone_when_a_trial_has_finished_diverged_crashed_or_been_cancelled(tmp_path):
    endings = {
        Ending.FINISHED: "train()",
        Ending.DIVERGED: "[print(f'step {step} loss nan') for step in range(1, 15)]; time.sleep(300)",
        Ending.INVALID: "sys.exit(1)",
        Ending.CANCELLED: FOREVER,
    }

    def ending_and_survivors(ending):
        folder = tmp_path / ending.value
        outcome = run(spec_for(folder, STUBBORN_RANKS, endings[ending]), (folder / "ready").exists)
        return outcome.ending, len(ranks(folder)), living(ranks(folder))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ending_and_survivors, endings)) == [(ending, 5, []) for ending in endings]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_drivers_death_ends_every_rank_and_only_then_frees_the_card(tmp_path, number):
    driver = start_driver(spec_for(tmp_path, STUBBORN_RANKS, FOREVER, request=Request({"NPU": 1})))
    assert not card_is_free(tmp_path)
    os.killpg(driver.pid, number)
    wait_until(lambda: card_is_free(tmp_path))
    assert living(ranks(tmp_path)) == []
    driver.wait()


def test_a_dead_raylet_that_nobody_reaps_ends_the_trial(tmp_path):
    with subprocess.Popen(["sleep", "300"]) as raylet:
        spec = spec_for(tmp_path, FOREVER)
        driver = start_driver(spec, RAY_RAYLET_PID=str(raylet.pid))
        raylet.kill()
        assert driver.wait(120) == 0
    assert '"fault":"lost"' in (spec.launch.folder / "outcome.json").read_text()


def test_a_killed_supervisors_ranks_are_found_by_their_marker_and_ended_to_the_last_thread(tmp_path):
    loses_its_first_thread = """
        import ctypes, threading
        threading.Thread(target=time.sleep, args=[300]).start()
        signal.signal(signal.SIGTERM, lambda *_: ctypes.CDLL(None).pthread_exit(0))
        open(f"pids/{os.getpid()}", "w").close()
    """
    spec = spec_for(tmp_path, STUBBORN_RANKS.replace(" daemon", ""), loses_its_first_thread, FOREVER)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, spec)
        wait_until((tmp_path / "ready").exists)
        supervisor_of(spec).kill()
        assert running.result().fault is Fault.LOST
    assert living(ranks(tmp_path)) == []
    assert [
        thread for pid in ranks(tmp_path) for thread in Path(f"/proc/{pid}/task").glob("*") if thread.name != str(pid)
    ] == []


def test_the_sweep_ends_its_own_runs_leftovers_and_no_others(tmp_path):
    ours = spec_for(tmp_path / "a", STUBBORN_RANKS.replace(" daemon", ""), FOREVER)
    theirs = spec_for(tmp_path / "ab", FOREVER)
    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(run, theirs, done.is_set)
        try:
            driver = start_driver(ours)
            driver.send_signal(signal.SIGSTOP)
            supervisor_of(ours).kill()
            driver.kill()
            driver.wait()
            assert len(living(ranks(ours.launch.workdir))) == 5
            wait_until((theirs.launch.workdir / "ready").exists)
            sweep(tmp_path / "a")
            assert living(ranks(ours.launch.workdir)) == []
        finally:
            done.set()
        assert neighbour.result().ending is Ending.CANCELLED


def test_a_trainer_hears_sigterm_first_and_its_last_message_are_kept(tmp_path):
    goodbye = "import signal; signal.signal(signal.SIGTERM, lambda *_: (print('saving'), sys.exit(0)))"
    spec = spec_for(tmp_path, goodbye, "train(20)", FOREVER)
    outcome = run(spec, (tmp_path / "ready").exists)
    assert (outcome.ending, outcome.metric) == (Ending.CANCELLED, None)
    assert (spec.launch.folder / "train.log").read_text().endswith("saving\n")


def test_a_failing_listener_leaves_no_process(tmp_path):
    class Deaf(list):
        def append(self, news):
            if news.loss:
                raise RuntimeError("the driver has gone")

    spec = spec_for(tmp_path, "os.mkdir('pids'); open(f'pids/{os.getpid()}', 'w'); train(10**6, pause=0.01)")
    with pytest.raises(RuntimeError):
        run(spec, news=Deaf())
    assert ranks(tmp_path) and not living(ranks(tmp_path))


def test_a_trial_waits_for_a_card_of_its_own_node_only(tmp_path):
    spec = spec_for(tmp_path, "train()", request=Request({"NPU": 2}))
    held = lease_cards(Placement(str(tmp_path), (3,)), "NPU")
    assert run(spec, node=f"{tmp_path}-other", cards=(2, 3)).ending is Ending.FINISHED
    news = []
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(run, spec, news=news, cards=(2, 3))
        wait_until(lambda: news)
        notes = [progress.note for progress in news]
        held.close()
        assert (notes, waiting.result().ending) == (["waiting for cards"], Ending.FINISHED)
