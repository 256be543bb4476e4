"""`report.html`: one page that holds all it needs."""

from __future__ import annotations

from datetime import datetime
from importlib import resources
from pathlib import Path

import jinja2
from rich.text import Text

from autotune import search
from autotune.core.layout import RunFolder
from autotune.core.recipe import FP32_OPS, show_changes, show_value
from autotune.core.secrets import redact
from autotune.core.snapshot import Snapshot
from autotune.core.space import names_in
from autotune.report import charts, commands, wording
from autotune.report.fp32_ops import op_evidence
from autotune.report.module_tree import module_tree, probed_trial
from autotune.report.result import cautions_of, confirming_runs, cost_of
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
    verdict, answer, probed = snapshot.verdict, commands.answer_of(snapshot), probed_trial(snapshot.history)
    probe = probed.outcome.probe if probed and probed.outcome else None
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
        diff=_diff_lines(snapshot),
        cautions=cautions_of(snapshot),
        known=() if verdict else search.known(snapshot.problem, snapshot.history),
        to_apply=commands.to_apply(answer, snapshot.folder) if answer else (),
        to_repeat=commands.to_repeat(snapshot, answer),
        confirming=confirming_runs(snapshot),
        cost=cost_of(snapshot),
        probed=probed,
        tree=probe and module_tree(probe, names_in(answer.recipe.get(FP32_OPS)) if answer else ()),
        ops=op_evidence(snapshot, probe),
        charts=charts.data(snapshot),
        plotly=resources.files("plotly").joinpath("package_data", "plotly.min.js").read_text(encoding="utf-8"),
    )


def _log_text(tail: str) -> str:
    """Without a terminal's colour codes."""
    return redact(Text.from_ansi(tail).plain if "\x1b" in tail else tail)[-_MOST_LOG_CHARS:]


def _diff_lines(snapshot: Snapshot) -> list[tuple[str, str]]:
    """Each changed line of the user's config with a line of context, and its style."""
    lines = snapshot.export.patch.splitlines() if snapshot.export else []
    body = lines[next((i for i, line in enumerate(lines) if line.startswith("@@")), len(lines)) :]
    styles = {"+": "added", "-": "removed"}
    near = {j for i, line in enumerate(body) if line[:1] in styles for j in (i - 1, i, i + 1)}
    return [(styles.get(line[:1], ""), line) for i, line in enumerate(body) if i in near and line[:1] not in "@\\"]
