"""For a log that we cannot read: the line most like a training line, and patterns that read it."""

from __future__ import annotations

import re
from collections import Counter

from autotune.logs.lines import clean
from autotune.logs.rules import NUMBER

_SHOWN = 200
_LABELLED = re.compile(rf"(?<!\w)(?P<word>[^\W\d]\w{{0,40}})(?P<gap>[^\w\n.+-]{{1,8}})(?P<number>{NUMBER})")
_LOSS = re.compile(r"(?i)loss(?!_?scal)|cost|objective|损失")
_STEP = re.compile(r"(?i)step|iter|^it$|batch$|update|步|迭代")
_DURATION = re.compile(r"(?i)(?:time|eval|epoch|step|batch|reader)[ _]cost$")
_NOT_LOSS = re.compile(r"(?i)^lr$|rate|time|epoch|scale|speed")


def suggest_pattern(text: str, *, loss_only: bool = False) -> str | None:
    """With `loss_only`, nothing unless a number that comes again and again is labelled as a loss."""
    lines = [line.strip()[:_SHOWN] for line in clean(text).splitlines() if line.strip()]
    shapes = {line: re.sub(NUMBER, "0", line) for line in lines}
    counts = Counter(shapes[line] for line in lines)
    commonest = sorted(shapes, key=lambda line: -counts[shapes[line]])
    if loss_only:
        commonest = [line for line in commonest if counts[shapes[line]] >= 3]
    candidates = [match for line in commonest for match in _LABELLED.finditer(line)]
    candidates = [match for match in candidates if not _DURATION.search(match.string, 0, match.end("word"))]
    named = [match for match in candidates if _LOSS.search(match["word"])]
    plausible = [match for match in candidates if "." in match["number"] and not _NOT_LOSS.search(match["word"])]
    loss = next(iter(named if loss_only else named or plausible), None)
    if loss is None:
        return None if loss_only or not lines else _advice(commonest[0], {"loss": r"TEXT BEFORE THE LOSS (\S+)"})
    steps = [m for m in _LABELLED.finditer(loss.string) if _STEP.search(m["word"]) and m["number"].isdigit()]
    step = {"step": _label(steps[0]) + r"(\d+)"} if steps else {}
    return _advice(loss.string, step | {"loss": _label(loss) + r"(\S+)"})


def _label(match: re.Match[str]) -> str:
    word = match["word"]
    is_ambiguous = re.search(rf"\w{word}", match.string)
    gap = r"\s*".join(re.escape(part) for part in re.split(r"\s+", match["gap"]))
    return (r"\b" if is_ambiguous else "") + word + gap


def _advice(line: str, patterns: dict[str, str]) -> str:
    shown = "".join(char if char.isprintable() else " " for char in line)
    quoted = {key: pattern.replace("'", "''") for key, pattern in patterns.items()}
    keys = "".join(f"\n        {key}: '{pattern}'" for key, pattern in quoted.items())
    return (
        f"One of its lines is\n\n    {shown}\n\n"
        f"To read it, put this in your target file, or alone in a file for `diagnose --target`:\n\n"
        f"    trial:\n      log:{keys}"
    )
