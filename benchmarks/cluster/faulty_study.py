"""One study under a list of faults, from its first driver to its verdict. `faults.py` runs it, in its own namespaces.

Like an operator, it restarts a node that has died, frees the disk, and reruns a driver that has stopped.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from autotune.core.trial import Ending
from autotune.study import read_snapshot
from benchmarks.cluster.invariants import broken_invariants
from benchmarks.cluster.study import Study
from tests.engines.bench import runners_below
from tests.engines.cluster import Cluster
from tests.support.project import is_alive, wait_until

NODES, CARDS, PARALLEL = ("a", "b", "c"), 2, 3  # no card is spare, so a retry follows on the cards that were struck
MOST_STRUCK = 4  # attempts at one run: else the first would take every fault, and the confirming runs none
OPS = ["Dense", "GELU", "LayerNorm", "Softmax", "Conv2d", "Tanh"]
# For each of the trainer's failures, the right verdict and its change. A run that falls short has no cure.
ANSWERS = {"nan": ("recovered", {"fp32_ops": ["Softmax"]}), "short": ("not-recovered", None)}
ENDING_SECONDS = 20  # after which a process that should have ended counts as left
MOST_STOPS = 30


class FaultyStudy:
    def __init__(self, path, disk, engine, cluster, failure, dice):
        self.study = Study(path, CARDS, failure=failure, steps=40, pace=0.15, checkpoints=True)
        runs = 10 if engine == "local" else 5
        self.study.edit({"search.fp32_ops": {"subset_of": OPS}, "confirm.runs": runs, "budget.trials": 30})
        if failure == "short":  # something to try until the budget is spent
            self.study.edit({"search.lr": {"low": 0.01, "high": 1.0, "log": True}, "budget.trials": 12})
        self.study.out = disk / "run"
        self.disk, self.engine, self.cluster, self.failure, self.dice = disk, engine, cluster, failure, dice
        self.faults, self.stops = Counter(), Counter()
        self.struck = {}  # for each trial that a fault met before its worker had recorded it, the first such fault
        self.left = []
        self.driver = self._drive()

    def run(self, kinds):
        """Each fault strikes a running trial. Those that are still undealt at the verdict are left out."""
        while self._is_unfinished():
            time.sleep(self.dice.uniform(0.1, 1.5))
            self._restart_dead_nodes()
            starts = self.study.journal("start")
            attempts = Counter(entry["run"] for entry in starts)
            running = [e for e in starts if attempts[e["run"]] <= MOST_STRUCK and all(map(is_alive, e["pids"]))]
            if kinds and running and self.driver.poll() is None:
                with suppress(psutil.NoSuchProcess):  # its trial has just ended
                    self._strike(kinds[-1], self.dice.choice(running))
                    self.faults[kinds.pop()] += 1
        self._expect_gone("the verdict", self._strays)

    def _drive(self):
        options = () if self.cluster else ("--resources", f"NPU={PARALLEL * CARDS}")
        engine = "local" if self.engine == "local" else "ray"
        return self.study.drive(*options, cluster=self.cluster, engine=engine, parallel=PARALLEL)

    def _is_unfinished(self):
        status = self.driver.poll()
        if status is None:
            return True
        if status in (0, 1) and (self.study.out / "result.json").exists():
            return False
        if status not in (130, -signal.SIGINT, -signal.SIGKILL):
            reason = self.study.said().rpartition("autotune: ")[2].partition(":")[0]
            self.stops[f"exit {status}: {reason.replace(str(self.study.out), 'DIR')}"] += 1
            assert self.stops.total() < MOST_STOPS, self.study.said()
        self.driver = self._drive()
        return True

    def _restart_dead_nodes(self):
        """Also any that Ray gave up only because the machine was busy."""
        for name in NODES if self.cluster else ():
            if not is_alive(self.cluster.nodes[name].raylet().pid):
                self.cluster.replace(name, npus=CARDS)

    def _strike(self, kind, victim):
        """Each fault's method returns a test for the trials that it met."""
        recorded = {int(path.parent.name) for path in self.study.out.glob("trials/*/outcome.json")}
        is_met = getattr(self, f"_{kind.replace('-', '_')}")(victim)
        for entry in filter(is_met, self.study.journal("start")):
            if entry["trial"] not in recorded:
                self.struck.setdefault(entry["trial"], kind)

    def _rank(self, victim):
        return self._kill(self.dice.choice(victim["pids"]), victim)

    def _supervisor(self, victim):
        return self._kill(victim["supervisor"], victim)

    def _worker(self, victim):
        worker = next((worker for worker in runners_below() if _is_worker_of(victim, worker)), None)
        if worker is None:
            raise psutil.NoSuchProcess(victim["supervisor"])
        return self._kill(worker.pid, victim)

    def _kill(self, pid, victim):
        psutil.Process(pid).kill()
        self._expect_ended(victim)
        return lambda entry: entry == victim

    def _raylet(self, victim):
        if not self.cluster:
            next(process for process in psutil.process_iter(["name"]) if _is_raylet(process)).kill()
        else:
            self.cluster.nodes[victim["node"]].raylet().kill()
        self._expect_ended(victim)
        return lambda entry: entry["node"] == victim["node"]

    def _stalled_node(self, victim):
        """So briefly that Ray sits it out, and no trial may suffer."""
        node = self.cluster.nodes[victim["node"]]
        node.send(signal.SIGSTOP)
        time.sleep(3)
        node.send(signal.SIGCONT)
        return lambda entry: False

    def _frozen_node(self, victim):
        """For so long that Ray gives the node up. Then it wakes, with its trainers."""
        node = self.cluster.nodes[victim["node"]]
        raylet = node.raylet()
        node.send(signal.SIGSTOP)
        time.sleep(30)
        node.send(signal.SIGCONT)
        wait_until(lambda: not is_alive(raylet.pid))
        self._expect_ended(victim)
        return lambda entry: entry["node"] == victim["node"]

    def _full_disk(self, _):
        filler, until = self.disk / "filler", time.monotonic() + 3
        with filler.open("wb", buffering=0) as file:
            while time.monotonic() < until:  # and whatever is freed meanwhile
                try:
                    file.write(bytes(2**20))
                except OSError:
                    time.sleep(0.02)
        filler.unlink()
        return lambda entry: True

    def _killed_driver(self, victim):
        """The next driver starts either at once, beside the dying trials, or when they have ended by themselves."""
        self.driver.kill()
        self.driver.wait()
        if self.dice.random() < 0.5:
            self._expect_gone("a killed driver", self._strays)
        self.driver = self._drive()
        self._expect_ended(victim)
        return lambda entry: True

    def _ctrl_c(self, _, presses=1):
        """When the command returns, its trainers must have gone already."""
        os.killpg(self.driver.pid, signal.SIGINT)
        if presses > 1:
            time.sleep(self.dice.uniform(0.05, 1.5))  # a rank that ignores SIGTERM makes the shutdown last 2 s
            os.killpg(self.driver.pid, signal.SIGINT)
        self.driver.wait()
        self._expect_gone(f"Ctrl-C x{presses}, at the prompt", self.study.survivors, seconds=0)
        self._expect_gone(f"Ctrl-C x{presses}", self._strays)
        return lambda entry: True

    def _ctrl_c_twice(self, victim):
        return self._ctrl_c(victim, presses=2)

    def _expect_ended(self, victim):
        self._expect_gone(f"trial {victim['trial']}", lambda: list(filter(is_alive, victim["pids"])))

    def _expect_gone(self, after, find, seconds=ENDING_SECONDS):
        deadline = time.monotonic() + seconds
        while (pids := find()) and time.monotonic() < deadline:
            time.sleep(0.2)
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                self.left.append(f"{after}: {' '.join(psutil.Process(pid).cmdline()).strip()}")

    def _strays(self):
        """Every process of this namespace but ours and those of an idle cluster."""
        ours = {1, os.getpid(), *(self.cluster.own_pids() if self.cluster else ())}
        return [pid for pid in psutil.pids() if pid not in ours and is_alive(pid)]

    def figures(self):
        study, (verdict, changes) = self.study, ANSWERS[self.failure]
        history, result = read_snapshot(study.out).history, study.result()
        answer = result["verdict"], {change["knob"]: change["to"] for change in result["changes"]}
        is_right = answer == (verdict, changes) if changes else answer[0] == verdict
        finished = [trial for trial in history if trial.outcome.ending is Ending.FINISHED]
        return {
            "engine": self.engine,
            "faults": self.faults,
            "counts": {
                f"studies, {verdict}": 1,
                "trials": len(history),
                "finished": len(finished),
                "finished after a resume": sum(bool(trial.outcome.checkpoint) for trial in finished),
                "half-written checkpoints met": len(study.journal("half-written")),
            },
            "resumed after": self._resumed_after(history),
            "the driver stopped for": self.stops,
            "broken": {
                **broken_invariants(study, self.struck),
                "processes left": self.left,
                "wrong verdict": [] if is_right else [answer],
                "tracebacks": [line for line in study.said().splitlines() if line.startswith("Traceback")],
            },
        }

    def _resumed_after(self, history):
        """For each trainer that loaded a checkpoint, the fault that had last struck its run."""
        resumed = {entry["trial"] for entry in self.study.journal("start") if entry["step"]}
        causes, latest = Counter(), {}
        for trial in history:
            run = trial.plan.recipe, trial.plan.seed
            if trial.number in resumed:
                causes[latest.get(run, "another")] += 1
            if trial.number in self.struck:
                latest[run] = self.struck[trial.number]
        return causes


def _is_worker_of(trial, worker):
    """It holds the other end of the supervisor's standard input."""
    pipe = os.path.realpath(f"/proc/{trial['supervisor']}/fd/0")
    return any(file.resolve().name == Path(pipe).name for file in Path(f"/proc/{worker.pid}/fd").glob("*"))


def _is_raylet(process):
    return process.info["name"] == "raylet" and is_alive(process.pid)


def main(folder, engine, failure, *kinds):
    folder = Path(folder)
    disk = folder / "disk"
    disk.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", disk], check=True)
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster()) if engine == "cluster" else None
        if cluster:
            cluster.add(*NODES, npus=CARDS)
        study = FaultyStudy(folder / "repo", disk, engine, cluster, failure, random.Random(folder.name))
        stack.callback(shutil.copytree, study.study.out, folder / "run")
        study.run(list(kinds))
        (folder / "figures.json").write_text(json.dumps(study.figures(), indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
