"""What a failed command's logs say went wrong. Text in, a cause out."""

from __future__ import annotations

import errno
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.core.trial import Fault

_LONGEST_LINE = 1000


@dataclass(frozen=True)
class Cause:
    fault: Fault
    line: str


def _codes(*codes: int) -> str:
    """A pattern for these error codes. It needs a label, as a bare number is more often a step or a process id."""
    label = r"(?i:\b(?:error_?code|code|error|ret|result|status)(?: is)?)[ :=\[(]{1,4}"
    return rf"{label}(?:{'|'.join(map(str, codes))})\b"


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


# A cause comes before what it causes: peers time out and are killed whenever one rank fails.
_FIRST = {
    Fault.DISK_FULL: _any("No space left on device", "Disk quota exceeded"),
    Fault.HARDWARE: _any(
        r"UCE ERROR|MULTI BIT ECC ERROR|\bEI0013\b|uncorrectable (?:ECC|NVLink) error|GPU has fallen off the bus",
        _codes(507053, 507054, 507055, 507056, 507057, 507904, 507010),
    ),
    Fault.OUT_OF_MEMORY: _any(
        r"(?:NPU|CUDA|CUDA error:) out of memory|OutOfMemoryError|\bMemoryError\b|can't allocate memory|std::bad_alloc",
        r"\bEL0004\b|\bEI0011\b|halMemAlloc failed|Memory not enough|memory isn't enough|Malloc device memory failed",
        _codes(207001),
    ),
}
_AT_START = {
    Fault.BUSY: _any(
        r"\bEJ0001\b|\bEJ0003\b|\bEI0019\b|[Aa]ddress already in use|EADDRINUSE|devices? (?:is/are|are) busy",
        r"Failed to bind|Failed to listen|Failed to (?:start|initialize) (?:the )?tcp server",
        _codes(207004),
    ),
    Fault.SETUP: _any(
        r"\bEE1001\b|\bEI0001\b|\bEI0004\b|invalid device ordinal",
        r"can't open file '|error while loading shared libraries",
        r"\bModuleNotFoundError: No module named [^{]|^\S*python[\d.]*: No module named",
        r"mpirun has detected an attempt to run as root|There are not enough slots available",
        _codes(107001, 507008),
    ),
}
# How torchrun, msrun, mpirun and deepspeed name the exit of the rank that failed first.
_FIRST_EXIT = re.compile(
    r"(?:failed \(exitcode: |with exception\. Error code: |exits with return code = )(?P<code>-?\d{1,3})\b"
    r"|exited on signal (?P<signal>\d{1,2}) "
)
_KILLED = _any(r"Signal 9 \(SIGKILL\) received", r"Received (?:15|Signals\.SIGTERM) death signal")
_PEER_TIMEOUT = _any(r"\bEI0002\b|\bEI0006\b|\bEI0015\b|Watchdog caught collective operation timeout", _codes(507046))
_EXCEPTION = re.compile(r"(?:^|\]:? ?)(?:[\w.]*(?:Error|Exception)|[\w.]+\.(?:exc|errors)\.\w+)(?::|$)|: error: ")
# These match the stop itself, not its settings. Hugging Face announces none, but sums up a loop that ended in order.
_EARLY_STOP = _any(
    r"(?i:early[ -]stop(?:ping|ped)?\b(?!\W*(?:counter|patience)|\s*[:=])|stopp(?:ed|ing)(?: training)? early)",
    r"(?i:(?:no improvement|not improve).{0,200}\bstop)|'train_runtime': ",
)
# What a launcher or a surviving rank raises because another rank failed.
_ECHO = _any(
    r"ChildFailedError|Distributed job exited with exception|CalledProcessError|SignalException|BrokenPipeError",
    r"Connection (?:closed|reset) by peer|total number of timed out node",
)
_BAD = r"(?:nan|-?inf|infinite|non-?finite|not finite)"
_NAN_LOSS = re.compile(
    rf"\bloss\b[^,;|]{{0,30}}\b(?:is|was|became|went|turned|contains)(?: to)? {_BAD}\b"
    rf"|\b{_BAD}(?: (?:or|and) {_BAD})?(?: (?:values?|detected|found|encountered|in|the|training))*"
    r" loss\b(?! ?[:=_]| scal| \d)"
    r"|^(?:\S*\]:? ?)?FloatingPointError|\b(?:training|loss|model) (?:has )?diverged\b",
    re.IGNORECASE,
)
_ENDED_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def cause_of(error: OSError) -> Cause:
    """Classifies an error in our own files or processes."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Cause(Fault.DISK_FULL, f"cannot write in the trial's folder: {error}")
    passing = error.errno in (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ESTALE)
    return Cause(Fault.LOST if passing else Fault.SETUP, f"cannot run the trial: {error}")


def lines_of(text: str) -> list[str]:
    return [line[:_LONGEST_LINE].rstrip() for line in text.splitlines() if line.strip()]


def nan_message(lines: Sequence[str]) -> str | None:
    """The line in which a trainer says that it ends because its loss is not finite."""
    last_message = [*filter(_EXCEPTION.search, lines), *lines[-5:]]
    return _last(_NAN_LOSS, last_message)


def signature(lines: Sequence[str], *, refusals: Sequence[str] = (), trained: bool) -> Cause | None:
    """The cause that a known message in these lines names, if there is one."""
    known = [*_FIRST.items(), *((Fault.REFUSED, re.compile(refusal)) for refusal in refusals)]
    if not trained:  # else such a line was a warning that the run got over
        known += _AT_START.items()
    return next((Cause(fault, line) for fault, pattern in known if (line := _last(pattern, lines))), None)


def exception(lines: Sequence[str]) -> str | None:
    """The last error that is a rank's own."""
    return _last(_EXCEPTION, [line for line in lines if not _ECHO.search(line) and not _PEER_TIMEOUT.search(line)])


