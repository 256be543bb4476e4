"""Keeps apart the series of a log that could each be the metric, and chooses the one of the model that ships."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from itertools import count, product
from typing import NamedTuple

from autotune.core.events import Metric, Origin

Points = tuple[tuple[int, float], ...]

MOST_POINTS = 2000
_MOST_SERIES = 32
_UNKNOWN = Origin("")
_TOKEN = re.compile(r"\s+|(?<![\w@.])-?\d[\d.:,]*(?:[eE][-+]?\d+)?|[\w@]+|.")


@dataclass(frozen=True)
class Rival:
    """One of several series in a log that could each be the metric."""

    label: str  # the words that set it apart, such as `[hard] val_acc`
    line: str  # its latest
    points: Points
    pattern: str | None = None  # for trial.log.metric, if one can select this series alone
    is_outranked: bool = False  # the log's own words put it behind the first: it is training's, or the raw weights'
    is_average: bool = False  # it scores an average of the weights, such as an EMA


class _Score(NamedTuple):
    order: int
    step: int
    value: float
    name: str
    origin: Origin


_Series = list[_Score]


class MetricRecorder:
    def __init__(self, name: str) -> None:
        self._name = name
        self._order = count()
        self._printed: dict[object, _Series] = {}  # by the print statement

    def add(self, event: Metric) -> None:
        if not event.may_be(self._name):
            return
        origin = event.origin or _UNKNOWN
        key: object = event.name, origin.statement
        key = key if key in self._printed or len(self._printed) < _MOST_SERIES else event.name
        series = self._printed.setdefault(key, [])
        if len(series) >= MOST_POINTS:
            # A metric is scored by its last or its best value, so it is thinned, never averaged.
            finite = [score for score in series if math.isfinite(score.value)]
            extremes = [pick(finite, key=lambda score: score.value) for pick in (min, max) if finite]
            series[:] = [score for index, score in enumerate(series) if index % 2 == 0 or score in extremes]
        series.append(_Score(next(self._order), event.step, event.value, event.name, origin))

    def rewind(self, step: int) -> None:
        kept = ((key, [score for score in series if score.step < step]) for key, series in self._printed.items())
        self._printed = {key: series for key, series in kept if series}

    def result(self) -> tuple[Points, tuple[Rival, ...]]:
        """The chosen series' points, and all the series if there is more than one."""
        joined: list[_Series] = []
        for series in self._printed.values():
            if host := next((other for other in joined if _continues(other, series)), None):
                host[:] = sorted(host + series)
            else:
                joined.append(list(series))
        joined.sort(key=lambda series: (_rank(series), series[-1].name == self._name, series[-1].order), reverse=True)
        # A line such as "saved with val acc 91%" may outrank the series that it only echoes at times.
        echoes = [each for each in joined if each is joined[0] or _is_echo(joined[0], each)]
        chosen = max(echoes, key=lambda series: series[-1].origin.evaluation, default=[])
        distinct = [chosen, *(series for series in joined if series not in echoes)]
        return _points(chosen), tuple(_rival(series, distinct) for series in distinct if distinct[1:])


def _points(series: _Series) -> Points:
    return tuple((score.step, score.value) for score in series)


def _rank(series: _Series) -> int:
    return max(score.origin.rank for score in series)


def _agreements(one: _Series, other: _Series, factor: float = 1) -> set[bool]:
    """For each evaluation that printed both, whether they had the same value but for rounding."""
    ours, theirs = ({score.origin.evaluation: score.value for score in series} for series in (one, other))
    pairs = [(round(ours[at] * factor, 10), theirs[at]) for at in ours.keys() & theirs.keys() if at]
    # A value such as 0.9 may have been printed as 0.900, so at least two decimals are compared.
    places = (max(2, min(len(repr(value).partition(".")[2]) for value in pair)) for pair in pairs)
    return {repr(round(a, digits)) == repr(round(b, digits)) for (a, b), digits in zip(pairs, places, strict=True)}


def _is_echo(one: _Series, other: _Series) -> bool:
    return any(_agreements(one, other, factor) == {True} for factor in (1, 100, 0.01))


def _continues(earlier: _Series, series: _Series) -> bool:
    """Whether two print statements report one series, as when a line says more whenever the model is saved."""
    last, first = earlier[-1].origin, series[0].origin
    is_alike = first.is_average == last.is_average
    if earlier[-1].name != series[0].name:
        return is_alike and first.evaluation > last.evaluation
    # The model that ships is often scored once more at the end, after the best checkpoint has been loaded.
    is_repeat = first.statement[0] == last.statement[0] and len(earlier) > 1 and not last.statement[1]
    if is_alike and len(series) == 1 and (is_repeat or first.is_final) and not last.is_final:
        return True
    return False not in _agreements(earlier, series)


def _rival(series: _Series, everyone: list[_Series]) -> Rival:
    origin, name = series[-1].origin, series[-1].name
    before = re.split(r"\d[\d.:,]*\]?\s(?=\D)", origin.line[: origin.at])[-1].strip(" \t:=,|-'\"")
    label = before or name
    if origin.statement[1]:
        label += f" (print {origin.statement[1] + 1})"
    pattern = _pattern_for(origin, [other[-1].origin for other in everyone if other is not series])
    is_outranked = _rank(everyone[0]) > _rank(series) + 1
    return Rival(label, origin.line.strip(), _points(series), pattern, is_outranked, origin.is_average)


def _pattern_for(origin: Origin, others: list[Origin]) -> str | None:
    """The least of the text around a score that finds it and none of the others.

    A whole number stays in the pattern only if no other line has it, as in `loader 0`: an epoch's would be shared.
    """
    before = _TOKEN.findall(origin.line[: origin.at])
    _, *after = _TOKEN.findall(origin.line[origin.at :]) or [""]
    shared = {token for other in others for token in _TOKEN.findall(other.line)}

    def piece(token: str, *, keeps_numbers: bool) -> str:
        if re.match(r"-?\d", token) and not (keeps_numbers and token.rstrip(":,").isdecimal() and token not in shared):
            return r"\S+"
        return r"\s*" if token.isspace() else re.escape(token)

    starts = [index for index in reversed(range(len(before))) if index == 0 or before[index - 1].isspace()]
    for keeps_numbers, tail, start in product((False, True), ([], after), [*starts, None]):
        head, end = (
            "".join(piece(token, keeps_numbers=keeps_numbers) for token in part) for part in (before[start:], tail)
        )
        pattern = ("^" if start is None else "") + head + r"([-\d.]\S*|nan)" + end
        found = {(each.line, match.start(1)) for each in (origin, *others) for match in re.finditer(pattern, each.line)}
        if re.search(r"[^\W\d]{2}", head) and found == {(origin.line, origin.at)}:
            return pattern
    return None
