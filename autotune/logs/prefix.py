"""What loggers and launchers put before a record: the time and the rank."""

from __future__ import annotations

import functools
import re
from datetime import date

LONGEST_PREFIX = 200

_STAMP = re.compile(r"(\d(?:\d\d\d[-/]\d)?\d[-/]?[0-3]\d[ T]\d\d:\d\d):(\d\d(?:\.\d{1,6})?)", re.ASCII)
# torchrun, mpirun, Ray, srun and pdsh
LAUNCHER = re.compile(
    r"\[(?:default|rank ?)\d+\]:? ?|\[\d+,\d+\]<std(?:out|err)>: ?|\([\w.]* ?pid=\d+[^)]{0,40}\) | *\d+: |[\w.-]+-\d+: "
)


def time_in(prefix: str) -> float | None:
    """The last time in it: in a pasted log, those before belong to earlier records."""
    stamps = _STAMP.findall(prefix) if prefix else None
    if not stamps or (minute := _minute(stamps[-1][0])) is None:
        return None
    return minute + float(stamps[-1][1])


@functools.lru_cache(maxsize=64)
def _minute(text: str) -> int | None:
    digits = re.sub(r"\D", "", text)
    month, day, hour, minute = (int(digits[-8:][i : i + 2]) for i in (0, 2, 4, 6))
    try:
        days = date(int(digits[:-8] or 2001), month, 1).toordinal() + day  # glog prints no year
    except ValueError:
        return None
    return ((days * 24 + hour) * 60 + minute) * 60


def rank_in(prefix: str) -> str | None:
    tag = LAUNCHER.match(prefix)
    return tag[0] if tag else None
