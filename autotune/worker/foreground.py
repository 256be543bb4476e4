"""Runs a user's command as their shell would, but with a recipe's in-process changes."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from autotune import logs
from autotune.core.attach import AttachReport
from autotune.core.errors import BrokenSetupError
from autotune.core.recipe import Recipe
from autotune.worker import emulation
from autotune.worker.environment import kit_variables

_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FROM_A_TERMINAL = (signal.SIGINT, signal.SIGQUIT)  # A terminal sends these to the command as well.
_START_SECONDS = 120  # after which a framework should have been imported


def run_in_foreground(argv: Sequence[str], attached: Recipe, variables: Mapping[str, str]) -> int:
    """Returns the command's status as a shell reports it, and warns if attach did not get into it."""
    with tempfile.NamedTemporaryFile(prefix="autotune-", suffix=".jsonl") as file:
        events, env = Path(file.name), {**os.environ, **variables}
        env["AUTOTUNE_REPORTING_RANK"] = "none"  # Nobody reads a curve.
        env |= kit_variables(env, {"knobs": attached.to_json()} if attached else None, events)
        try:
            process = subprocess.Popen(argv, env=env, close_fds=False)
        except OSError as error:
            raise BrokenSetupError(f"cannot start {argv[0]!r}: {error.strerror}") from None
        with _signals_forwarded(process):
            with suppress(subprocess.TimeoutExpired):
                process.wait(_START_SECONDS)
            is_warned = bool(attached) and not _report_in(events).imported
            if is_warned:
                _warn(_report_in(events))
            code = process.wait()
        if attached and not is_warned and not (report := _report_in(events)).saw_training:
            _warn(report)
        if code == 0 and (why := emulation.why_not_emulated(env, events)):
            print(f"autotune: {why}", file=sys.stderr)
    return code if code >= 0 else 128 - code


def _report_in(events: Path) -> AttachReport:
    report = AttachReport()
    for line in events.read_text(encoding="utf-8").splitlines():
        report = logs.read_attach_line(line, report)
    return report


def _warn(report: AttachReport) -> None:
    print(f"autotune: the changes have not been applied: {report.why_no_training}", file=sys.stderr)


@contextmanager
def _signals_forwarded(process: subprocess.Popen[bytes]) -> Iterator[None]:
    def forward(number: int, frame: object) -> None:
        if number in _FORWARDED or not os.isatty(0):
            process.send_signal(number)

    before = {number: signal.signal(number, forward) for number in (*_FORWARDED, *_FROM_A_TERMINAL)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
