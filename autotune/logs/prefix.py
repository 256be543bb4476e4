"""What loggers and launchers put before a record: the time and the rank."""

from __future__ import annotations

import functools
import re
from datetime import date

_MINUTE = re.compile(r"\d(?:\d\d\d[-/]\d)?\d[-/]?[0-3]\d[ T]\d\d:\d\d$", re.ASCII)
_MINUTE_LENGTH = len("2024-01-31 23:59")
# torchrun, mpirun, Ray, srun and pdsh
LAUNCHER = re.compile(
    r"\[(?:default|rank ?)\d+\]:? ?|\[\d+,\d+\]<std(?:out|err)>: ?|\([\w.]* ?pid=\d+[^)]{0,40}\) | *\d+: |[\w.-]+-\d+: "
)


def time_of(up_to_the_minute: str, seconds: str) -> float | None:
    """The date is read once a minute."""
    minute = _minute(up_to_the_minute[-_MINUTE_LENGTH:])
    return None if minute is None else minute + float(seconds.replace(",", ""))


@functools.lru_cache(maxsize=64)
def _minute(text: str) -> int | None:
    stamp = _MINUTE.search(text)
    if stamp is None:
        return None
    digits = re.sub(r"\D", "", stamp[0])
    month, day, hour, minute = (int(digits[-8:][i : i + 2]) for i in (0, 2, 4, 6))
    try:
        days = date(int(digits[:-8] or 2001), month, 1).toordinal() + day  # glog prints no year
    except ValueError:
        return None
    return ((days * 24 + hour) * 60 + minute) * 60


def rank_in(line: str) -> str | None:
    tag = LAUNCHER.match(line)
    return tag[0] if tag else None
