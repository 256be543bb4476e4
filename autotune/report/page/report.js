"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads some HTML in its labels.
const text = (label) => String(label).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const DASHES = { reference: "dot", yours: "dash", fix: "solid" };
const SYMBOLS = { reference: "circle-open", yours: "x", fix: "circle" };

function draw(element, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: color("line"), linecolor: color("line"), zeroline: false, automargin: true };
  const style = {
    height: 280,
    margin: { l: 60, r: 12, t: 28, b: 36 },
    paper_bgcolor: color("page"), // not transparent, so that a saved picture can be read anywhere
    plot_bgcolor: color("page"),
    font: { color: color("text"), family: "system-ui, sans-serif", size: 12 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal", maxheight: 0.6 },
    hovermode: "closest",
    hoverlabel: { bgcolor: color("panel"), bordercolor: color("quiet"), font: { color: color("text") } },
    modebar: { bgcolor: "rgba(0,0,0,0)", color: color("quiet"), activecolor: color("text"), orientation: "v" },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
  };
  const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  Plotly.react(element, traces, { ...style, ...layout }, { displaylogo: false, responsive: true, modeBarButtons });
}

function toleranceBand() {
  const across = { xref: "paper", x0: 0, x1: 1, layer: "below" };
  const { value, limit } = data.goal;
  return [
    { ...across, type: "rect", y0: limit, y1: value, fillcolor: color("fix-tint"), line: { width: 0 }, showlegend: true, name: "Within the tolerance" },
    { ...across, type: "line", y0: value, y1: value, line: { color: color("reference"), width: 1 } },
  ];
}

function line(role, name, points) {
  return {
    ...points,
    name: text(name),
    legendgroup: role,
    mode: points.x.length <= 30 ? "lines+markers" : "lines",
    line: { color: color(role), dash: DASHES[role], width: role === "reference" ? 1.3 : 2 },
    marker: { symbol: SYMBOLS[role], size: 6 },
    hovertemplate: `${text(name)}<br>step %{x}: %{y}<extra></extra>`,
  };
}

// Every label is in the legend, where none can collide with another.
function drawCurves(element, traces, runs, { title, scale, shapes, namesMarks }) {
  const marks = runs.flatMap(({ role, marks }) => marks.map((mark) => ({ ...mark, role })));
  const crosses = (namesMarks ? marks : []).map(({ step, role, text: label }, i) => ({
    x: [step], y: [0.97 - 0.08 * i], yaxis: "y2", name: text(label), mode: "markers", cliponaxis: false,
    marker: { symbol: "x", size: 11, color: color(role) }, hovertemplate: `${text(label)}<extra></extra>`,
  }));
  const rules = marks.map(({ step, role }) => ({
    type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { color: color(role), width: 1 },
  }));
  draw(element, [...traces, ...crosses], {
    showlegend: true,
    xaxis: { title: { text: "step", standoff: 4 }, rangemode: data.window ? "normal" : "tozero" },
    yaxis: { title: { text: text(title) }, ...scale, minorloglabels: "complete" },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    shapes: [...shapes, ...rules],
  });
}

function drawLoss(element, runs) {
  const shown = runs.filter((run) => run.loss.x.length || run.marks.length);
  const { loss, low, high } = data.reference;
  element.hidden = !shown.length && !loss.x.length;
  if (element.hidden) return;
  const backdrop = (role) => ({ mode: "lines", legendgroup: role, showlegend: false, hoverinfo: "skip" });
  const edge = { ...backdrop("reference"), x: loss.x, line: { width: 0 } };
  const band = [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: color("reference-tint") }];
  const traces = [
    ...shown.map(({ role, raw }) => ({ ...backdrop(role), ...raw, opacity: 0.25, line: { color: color(role), width: 1 } })),
    ...(loss.x.length ? [...band, line("reference", "Reference", loss)] : []),
    ...shown.map((run) => line(run.role, run.name, run.loss)),
  ];
  const values = traces.flatMap((trace) => trace.y).filter((value) => value !== null);
  const ratio = Math.min(...values) > 0 ? Math.max(...values) / Math.min(...values) : 0;
  const scale = ratio > 20 ? { type: "log", dtick: ratio < 1000 ? "D2" : null } : {}; // at 1, 2 and 5, or labels collide
  const shapes = !data.window ? [] : [{
    type: "rect", x0: data.window[0], x1: data.window[1], yref: "paper", y0: 0, y1: 1, layer: "below",
    fillcolor: color("fix-tint"), line: { width: 0 }, showlegend: true, name: "The steps that were judged",
  }];
  drawCurves(element, traces, shown, { title: "loss", scale, shapes, namesMarks: true });
}

