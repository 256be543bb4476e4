"""Evidence that a knob never reached the trainer, for runs that are too noisy to show it in their curves."""

from __future__ import annotations

import re
from collections.abc import Iterator

from autotune.core.layout import RunFolder
from autotune.core.recipe import SEED
from autotune.core.trial import TRAINED, History
from autotune.target import Target
from autotune.target.source_files import source_files
from autotune.worker.tails import start_of

_NUMBER = r"[-+]?\d+\.?\d*(?:e[-+]?\d+)?"


def unreached_and_doubted(target: Target, folder: RunFolder, trials: History) -> tuple[dict[str, str], dict[str, str]]:
    """The knobs that the logs show unchanged, and those that the job's files cast doubt on. Each has its evidence."""
    unreached, doubted = {}, dict(_doubts(target))
    logs = {t.number: start_of(folder.trial(t.number).log) for t in trials if t.outcome and t.outcome.ending in TRAINED}
    for knob, binding in target.wiring.bindings.items():
        if not (name := binding.flag or binding.env or (binding.key or "").rpartition(".")[2]):
            continue
        planned = {t.number: t.plan.seed if knob == SEED else t.plan.recipe.get(knob) for t in trials}
        shown = {number: values for number, log in logs.items() if (values := _values_set(name, log))}
        asked = {number: value for number in shown if isinstance(value := planned[number], int | float)}
        values, given = set().union(*shown.values()), asked.values()
        if len(set(map(frozenset, shown.values()))) > 1:
            doubted.pop(knob, None)
        # A value that the trainer derives would differ between trials, unless it is printed with too few digits.
        elif len(values) == 1 < len(set(given)) and (knob == SEED or (max(given) > 2 * min(given) and min(values) > 0)):
            number = next(number for number in asked if asked[number] not in values)
            unreached[knob] = (
                f"trial {number} was given {asked[number]:g}, but every log says {name} is {min(values):g}"
            )
    return unreached, doubted


def _doubts(target: Target) -> Iterator[tuple[str, str]]:
    """A flag or a variable that no file of the job names may be read by a library, or by nothing."""
    texts = {} if target.stack else {path: path.read_text(errors="replace") for path in source_files(target)}
    code = [text for path, text in texts.items() if path.suffix == ".py"]
    for knob, binding in target.wiring.bindings.items():
        if not code or binding.key or not (name := binding.flag or binding.env):
            continue
        if not any(re.search(_either_spelling(name), text, re.IGNORECASE) for text in code):
            yield knob, f"no Python file that the command runs names {name}"
        configs = (
            path for path, text in texts.items() if path.suffix not in (".py", ".sh") and _values_set(name, text)
        )
        yield from ((knob, f"{path.name} sets it too, and may override {name}") for path in configs)


def _values_set(name: str, text: str) -> set[float]:
    setting = rf"""(?<![\w.-])(?<![a-z] )['"]?{_either_spelling(name)}['"]?[ .]*[=:]\s*({_NUMBER})(?!\w)"""
    return set(map(float, re.findall(setting, text, re.IGNORECASE)))


def _either_spelling(name: str) -> str:
    return "[-_]".join(map(re.escape, re.split("[-_]", name.strip("-+="))))