def announces_early_stop(lines: Sequence[str]) -> bool:
    return _last(_EARLY_STOP, lines) is not None


def ends_in_traceback(lines: Sequence[str]) -> bool:
    """Whether the log ends in an uncaught error. Tracebacks that Python ignores as it shuts down do not count."""
    starts = [index for index, line in enumerate(lines) if "Traceback (most recent call last)" in line]
    if not starts or "Exception ignored" in "".join(lines[max(0, starts[-1] - 1) : starts[-1]]):
        return False
    return exception(lines[max(starts[-1], len(lines) - 3) :]) is not None


def classify_exit(code: int, lines: Sequence[str], *, refusals: Sequence[str] = (), trained: bool) -> Cause:
    if known := signature(lines, refusals=refusals, trained=trained):
        return known
    raised = exception(lines)
    if -code in _ENDED_FROM_OUTSIDE or code - 128 in _ENDED_FROM_OUTSIDE:
        return Cause(Fault.LOST, f"the command {_describe_exit(code)}")
    first = next(filter(None, map(_FIRST_EXIT.search, lines)), None)
    if first and int(first["signal"] or -int(first["code"])) in _ENDED_FROM_OUTSIDE:
        return Cause(Fault.LOST, f"a rank was killed: {first.string[first.start() :]}")
    if not raised and (line := _last(_KILLED, lines)):
        return Cause(Fault.LOST, line)
    if not raised and (line := _last(_PEER_TIMEOUT, lines)):
        return Cause(Fault.HANG, line)
    last_message = raised or (first and first[0]) or (lines[-1].strip() if lines else "it printed nothing")
    cannot_run = code in (126, 127) and not trained  # as a shell reports it
    return Cause(Fault.SETUP if cannot_run else Fault.CRASH, f"the command {_describe_exit(code)}: {last_message}")


def _describe_exit(code: int) -> str:
    return f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"


def _last(pattern: re.Pattern[str], lines: Sequence[str]) -> str | None:
    return next((line.strip() for line in reversed(lines) if pattern.search(line)), None)
