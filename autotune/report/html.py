"""`report.html`: one page that holds all it needs."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import datetime
from importlib import resources
from pathlib import Path

import jinja2
from rich.text import Text

from autotune.core.errors import BadInputError
from autotune.core.layout import RunFolder
from autotune.core.recipe import show_changes, show_value
from autotune.core.secrets import redact
from autotune.core.snapshot import Snapshot
from autotune.export import source_patch
from autotune.report import charts, commands, suspects, wording
from autotune.report.result import cautions_of, cost_of, seed_runs
from autotune.report.running import running_trials

_MOST_LOG_CHARS = 4000
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("autotune.report", "page"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def page(snapshot: Snapshot, *, is_elsewhere: bool = False) -> str:
    """A page inside the run folder has relative links, which survive a move of that folder."""
    verdict, answer = snapshot.verdict, commands.answer_of(snapshot)
    probed, probe = suspects.shown_probe(snapshot.history)
    return _TEMPLATES.get_template("report.html").render(
        snapshot=snapshot,
        problem=snapshot.problem,
        reference=snapshot.problem.reference,
        verdict=verdict,
        written=datetime.now().astimezone(),
        wording=wording,
        show_value=show_value,
        show_changes=show_changes,
        log_text=_log_text,
        files=RunFolder(snapshot.folder.absolute() if is_elsewhere else Path()),
        trials={trial.number: trial for trial in snapshot.history},
        running=running_trials(snapshot),
        changes=wording.changes(snapshot),
        diffs=_diffs(snapshot),
        cautions=cautions_of(snapshot),
        known=() if verdict else wording.known(snapshot),
        to_apply=commands.to_apply(answer, snapshot.folder) if answer else (),
        to_repeat=commands.to_repeat(snapshot, answer),
        cost=cost_of(snapshot),
        probed=probed,
        probe=probe,
        suspects=suspects,
        answer=answer,
        seeds=seed_runs(snapshot),
        charts=charts.data(snapshot),
        plotly=resources.files("plotly").joinpath("package_data", "plotly.min.js").read_text(encoding="utf-8"),
    )


def _log_text(tail: str) -> str:
    """Without a terminal's colour codes."""
    return redact(Text.from_ansi(tail).plain if "\x1b" in tail else tail)[-_MOST_LOG_CHARS:]


def _diffs(snapshot: Snapshot) -> dict[str, list[tuple[str, str]]]:
    """For each of the user's files that `--apply` would change, the changed lines with context, and their styles."""
    answer, diffs = commands.answer_of(snapshot), {}
    patch = snapshot.export.patch if snapshot.export else ""
    with suppress(BadInputError):  # the source may have changed since the study, or lie on another machine
        patch += source_patch(answer) if answer else ""
    for name, text in re.findall(r"(?m)^--- (?!/dev/null).*\n\+\+\+ (.*)\n((?:[-+ @\\].*\n)*)", patch):
        body, styles = redact(text).splitlines(), {"+": "added", "-": "removed"}
        near = {j for i, line in enumerate(body) if line[:1] in styles for j in (i - 1, i, i + 1)}
        lines = (line for i, line in enumerate(body) if i in near and line[:1] not in "@\\")
        diffs[Path(name.strip('\t"')).name] = [(styles.get(line[:1], ""), line) for line in lines]
    return diffs
