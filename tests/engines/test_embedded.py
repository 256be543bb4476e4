"""The embedded Ray, seen from outside the driver's process."""

import ipaddress
import json
import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from autotune.core.trial import Ending, Fault
from autotune.engines import open_engine
from tests.engines.bench import Bench, processes_with, runners_below
from tests.support.project import is_alive, wait_until

ROOT = Path(__file__).parents[2]
OWN_ADDRESS = "192.0.2.1"  # of an interface in the test's own network namespace, which leads nowhere
# With an address and a default route, as on a server: without them Ray would fall back to loopback by itself.
NETWORK = f"""
ip link set lo up; ip link add near type veth peer name far; ip link set near up; ip link set far up
ip address add {OWN_ADDRESS}/24 dev near; ip route add default dev near; exec "$@"
"""
ONE_KNOWN_CONTACT = f'echo >/dev/udp/{OWN_ADDRESS}/7; exec "$@"'  # shows that the trace sees what it should
STRANGER = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "http_proxy": ""}


class Driver:
    def __init__(self, folder, wrapper=(), kind="ray", temp="/tmp", **variables):
        self.folder, self.home = folder, folder / "home"
        self.home.mkdir()
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self.env = {**env, "HOME": str(self.home), "TMPDIR": str(temp), "TEST_MARK": str(folder), **variables}
        self.process = subprocess.Popen(
            [*wrapper, sys.executable, "-m", "tests.engines.lone_driver", str(folder), kind],
            cwd=ROOT,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        notes = folder / "notes" / "0.0.json"
        wait_until(lambda: notes.exists() or self.process.poll() is not None)
        assert notes.exists(), self.process.communicate()
        self.seen = json.loads(notes.read_text())
        self.gcs = next((process for process in self.children() if process.name() == "gcs_server"), None)
        self.temp = self.gcs and Path(self.gcs.cwd())

    def children(self):
        """Ray's workers overwrite their environment, and a supervisor leaves the tree."""
        return processes_with("TEST_MARK", str(self.folder)) + psutil.Process(self.process.pid).children(recursive=True)


@pytest.fixture
def start_driver(tmp_path):
    yield lambda *wrapper, **options: Driver(tmp_path, wrapper, **options)
    for process in processes_with("TEST_MARK", str(tmp_path)):
        process.kill()


def is_loopback(address):
    parsed = ipaddress.ip_address(address.strip("[]"))
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def test_it_stays_on_loopback_asks_for_a_token_and_leaves_no_trace(start_driver, tmp_path):
    trace = tmp_path / "trace"
    driver = start_driver(
        *("unshare", "--map-root-user", "--net", "sh", "-ec", NETWORK, "-"),
        *("strace", "-f", "-qq", "--seccomp-bpf", "-o", trace, "-e", "trace=connect,bind,sendto,sendmsg,sendmmsg"),
        *("-s", "0", "-e", "signal=none", "bash", "-c", ONE_KNOWN_CONTACT, "-"),
        RAY_ADDRESS=f"{OWN_ADDRESS}:6379",  # meant for some other cluster, as these are
        RAY_AUTH_MODE="disabled",
        http_proxy=f"http://{OWN_ADDRESS}:3128",
    )
    inside = ("nsenter", "--target", str(driver.gcs.pid), "--user", "--net", "--preserve-credentials")
    sockets = subprocess.check_output([*inside, "ss", "-Hltunp"], text=True).splitlines()
    [gcs_port] = [line.split()[4].rpartition(":")[2] for line in sockets if "gcs_server" in line]
    stranger = subprocess.run(
        [*inside, sys.executable, "-c", f"import ray; ray.init('127.0.0.1:{gcs_port}')"],
        env={**driver.env, **STRANGER},
        capture_output=True,
        text=True,
        timeout=120,
    )
    children = driver.children()
    (tmp_path / "notes" / "0.go").touch()
    printed = driver.process.communicate(timeout=120)

    assert [line for line in sockets if not is_loopback(line.split()[4].rpartition(":")[0])] == []
    named = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text())
    assert [address for address in named if not is_loopback(address)] == [OWN_ADDRESS]
    assert "htons(53)" not in trace.read_text()  # a resolver on loopback would pass a question on
    assert "AuthenticationError" in stranger.stderr
    assert printed == ("finished\n", "")
    assert driver.seen["env"]["HOME"] == str(driver.home)
    assert "RAY_AUTH_TOKEN" not in driver.seen["env"]
    assert list(driver.home.iterdir()) == []
    assert [process for process in children if is_alive(process.pid)] == []
    assert not driver.temp.exists()


@pytest.mark.parametrize("kind", ["local", "ray"])
def test_a_second_ctrl_c_during_shutdown_leaves_nothing_behind(start_driver, tmp_path, kind):
    temp = tmp_path / ("too long for a socket 路径 " * 6)
    temp.mkdir()
    driver = start_driver(kind=kind, temp=temp)
    children, supervisor = driver.children(), psutil.Process(driver.seen["supervisor"])
    supervisor.suspend()  # so that the shutdown lasts until the second one
    wait_until(lambda: supervisor.status() == psutil.STATUS_STOPPED)

    with Path(f"/proc/{supervisor.pid}/fd/0").open("rb") as orders:
        os.killpg(driver.process.pid, signal.SIGINT)
        select.select([orders], [], [])
    os.killpg(driver.process.pid, signal.SIGINT)
    supervisor.resume()

    assert driver.process.communicate(timeout=120) == ("", "")
    assert driver.process.returncode == 130
    assert [process for process in children if process != supervisor and is_alive(process.pid)] == []
    assert kind == "local" or not driver.temp.exists()


def test_a_dead_worker_or_raylet_loses_its_trial_and_the_engine_goes_on(tmp_path, monkeypatch):
    package = tmp_path / "package"  # on the caller's import path, as MindSpore leaves its own
    package.mkdir()
    for module in ("__init__", "queue"):
        (package / f"{module}.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(package)
    with open_engine("ray", resources={"NPU": 1}) as engine:
        bench = Bench(engine, tmp_path)
        for victim in (lambda actor: actor, psutil.Process.parent):
            number = bench.start("held", "stubborn", NPU=1)
            pids = bench.seen(number)["pids"]
            [actor] = runners_below()

            victim(actor).kill()

            outcome = bench.outcome(number)
            assert (outcome.ending, outcome.fault) == (Ending.INFRASTRUCTURE, Fault.LOST)
            assert not any(map(is_alive, pids))
        assert bench.outcome(bench.start(NPU=1)).ending is Ending.FINISHED
