"""Reads the logs of one command line, each to its end or while it grows, and prints the answers."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

import typer

from autotune.core.errors import BadInputError
from autotune.core.events import Length, Restart
from autotune.diagnosis import text
from autotune.diagnosis.analyze import Analysis, DiagnosedLog, analyze
from autotune.diagnosis.comparison import RunResult, Spread, spread_of
from autotune.diagnosis.context import Context
from autotune.diagnosis.result import Diagnosis, json_pieces
from autotune.logs.files import open_log
from autotune.logs.files.text import Log, TextLog, chunks_of, follow_file

_STANDARD_INPUT = "-"
_QUIET_AT_THE_END = 2.0  # seconds for the lines that follow a run's last step
_STOP, _INTERRUPTED = 1, 130
_PROBE = "Next, find where the arithmetic goes wrong: autotune probe -- YOUR COMMAND"
_COMPARE = (
    "Next, find where the two differ: autotune record ref.npz -- THEIR COMMAND, then autotune compare ref.npz -- YOURS"
)


def diagnose_logs(logs: list[str], context: Context, *, as_json: bool) -> int:
    """Prints an answer for each log, and returns the exit status."""
    status, next_step = 0, ""
    runs: list[RunResult] = []
    spread: Spread | None = None
    for log in logs:
        try:
            result = analyze(log, _open(log, context), context, keep_values=as_json)
        except BadInputError as error:
            status = error.exit_code
            _warn(str(error))
            if as_json:
                typer.echo(Diagnosis(log, error=str(error)).to_json())
            continue
        runs += result.runs
        so_far = spread_of(runs, context.reference) if result.runs else None
        spread = so_far or spread
        result = replace(result, diagnosis=replace(result.diagnosis, spread=so_far))
        status = max(status, _show(result, context, as_json))
        if any(text.mismatches(result.diagnosis.comparison)) and next_step != _PROBE:
            next_step = _COMPARE
        next_step = _PROBE if result.diagnosis.advice else next_step
    if spread and not as_json:
        typer.echo(_printable(text.spread_text(spread)))
    if next_step and not as_json:
        typer.echo(next_step)
    return status


def follow_log(name: str, context: Context, *, as_json: bool) -> int:
    """Reads until the run should be stopped, has taken its last step, or closes its pipe.

    A file is first read to its present end, so that an earlier attempt's failure is not held against this one.
    """
    analysis, length, has_warned, was_interrupted = Analysis(context, keep_values=as_json), None, False, False

    def is_over(quiet: float) -> bool:
        nonlocal has_warned
        judge = analysis.judge
        # A watch that can read nothing would otherwise look like a watch on a healthy job.
        if not (judge.stop or quiet or has_warned) and isinstance(log, TextLog) and (hint := log.unread_loss()):
            has_warned = True
            _warn(hint)
        return judge.stopped or (judge.steps is not None and judge.step >= judge.steps and quiet >= _QUIET_AT_THE_END)

    if not isinstance(log := _open(name, context), TextLog):
        raise BadInputError(f"{name}: --follow reads a text log. Name the file that the job prints to.")
    is_file = name != _STANDARD_INPUT and Path(name).is_file()
    if name != _STANDARD_INPUT:
        log = TextLog(name, follow_file(Path(name), is_over), context.reader())
    if sys.stderr.isatty():
        _warn(f"watching {name}. Ctrl-C ends the watch, not the job.")
    try:
        for event in log.events:
            length = event if isinstance(event, Length) else length
            if isinstance(event, Restart) and analysis.judge.stop:
                analysis = Analysis(context, keep_values=as_json)
                analysis.feed(length or Length(0))
            analysis.feed(event)
            if analysis.judge.stop and not is_file:
                break
    except KeyboardInterrupt:
        was_interrupted = True
    log.events.close()
    status = _show(analysis.result(name, log), context, as_json)
    return _INTERRUPTED if was_interrupted else status


def _open(name: str, context: Context) -> Log:
    if name == _STANDARD_INPUT:
        return TextLog("standard input", chunks_of(sys.stdin.buffer), context.reader())
    return open_log(Path(name), context.reader(), {})


def _show(result: DiagnosedLog, context: Context, as_json: bool) -> int:
    if as_json:
        sys.stdout.writelines(json_pieces(result.diagnosis))
        print(flush=True)
    else:
        headline = f"{result.diagnosis.log} ({result.diagnosis.format or 'generic'}): {text.verdict(result, context)}"
        typer.secho(_printable(headline), bold=True, fg="red" if result.should_stop else None)
        typer.echo(_printable(text.body(result, context)) + "\n")
    return _STOP if result.should_stop else 0


def _warn(message: str) -> None:
    typer.echo(f"autotune: {_printable(message)}", err=True)


def _printable(message: str) -> str:
    """A log's own text must not steer the terminal."""
    return "".join(char if char == "\n" or char.isprintable() else " " for char in message)
