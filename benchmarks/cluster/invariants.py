"""What must hold of a study that has reached its verdict, checked against its trainers' own record."""

from collections import Counter

from autotune.core.trial import TRAINED, Ending
from autotune.study import read_snapshot


def broken_invariants(study, struck):
    """For each invariant, the trials that break it. `struck` are those that a fault met before they were recorded."""
    trials = {trial.number: trial for trial in read_snapshot(study.out).history if trial.outcome}
    finished = {number: trial for number, trial in trials.items() if trial.outcome.ending is Ending.FINISHED}
    judged = {number for number, trial in trials.items() if trial.outcome.ending in (*TRAINED, Ending.CANCELLED)}
    starts = Counter(entry["trial"] for entry in study.journal("start"))
    ends = {entry["trial"]: entry for entry in study.journal("end")}
    runs = Counter((trial.plan.recipe, trial.plan.seed) for trial in finished.values())
    return {
        "lost": sorted((starts.keys() - trials.keys()) | (ends.keys() - {*judged, *struck})),
        "counted twice": [
            number
            for number, trial in finished.items()
            if runs[trial.plan.recipe, trial.plan.seed] > 1 or starts[number] > 1
        ],
        "steps counted twice": _overcounted(study, trials),
        "wrong curve or score": [n for n, trial in finished.items() if not _is_as_trained(trial.outcome, ends.get(n))],
        "another run's checkpoint": [entry["trial"] for entry in study.journal("foreign")],
        "blamed on the recipe": [number for number, trial in trials.items() if trial.outcome.ending is Ending.INVALID],
        "cards shared": [entry["trial"] for entry in study.journal("shared")],
    }


def _is_as_trained(outcome, end):
    return end and (outcome.metric, list(outcome.curve.loss)) == (end["score"], list(enumerate(end["losses"], 1)))


def _overcounted(study, trials):
    """The last attempt of each run whose attempts together cost more steps than their logs show."""
    excess, last = Counter(), {}
    for number, trial in trials.items():
        run, log = (trial.plan.recipe, trial.plan.seed), study.out / "trials" / str(number) / "train.log"
        excess[run] += trial.outcome.cost.steps - (log.read_text().count("step ") if log.exists() else 0)
        last[run] = number
    return [last[run] for run in +excess]
