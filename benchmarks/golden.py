"""The trials that the search chooses on fixed problems, stored so that a refactoring can be shown to change none.

python -m benchmarks.golden             compare every study with the stored file
python -m benchmarks.golden --write     store them anew, after a change that is meant to alter the search
python -m benchmarks.golden --show NAME print one study's trials
"""

from __future__ import annotations

import argparse
import sys
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks import op_lists
from benchmarks.replay.in_process import study_of
from benchmarks.replay.scenarios import all_scenarios
from benchmarks.simulation import Study

STORED = Path(__file__).with_name("golden.txt")


def _op_list_study(count: int, seed: int, probe: str | None) -> Study:
    return op_lists.study_of(count, seed, probe=probe)[1]


def studies() -> dict[str, Callable[[], Study]]:
    """Named problem/seed/workers."""
    made: dict[str, Callable[[], Study]] = {}
    for (place, scenario), workers in product(enumerate(all_scenarios()), (1, 4)):
        seed = place % 6
        problem = replace(scenario.problem(seed), parallel=workers)
        made[f"{scenario.name}/{seed}/{workers}"] = partial(study_of, scenario, problem)
    for count, probe, seed in product((16, 64), (None, "right", "wrong"), range(3)):
        made[f"ops-{count}-{probe or 'no'}-probe/{seed}/1"] = partial(_op_list_study, count, seed, probe)
    return made


def transcript(study: Study) -> str:
    plans = (trial.plan for trial in study.history)
    lines = [f"{p.purpose.value} seed={p.seed} until={p.until} {sorted(p.recipe.items())}" for p in plans]
    return "\n".join([*lines, f"{study.verdict.kind} {sorted(study.verdict.recipe.items())}"])


def digest(study: Study) -> str:
    return f"{study.verdict.kind} {len(study.history)} {zlib.crc32(transcript(study).encode()):08x}"


def stored() -> dict[str, str]:
    return dict(line.split(" ", 1) for line in STORED.read_text().splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--show", metavar="NAME")
    args = parser.parse_args()
    if args.show:
        print(transcript(studies()[args.show]()))
        return
    played = {name: digest(play()) for name, play in studies().items()}
    if args.write:
        STORED.write_text("".join(f"{name} {line}\n" for name, line in played.items()))
    before = stored()
    changed = [f"{name}: {before.get(name)} -> {line}" for name, line in played.items() if before.get(name) != line]
    sys.exit("\n".join(changed) or 0)


if __name__ == "__main__":
    main()
