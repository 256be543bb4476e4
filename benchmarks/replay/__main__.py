"""Score the search on the recorded runs, with stock Optuna beside it.

python -m benchmarks.replay                     in process: about a minute of CPU a seed, most of it Optuna's
python -m benchmarks.replay --installed         through `autotune run`: about 10 minutes a seed
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from benchmarks.replay.in_process import score_in_process
from benchmarks.replay.installed import score_installed
from benchmarks.replay.scenarios import Scenario, all_scenarios
from benchmarks.replay.scoring import Score, figures
from benchmarks.replay.stock import score_stock


def _plot(scores: Mapping[str, list[Score]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.add_subplot(xlim=(0, 40), ylim=(0, 101))
    for name, scored in scores.items():
        broken = [score for score in scored if score.scenario.group == "broken"]
        costs = sorted(score.runs for score in broken if score.lean)
        shares = [100 * i / len(broken) for i in range(len(costs) + 1)]
        axes.step([0, *costs, 60], [*shares, shares[-1]], where="post", label=name, linewidth=2)
    axes.set(xlabel="Full runs spent, confirmation included", ylabel="Leanest recipe confirmed (% of searches)")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "replay"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _shown(name: str, value: float) -> str:
    return f"{value:.2f}" if name.endswith(("runs", "changes")) else f"{value:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--variants", type=int, nargs="+", default=[0], help="references; 3 and 5 shaped no rule")
    parser.add_argument("--only", default="", metavar="TEXT", help="scenarios with this in their name")
    parser.add_argument("--installed", action="store_true", help="drive the command, with real processes")
    parser.add_argument("--no-stock", action="store_true", help="leave Optuna out")
    parser.add_argument("--three", action="store_true", help="also search with confirm.runs: 3")
    parser.add_argument("--blind", action="store_true", help="also search with no overflows or scale in the log")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="success against runs spent")
    args = parser.parse_args()
    searches: dict[str, Callable[[Scenario, int], Score]] = {
        "autotune": score_installed if args.installed else score_in_process
    }
    if args.three:
        searches["autotune, confirm.runs: 3"] = partial(score_in_process, confirm_runs=3)
    if args.blind:
        searches["autotune, no overflows logged"] = partial(score_in_process, scaler_is_logged=False)
    if not args.no_stock:
        searches["Optuna: TPE, median pruner"] = score_stock
    scenarios = [scenario for variant in args.variants for scenario in all_scenarios(args.only, variant)]
    jobs = [(scenario, seed) for scenario in scenarios for seed in range(args.seeds)]
    scores = {name: [search(*job) for job in jobs] for name, search in searches.items()}
    columns = [figures(scored) for scored in scores.values()]
    print(f"| {len(jobs)} searches | {' | '.join(scores)} |\n{'| --- ' * (len(scores) + 1)}|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(_shown(name, column[name]) for column in columns)} |")
    if args.plot:
        _plot(scores, args.plot)


if __name__ == "__main__":
    main()
