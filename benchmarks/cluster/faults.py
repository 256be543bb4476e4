"""Studies on three nodes under a seeded series of faults, each compared with the undisturbed study.

python -m benchmarks.cluster.faults [--seed N] [--faults N]    (exits 1 if an invariant breaks)

Like an operator, it restarts a node that has died, frees the disk, and reruns a driver that has stopped.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from autotune.study import read_snapshot
from autotune.values.trial import Ending
from benchmarks.cluster.study import Study
from tests.engines.bench import runners_below
from tests.engines.cluster import Cluster
from tests.support.project import is_alive, wait_until

NODES, NODE_CARDS, TRIAL_CARDS, PARALLEL = ("a", "b", "c"), 4, 2, 4
KINDS = ("driver", "disk", "rank", "worker", "raylet", "frozen")
OPS = ["Dense", "GELU", "LayerNorm", "Softmax", "Conv2d", "Tanh"]
RECORDING_SECONDS = 1  # a fault this soon after a trainer's exit may come before its worker has recorded it


def new_study(path, **config):
    study = Study(path, TRIAL_CARDS, steps=40, **config)
    return study.edit({"search.fp32_ops": {"subset_of": OPS}, "confirm.runs": 5, "budget.trials": 40})


class Ordeal:
    """One study, from its first driver to its verdict."""

    def __init__(self, path, disk, cluster, dice):
        self.study = new_study(path, pace=0.1)
        self.study.out = disk / path.name
        self.disk, self.cluster, self.dice = disk, cluster, dice
        self.driver = self.study.drive(cluster, PARALLEL)
        self.faults = []  # kind, from, until
        self.stops = Counter()

    def run(self, kinds):
        """Takes faults from the list until it is empty or the study is over. Each strikes where a trial is running."""
        strikes = {}
        with ThreadPoolExecutor(len(KINDS)) as pool:
            while self._is_unfinished():
                kinds += [strikes.pop(done)[0] for done in list(strikes) if done.done() and not done.result()]
                down = {node for strike, (_, node) in strikes.items() if not strike.done()}
                victims = [entry for entry in self._running() if entry["node"] not in down]
                if kinds and victims:
                    kind, victim = kinds.pop(), self.dice.choice(victims)
                    strike = pool.submit(self._strike, kind, victim, self.dice.random() < 0.5)
                    strikes[strike] = kind, victim["node"] if kind in ("raylet", "frozen") else None
                    time.sleep(self.dice.uniform(0, 2.5))  # faults overlap, and some trials finish between them
                time.sleep(0.2)
        kinds += [kind for strike, (kind, _) in strikes.items() if not strike.result()]

    def _running(self):
        return [entry for entry in self.study.journal("start") if all(map(is_alive, entry["pids"]))]

    def _strike(self, kind, victim, coin):
        began = time.time()
        try:
            lasts = getattr(self, f"_{kind}")(victim, coin) or 0
        except (psutil.NoSuchProcess, IndexError):
            return False  # its trial has just ended, so it is dealt again
        self.faults.append((kind, began, began + lasts))
        return True

    def _is_unfinished(self):
        status = self.driver.poll()
        if status in (-signal.SIGKILL, 3):
            if status == 3:
                self.stops[self._last_error()] += 1
                assert self.stops.total() < 30, self.study.said()
            self.driver = self.study.drive(self.cluster, PARALLEL)
        assert status in (None, 0, 1, 3, -signal.SIGKILL) and "Traceback" not in self.study.said(), self.study.said()
        return status not in (0, 1)

    def _last_error(self):
        return self.study.said().rpartition("autotune: ")[2].splitlines()[0].replace(str(self.study.out), "DIR")

    def _rank(self, victim, coin):
        psutil.Process(victim["pids"][coin]).kill()

    def _worker(self, victim, coin):
        runners_below(self.cluster.nodes[victim["node"]].process.pid)[-coin].kill()

    def _driver(self, *_):
        self.driver.kill()
        self.driver.wait()

    def _raylet(self, victim, _):
        self.cluster.nodes[victim["node"]].raylet().kill()
        self.cluster.replace(victim["node"], npus=NODE_CARDS)

    def _frozen(self, victim, coin):
        """Either a stall that Ray sits out, or one so long that it gives the node up, which then wakes."""
        node, seconds = self.cluster.nodes[victim["node"]], 20 if coin else 3
        raylet = node.raylet()
        node.send(signal.SIGSTOP)
        time.sleep(seconds)
        node.send(signal.SIGCONT)
        if seconds > 3:
            wait_until(lambda: not is_alive(raylet.pid))
            self.cluster.replace(victim["node"], npus=NODE_CARDS)
        return seconds + 1

    def _disk(self, *_):
        filler, until = self.disk / "filler", time.time() + 3
        with filler.open("wb", buffering=0) as file:
            while time.time() < until:  # and whatever is freed meanwhile
                try:
                    file.write(bytes(2**20))
                except OSError:
                    time.sleep(0.01)
        filler.unlink()
        return 3

    def findings(self, undisturbed):
        study = self.study
        history = read_snapshot(study.out).history
        endings = {trial.number: trial.outcome.ending for trial in history}
        finished = [trial for trial in history if trial.outcome.ending is Ending.FINISHED]
        ends = {entry["trial"]: entry["time"] for entry in study.journal("end")}
        unrecorded = [at for number, at in ends.items() if endings[number] not in (Ending.FINISHED, Ending.CANCELLED)]
        overtaken = [at for at in unrecorded if any(a - RECORDING_SECONDS <= at <= b for _, a, b in self.faults)]
        repeats = Counter((trial.plan.recipe, trial.plan.seed) for trial in finished)
        starts = Counter(entry["trial"] for entry in study.journal("start"))
        result = study.result()
        return Counter(
            {
                "lost": len(unrecorded) - len(overtaken),
                "counted twice": sum(count - 1 for count in (*repeats.values(), *starts.values())),
                "processes left": len(study.survivors()),
                "cards shared": len(study.journal("shared")),
                "other verdicts": int(any(result[key] != undisturbed[key] for key in ("verdict", "recipe"))),
                "studies": 1,
                "trials": len(history),
                "finished": len(finished),
                "finished during a fault, and run again": len(overtaken),
                "blamed on the recipe": sum(ending is Ending.INVALID for ending in endings.values()),
            }
        )


def endure(scratch, seed, count):
    dice, disk = random.Random(seed), scratch / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "none", disk], check=True)
    calm = new_study(scratch / "undisturbed", pace=0.01)
    calm.run("--resources", f"NPU={PARALLEL * TRIAL_CARDS}", parallel=PARALLEL)
    assert calm.result()["verdict"] == "recovered"
    # Dealt from the end. The two that stop the driver close each round, since a restart is most of a round's time.
    kinds = [kind for _ in range(count) for kind in (*KINDS[:2], *dice.sample(KINDS[2:], 4))][-count:]
    totals, faults, stops = Counter(), Counter(), Counter()
    with Cluster() as cluster:
        cluster.add(*NODES, npus=NODE_CARDS)
        while kinds:
            ordeal = Ordeal(scratch / f"study{totals['studies']}", disk, cluster, dice)
            try:
                ordeal.run(kinds)
            finally:
                ordeal.driver.kill()
                shutil.copytree(ordeal.study.out, ordeal.study.path / "run")
            totals.update(ordeal.findings(calm.result()))
            faults.update(kind for kind, _, _ in ordeal.faults)
            stops.update(ordeal.stops)
            shutil.rmtree(ordeal.study.out)
            print(f"{faults.total()} faults so far: {dict(totals)}", file=sys.stderr)
        totals["processes left"] += cluster.strays()
    return {"seed": seed, "faults": faults, **totals, "the driver stopped for": stops}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=102)
    options = parser.parse_args()
    if "IN_OWN_MOUNTS" not in os.environ:  # for the small disk
        command = ["unshare", "--map-root-user", "--mount", sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        os.execvpe("unshare", command, os.environ | {"IN_OWN_MOUNTS": "1"})
    scratch = Path(tempfile.mkdtemp(prefix="faults-"))
    print(f"The studies are kept in {scratch}", file=sys.stderr)
    figures = endure(scratch, options.seed, options.faults)
    print(json.dumps(figures, indent=2))
    invariants = ("lost", "counted twice", "processes left", "cards shared", "other verdicts")
    sys.exit(any(figures[name] for name in invariants))


if __name__ == "__main__":
    main()
