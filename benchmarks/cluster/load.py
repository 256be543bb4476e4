"""How busy 64 logical cards on 8 nodes stay, and how soon a diverging trial's cards are free.

python -m benchmarks.cluster.load    (about 5 minutes)
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.cluster.study import Study
from tests.engines.cluster import Cluster
from tests.support.project import is_alive

NODES = CARDS = 8
# Every trial misses the reference, so the sampler always has another to propose.
ENDLESS_WORK = {"sampler": "random", "search": {"lr": {"low": 1e-3, "high": 1.0, "log": True}}, "budget.trials": 200}


def watch(study, cluster, enough):
    """Runs the study until `enough()`. Returns when each trial's last process was first seen to have gone."""
    driver, gone = study.edit(ENDLESS_WORK).drive(cluster=cluster, parallel=NODES), {}
    try:
        while not enough():
            assert driver.poll() is None, study.said()
            for start in study.journal("start"):
                if start["trial"] not in gone and not any(map(is_alive, start["pids"])):
                    gone[start["trial"]] = time.time()
            time.sleep(0.05)
    finally:
        driver.kill()
        driver.wait()
    assert not study.journal("shared")
    return gone


def cycles(study):
    """Each trial's start, with the next start on its node."""
    starts = sorted(study.journal("start"), key=lambda entry: (entry["node"], entry["time"]))
    return [(a, b) for a, b in itertools.pairwise(starts) if a["node"] == b["node"]]


def utilisation(folder, cluster, rounds):
    """Over whole cycles, from a trainer's start to the next on its node. Cards are busy only while a trainer runs."""
    study = Study(folder / "busy", CARDS, failure="short", steps=60, pace=1)
    watch(study, cluster, lambda: len(cycles(study)) >= rounds * NODES)
    assert len({entry["node"] for entry, _ in cycles(study)}) == NODES, "a node stayed idle"
    ends = {entry["trial"]: entry["time"] for entry in study.journal("end")}
    whole = [(a["time"], ends[a["trial"]], b["time"]) for a, b in cycles(study)]
    return {
        "trials": len(whole),
        "busy": round(sum(end - start for start, end, _ in whole) / sum(then - start for start, _, then in whole), 3),
        "seconds between trials": spread([then - end for _, end, then in whole]),
    }


def release(folder, cluster, trials):
    study = Study(folder / "diverging", CARDS, failure="always", steps=300, pace=0.1)
    gone = watch(study, cluster, lambda: len(cycles(study)) >= trials)
    line = {entry["trial"]: entry["time"] for entry in study.journal("diverged")}
    return {
        "trials": len(line.keys() & gone),
        "seconds to the last process gone": spread([gone[n] - line[n] for n in line.keys() & gone]),
        "seconds to the next trainer on those cards": spread([b["time"] - line[a["trial"]] for a, b in cycles(study)]),
    }


def spread(seconds):
    return {"median": round(statistics.median(seconds), 2), "worst": round(max(seconds), 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="one-minute trials on each node; 0 leaves that out")
    parser.add_argument("--diverging", type=int, default=24, help="diverging trials; 0 leaves that out")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Cluster(health_checks={}) as cluster:
        for pair in range(NODES // 2):
            cluster.add(f"node{2 * pair}", f"node{2 * pair + 1}", npus=CARDS)
        for name, measure, size in (("busy", utilisation, options.rounds), ("release", release, options.diverging)):
            if size:
                figures = measure(Path(scratch), cluster, size)
                print(json.dumps({name: figures, "load average": round(os.getloadavg()[0], 1)}), flush=True)


if __name__ == "__main__":
    main()
