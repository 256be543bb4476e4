"""For a log whose loss has no name that we know: the line most like a training line, and patterns that read it."""

from __future__ import annotations

import re
from collections import defaultdict

from autotune.logs.fields import MARK, Field, fields_in, split_at_numbers
from autotune.logs.lines import clean

_SHOWN = 200
NO_LOSS = (
    "No line looks like a training loss. If one holds it, give a pattern for it in a target file, "
    "as in `trial: {log: {loss: 'TEXT BEFORE THE LOSS (\\S+)'}}`."
)


def suggest_pattern(text: str, *, least_lines: int = 1) -> str | None:
    """Suggests patterns for a number under an unknown name that behaves as a loss: it changes, or has a step."""
    by_template = defaultdict(list)
    for line in clean(text).splitlines():
        parts = split_at_numbers(line.strip()[:_SHOWN])
        by_template[MARK.join(parts[::2])].append(parts)
    for template, lines in sorted(by_template.items(), key=lambda each: -len(each[1])):
        named = [each for each in fields_in(template) if each.name and isinstance(each.value, int)]
        steps = [("step", _label(each, template) + r"(\d+)") for each in named if each.role == "step"]
        for each in named if len(lines) >= least_lines else ():
            first, last = (parts[2 * each.first + 1] for parts in (lines[0], lines[-1]))
            if each.role == "unknown" and not first.isdigit() and (steps or first != last):
                return _advice("".join(lines[0]), dict(steps[:1]) | {"loss": _label(each, template) + r"(\S+)"})
    return None


def _label(field: Field, template: str) -> str:
    word = field.name.split()[-1]
    gap = r"\s*".join(map(re.escape, re.split(r"\s+", field.text.rpartition(word)[2].removesuffix(MARK))))
    is_ambiguous = re.search(rf"\w{re.escape(word)}", template)
    return (r"\b" if is_ambiguous else "") + re.escape(word) + gap


def _advice(line: str, patterns: dict[str, str]) -> str:
    shown = "".join(char if char.isprintable() else " " for char in line)
    quoted = {key: pattern.replace("'", "''") for key, pattern in patterns.items()}
    keys = "".join(f"\n        {key}: '{pattern}'" for key, pattern in quoted.items())
    return (
        f"One of its lines is\n\n    {shown}\n\n"
        f"To read it, put this in your target file, or alone in a file for `diagnose --target`:\n\n"
        f"    trial:\n      log:{keys}"
    )
