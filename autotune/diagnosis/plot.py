"""A small plot for the terminal."""

from __future__ import annotations

import math

import plotille

from autotune.core.curve import Points

_WIDTH, _HEIGHT, _MARGIN = 60, 8, 10
_LOG_SCALE_FROM = 100  # times between the lowest value and the highest


def plot(name: str, ours: Points, theirs: Points, stop_at: int | None) -> list[str]:
    """The run as a line, and the reference as dots over the same steps."""
    if len(ours) < 2 or ours[0][0] >= ours[-1][0]:
        return []
    first, last = ours[0][0], ours[-1][0]
    theirs = tuple(point for point in theirs if first <= point[0] <= last and math.isfinite(point[1]))
    values = [value for _, value in (*ours, *theirs) if math.isfinite(value)]
    if not values:
        return []
    low, high = min(values), max(values)
    is_log = low > 0 and high > _LOG_SCALE_FROM * low
    scaled = math.log if is_log else lambda value: value / 2  # halved, so that the range cannot overflow
    bottom, span = scaled(low), scaled(high) - scaled(low)

    def place(step: int, value: float) -> tuple[float, float]:
        height = (scaled(value) - bottom) / span if span else 0.5
        return (step - first) / (last - first) * (1 - 0.5 / _WIDTH), height * (1 - 0.25 / _HEIGHT)

    canvas = plotille.Canvas(_WIDTH, _HEIGHT)
    line = [place(*point) for point in ours if math.isfinite(point[1])]
    for start, end in zip(line, line[1:] or line, strict=False):
        canvas.line(*start, *end)
    for point in theirs[:: max(1, len(theirs) // 20)]:
        canvas.point(*place(*point), marker="o")
    labels = [f"{high:.4g}", *[""] * (_HEIGHT - 2), f"{low:.4g}"]
    rows = [f"{label:>{_MARGIN}} │{row}" for label, row in zip(labels, canvas.plot().splitlines(), strict=True)]
    axis = _axis(ours, stop_at)
    key = [name + (" (log scale)" if is_log else ""), *(["o reference"] if theirs else [])]
    key += [meaning for meaning in ("^ stop", "x not finite") if meaning[0] in axis]
    indent = " " * (_MARGIN + 1)
    return [f"{indent} {'   '.join(key)}", *rows, f"{indent}└{axis}", f"{indent} {first:<20}{last:>{_WIDTH - 20}}"]


def _axis(points: Points, stop_at: int | None) -> str:
    first, last = points[0][0], points[-1][0]
    marks = [(step, "x") for step, value in points if not math.isfinite(value)]
    axis = ["─"] * _WIDTH
    for step, mark in (*marks, *([(stop_at, "^")] if stop_at is not None and stop_at >= first else [])):
        axis[min(_WIDTH - 1, (step - first) * _WIDTH // (last - first))] = mark
    return "".join(axis)
