"""Evidence that a knob never reached the trainer, for runs that are too noisy to show it in their curves."""

from __future__ import annotations

import re
from contextlib import suppress

from autotune.core.layout import RunFolder
from autotune.core.recipe import SEED
from autotune.core.trial import TRAINED, History
from autotune.target import Target
from autotune.target.source_files import source_files
from autotune.worker.tails import start_of

_NUMBER = r"[-+]?\d+\.?\d*(?:e[-+]?\d+)?"


def unreached_knobs(target: Target, folder: RunFolder, trials: History) -> dict[str, str]:
    """The knobs whose printed value stayed the same when another was asked for, each with that evidence."""
    found = {}
    logs = {t.number: start_of(folder.trial(t.number).log) for t in trials if t.outcome and t.outcome.ending in TRAINED}
    for knob, binding in target.wiring.bindings.items():
        if not (name := binding.flag or binding.env or (binding.key or "").rpartition(".")[2]):
            continue
        printed = re.compile(
            rf"""(?<![\w.-])(?<![a-z] )['"]?{_either_spelling(name)}['"]?[ .]*[=:]\s*({_NUMBER})(?!\w)""", re.I
        )
        planned = {
            t.number: t.plan.seed if knob == SEED else t.plan.recipe.get(knob) for t in trials if t.number in logs
        }
        asked = {number: value for number, value in planned.items() if isinstance(value, int | float)}
        shown = {number: set(map(float, printed.findall(logs[number]))) for number in asked}
        values, given = set().union(*shown.values()), [asked[number] for number in asked if shown[number]]
        # A value that the trainer derives would differ between trials, unless it is printed with too few digits.
        if len(values) == 1 and (
            len(set(given)) > 1 if knob == SEED else max(given) > 2 * min(given) and min(values) > 0
        ):
            number = next(number for number in asked if shown[number] - {asked[number]})
            found[knob] = f"trial {number} was given {asked[number]:g}, but every log says {name} is {min(values):g}"
    return found


def unread_knobs(target: Target) -> dict[str, str]:
    """The knobs whose flag or variable no file of the job names. A library may still read it."""
    texts = []
    for path in source_files(target):
        with suppress(OSError):
            texts += [path.read_text(errors="replace")] if path.suffix == ".py" else []
    names = {knob: binding.flag or binding.env for knob, binding in target.wiring.bindings.items() if not binding.key}
    return {
        knob: f"no Python file that the command runs names {name}"
        for knob, name in names.items()
        if name
        and texts
        and not target.stack
        and not any(re.search(_either_spelling(name), text, re.I) for text in texts)
    }


def _either_spelling(name: str) -> str:
    return "[-_]".join(map(re.escape, re.split("[-_]", name.strip("-+="))))
