"""`report.html`: one page that holds all it needs."""

from __future__ import annotations

from importlib import resources

import jinja2

from autotune import search
from autotune.report import charts, wording
from autotune.report.evidence import op_evidence
from autotune.report.result import cautions_of, confirming_runs, cost_of
from autotune.values.recipe import FP32_OPS, show_changes, show_value
from autotune.values.snapshot import Snapshot
from autotune.values.trial import Probe

_MOST_SUSPECTS = 15
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("autotune.report", "page"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def page(snapshot: Snapshot) -> str:
    probe, verdict = _latest_probe(snapshot), snapshot.verdict
    pinned = snapshot.export.recipe.get(FP32_OPS) if snapshot.export else ()
    return _TEMPLATES.get_template("report.html").render(
        snapshot=snapshot,
        problem=snapshot.problem,
        reference=snapshot.problem.reference,
        verdict=verdict,
        wording=wording,
        show_value=show_value,
        show_changes=show_changes,
        trials={trial.number: trial for trial in snapshot.history},
        changes=wording.changes(snapshot),
        diff=_diff_lines(snapshot),
        cautions=cautions_of(snapshot),
        known=() if verdict else search.known(snapshot.problem, snapshot.history),
        confirming=confirming_runs(snapshot),
        cost=cost_of(snapshot),
        probe=probe,
        suspects=probe.ranking[:_MOST_SUSPECTS] if probe else (),
        pinned=pinned if isinstance(pinned, tuple) else (),
        ops=op_evidence(snapshot, probe),
        charts=charts.data(snapshot),
        plotly=resources.files("plotly").joinpath("package_data", "plotly.min.js").read_text(encoding="utf-8"),
    )


def _latest_probe(snapshot: Snapshot) -> Probe | None:
    return next((t.outcome.probe for t in reversed(snapshot.history) if t.outcome and t.outcome.probe), None)


def _diff_lines(snapshot: Snapshot) -> list[tuple[str, str]]:
    """Each changed line of the user's config with a line of context, and its style."""
    lines = snapshot.export.patch.splitlines() if snapshot.export else []
    body = lines[next((i for i, line in enumerate(lines) if line.startswith("@@")), len(lines)) :]
    styles = {"+": "added", "-": "removed"}
    near = {j for i, line in enumerate(body) if line[:1] in styles for j in (i - 1, i, i + 1)}
    return [(styles.get(line[:1], ""), line) for i, line in enumerate(body) if i in near and line[:1] not in "@\\"]
