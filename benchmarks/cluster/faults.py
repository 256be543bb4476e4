"""1,000 faults, dealt to studies that each run to their verdict. Exits 1 if an invariant breaks.

python -m benchmarks.cluster.faults FOLDER [--share 0.1] [--side-by-side N]

Each study keeps its files and figures in FOLDER, and the same command goes on with the faults that are still undealt.
"""

import argparse
import json
import math
import random
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# A fault that restarts Ray or a driver costs many times the CPU of a killed rank, so there are fewer of those.
FAULTS = {
    "local": {"rank": 540, "supervisor": 296, "full-disk": 15, "killed-driver": 15, "ctrl-c": 10, "ctrl-c-twice": 10},
    "embedded": {"worker": 8, "raylet": 3, "killed-driver": 3, "ctrl-c": 2, "ctrl-c-twice": 8},
    "cluster": {
        "rank": 10,
        "supervisor": 10,
        "worker": 24,
        "raylet": 8,
        "stalled-node": 14,
        "frozen-node": 6,
        "full-disk": 4,
        "killed-driver": 5,
        "ctrl-c": 3,
        "ctrl-c-twice": 6,
    },
}
MOST_IN_A_STUDY = 40
# Its own mounts for a small disk, its own network for its cards' leases and for Ray, and its own processes to count.
NAMESPACES = ("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
INIT = ("bash", "-ec", 'ip link set lo up; "$@"; exit', "init")  # it stays, to reap orphans


def results(folder):
    return {path.parent.name: json.loads(path.read_text()) for path in sorted(folder.glob("*/figures.json"))}


def deal(folder, share):
    """The faults that no finished study has had, as an engine and a list for each new study."""
    done, studies = results(folder).values(), []
    dice = random.Random(len(done))
    for engine, counts in FAULTS.items():
        had = sum((Counter(result["faults"]) for result in done if result["engine"] == engine), Counter())
        kinds = list((Counter({kind: math.ceil(count * share) for kind, count in counts.items()}) - had).elements())
        dice.shuffle(kinds)
        number = math.ceil(len(kinds) / MOST_IN_A_STUDY)
        studies += [(engine, kinds[first::number]) for first in range(number)]
    return studies[::-1]  # the slow ones first


def run_study(folder, number, engine, kinds):
    path, failure = folder / f"{number:03}-{engine}", "short" if number % 4 == 3 else "nan"
    program = (sys.executable, "-m", "benchmarks.cluster.faulty_study", path, engine, failure, *kinds)
    path.mkdir()
    return (
        subprocess.run(["timeout", "--foreground", "--signal=KILL", "1h", *NAMESPACES, *INIT, *program]).returncode == 0
    )


def summary(folder):
    totals, broken, done = defaultdict(Counter), defaultdict(list), results(folder)
    for name, result in done.items():
        totals[f"faults, {result['engine']}"].update(result["faults"])
        for key in ("counts", "resumed after", "the driver stopped for"):
            totals[key].update(result[key])
        for invariant, cases in result["broken"].items():
            broken[invariant] += [f"{name}: {case}" for case in cases]
    broken["no verdict"] = sorted(path.name for path in folder.iterdir() if path.name not in done)
    return {"faults": sum(sum(result["faults"].values()) for result in done.values()), **totals, "broken": broken}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--share", type=float, default=1, help="of each kind's count; 0 only prints the figures")
    parser.add_argument("--side-by-side", type=int, default=4, help="studies at once")
    options = parser.parse_args()
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    while studies := deal(folder, options.share):
        first = max((int(path.name[:3]) + 1 for path in folder.iterdir()), default=0)
        with ThreadPoolExecutor(options.side_by_side) as pool:
            ended = [pool.submit(run_study, folder, number, *study) for number, study in enumerate(studies, first)]
        if not all(study.result() for study in ended):
            break
    figures = summary(folder)
    print(json.dumps(figures, indent=2))
    sys.exit(any(figures["broken"].values()))


if __name__ == "__main__":
    main()
