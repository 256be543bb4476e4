"""A real Ray cluster of several nodes on loopback, with logical NPUs and token authentication."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from tests.engines.bench import processes_with, runners_below

# Ray's own settings take a minute to call a frozen node dead; these take about 15 s.
QUICK_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 2000,
    "health_check_failure_threshold": 5,
}


class ClusterNode:
    def __init__(self, params, env, hidden):
        self.name, self._mark = params["node_name"], uuid.uuid4().hex
        # A mount namespace in which that folder is another, empty one.
        hide = ("unshare", "--map-root-user", "--mount", "sh", "-ec", 'mount -t tmpfs none "$0"; exec "$@"', hidden)
        self.process = subprocess.Popen(
            [*(hide if hidden else ()), sys.executable, "-m", "tests.engines.ray_node", json.dumps(params)],
            cwd=Path(__file__).parents[2],
            env={**env, "TEST_NODE": self._mark, "TEST_NODE_NAME": self.name},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def address(self):
        address = self.process.stdout.readline().strip()
        assert address, f"node {self.name} did not start"
        return address

    def sees(self, path):
        """That path as this node has it."""
        return Path(f"/proc/{self.process.pid}/root{path}")

    def raylet(self):
        return next(child for child in psutil.Process(self.process.pid).children() if child.name() == "raylet")

    def everything(self):
        """Ray's processes and the trials': whatever would stop if this were a machine."""
        children = processes_with("TEST_NODE", self._mark)
        with suppress(psutil.NoSuchProcess):
            children += psutil.Process(self.process.pid).children(recursive=True)
        return set(children)

    def send(self, number):
        for process in self.everything():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def end(self):
        if self.process.returncode is None:
            self.send(signal.SIGKILL)
            self.process.communicate()


class Cluster:
    """Its head has no cards. `variables` are what a driver needs to join."""

    def __init__(self, health_checks=QUICK_HEALTH_CHECKS):
        self._temp = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
        self.variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.nodes = {}
        self._replaced = []
        settings = {"enable_worker_prestart": False, "enable_metrics_collection": False, **health_checks}
        self.address = None
        self.address = self._launch("head", {"_system_config": settings}).address()

    def add(self, *names, npus=8, hidden=None, **variables):
        params = {"gcs_address": self.address, "resources": {"NPU": npus}}
        for node in [self._launch(name, params, hidden, **variables) for name in names]:
            node.address()

    def replace(self, name, **options):
        """Starts Ray again on a node whose raylet has died. Nothing that the old one left is cleared away."""
        self._replaced.append(self.nodes[name])
        self.add(name, **options)

    def own_pids(self):
        """What an idle cluster consists of: no trial's worker, and nothing that a dead raylet has left."""
        roots = [psutil.Process(node.process.pid) for node in (*self.nodes.values(), *self._replaced)]
        below = {child for root in roots for child in root.children(recursive=True)} - set(runners_below())
        return {process.pid for process in (*roots, *below)}

    def _launch(self, name, params, hidden=None, **variables):
        env = {
            **{key: value for key, value in os.environ.items() if not key.startswith("RAY_")},
            **self.variables,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            **variables,
        }
        temp = tempfile.mkdtemp(dir=self._temp.name)  # nodes that start at once would race for socket names
        self.nodes[name] = ClusterNode({"node_name": name, "temp_dir": temp, **params}, env, hidden and str(hidden))
        return self.nodes[name]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in (*self.nodes.values(), *self._replaced):
            node.end()
        self._temp.cleanup()
