"""Several workers against one, on the recorded problems, in simulated time.

python -m benchmarks.parallel [--workers 2 4]
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from statistics import fmean

from benchmarks.replay.in_process import score_of, study_of
from benchmarks.replay.recording import STEPS
from benchmarks.replay.scenarios import all_scenarios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--seeds", type=int, default=6)
    args = parser.parse_args()
    jobs = [(s, seed) for s in all_scenarios() if s.group in ("broken", "nolog") for seed in range(args.seeds)]
    print("| Workers | Wall time, in full runs | Device time, in full runs | Leanest | False |\n" + "| --- " * 5 + "|")
    serial = None
    for workers in (1, *args.workers):
        studies = [(s, study_of(s, replace(s.problem(seed), parallel=workers))) for s, seed in jobs]
        scores = [score_of(*pair) for pair in studies]
        wall, device = fmean(study.seconds for _, study in studies) / STEPS, fmean(score.runs for score in scores)
        serial = serial or device
        print(
            f"| {workers} | {wall:.2f} ({wall / serial:.2f}×) | {device:.2f} ({device / serial:.2f}×) "
            f"| {fmean(score.lean for score in scores):.0%} | {sum(score.false for score in scores)} of {len(jobs)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