function drawMetric(element, runs) {
  const shown = runs.filter((run) => run.metric.x.length);
  const traces = [
    ...data.reference.metrics.map((points, i) => ({ ...line("reference", "Reference", points), showlegend: i === 0 })),
    ...shown.map((run) => line(run.role, run.name, run.metric)),
  ];
  element.hidden = !traces.length;
  if (element.hidden) return;
  const shapes = data.scoresMetric ? toleranceBand() : [];
  drawCurves(element, traces, shown, { title: data.metric, shapes, namesMarks: false });
}

function drawConfirming(element) {
  const dots = (role, x, y) => ({ x, y, mode: "markers", showlegend: false, hoverinfo: "x+y", marker: { color: color(role), symbol: SYMBOLS[role], size: 11 } });
  const { values } = data.goal;
  const labels = data.confirming.map((run) => (run.seed === null ? `trial ${run.trial}` : `seed ${run.seed}`));
  const traces = [dots("reference", values.map(() => "reference"), values), dots("fix", labels, data.confirming.map((run) => run.metric))];
  draw(element, traces, {
    showlegend: true,
    xaxis: { type: "category" },
    yaxis: { title: { text: data.scoresMetric ? text(data.metric) : "mean loss error" } },
    shapes: toleranceBand(),
  });
}

function drawTime(element) {
  element.hidden = !data.time.length;
  const column = (key) => data.time.map((row) => row[key]);
  const bars = {
    type: "bar", orientation: "h", y: column("purpose"), x: column("hours"), text: column("text"),
    hoverinfo: "y+text", insidetextfont: { color: color("page") }, marker: { color: color("fix") },
  };
  draw(element, [bars], { height: 50 + 32 * data.time.length, margin: { l: 60, r: 12, t: 10, b: 10 }, xaxis: { visible: false }, yaxis: { autorange: "reversed", showgrid: false } });
}

function drawTrial(button) {
  const trial = data.trials[button.dataset.trial];
  if (!trial) return;
  const runs = [{ ...trial, role: trial.marks.length ? "yours" : "fix" }];
  const [loss, metric] = button.closest("tr").nextElementSibling.querySelectorAll(".plot");
  drawLoss(loss, runs);
  drawMetric(metric, runs);
}

// A trial's plots are drawn when asked for, so that a long study opens as fast as a short one.
function showDetails(button, open) {
  button.setAttribute("aria-expanded", String(open));
  button.closest("tr").nextElementSibling.hidden = !open;
  if (open) drawTrial(button);
}

function showLinkedTrial() {
  const button = document.getElementById(location.hash.slice(1))?.querySelector(":scope > td > button[data-trial]");
  if (button) showDetails(button, true);
}

// A page that is served over plain HTTP has no clipboard, so the command is selected too.
async function copy(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Press Ctrl-C";
  }
}

function drawAll() {
  drawLoss(document.getElementById("loss"), data.runs);
  drawMetric(document.getElementById("metric"), data.runs);
  if (data.confirming.length) drawConfirming(document.getElementById("confirming"));
  drawTime(document.getElementById("time"));
  document.querySelectorAll('button[aria-expanded="true"]').forEach(drawTrial);
  document.body.dataset.drawn = "true";
}

for (const button of document.querySelectorAll("button[data-trial]")) {
  button.addEventListener("click", () => showDetails(button, button.getAttribute("aria-expanded") !== "true"));
}
for (const button of document.querySelectorAll("button.copy")) button.addEventListener("click", () => copy(button));
addEventListener("hashchange", showLinkedTrial);
showLinkedTrial();
drawAll();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
