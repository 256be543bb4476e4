"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads some HTML in its labels.
const text = (label) => String(label).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const DASHES = { reference: "dot", yours: "dash", fix: "solid" };
const REFERENCE = { role: "reference", name: "Reference" };
const SYMBOLS = { reference: "circle-open", yours: "x", fix: "circle" };

function draw(element, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: color("line"), linecolor: color("line"), zeroline: false, automargin: true };
  const style = {
    dragmode: matchMedia("(pointer: coarse), (max-width: 700px)").matches ? false : "zoom", // A swipe must scroll the page.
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

function line({ role, name, legend = name }, points, showlegend) {
  return {
    ...points,
    name: text(legend),
    showlegend,
    legendgroup: role,
    mode: points.x.length <= 30 ? "lines+markers" : "lines",
    line: { color: color(role), dash: DASHES[role], width: role === "reference" ? 1.3 : 2 },
    marker: { symbol: SYMBOLS[role], size: 6 },
    hovertemplate: `${text(name)}<br>step %{x}: %{y}<extra></extra>`,
  };
}

// The seeds of one recipe share an entry in the legend.
const lines = (runs, key) => runs.map((run, i) => line(run, run[key], run.role !== runs[i - 1]?.role));
const valuesOf = (traces) => traces.flatMap((trace) => trace.y).filter((value) => value !== null);
const extent = (values) => values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);
const sizeOf = (values) => Math.max(...extent(values).map(Math.abs));

// The reference and the runs that passed set the scale. A run that goes far beyond them leaves the plot, and flattens nothing.
function scaleFor(traces, runs, key, reference) {
  const usual = [...reference, ...valuesOf(runs.filter((run) => run.passed).map((run) => run[key]))];
  const size = sizeOf(usual) || Infinity;
  const isFar = (value) => Math.abs(value) > 10 * size;
  const exploded = runs.filter((run) => run[key].y.some(isFar));
  const values = valuesOf(traces);
  const staying = valuesOf(runs.filter((run) => !exploded.includes(run)).map((run) => run[key]));
  const limit = values.some(isFar) ? 2 * sizeOf([...usual, ...staying]) : Infinity;
  const exits = exploded.map(({ role, [key]: { x, y } }) => {
    const step = x[y.findIndex((value) => Math.abs(value) > limit || isFar(value))];
    const peak = y.reduce((a, b) => (Math.abs(b) > Math.abs(a) ? b : a));
    return { role, step, symbol: "triangle-up", text: `off the scale at step ${step}, up to ${peak.toPrecision(2)}` };
  });
  const [low, high] = extent(values.map((value) => Math.max(-limit, Math.min(limit, value))));
  const isLog = key === "loss" && low > 0 && high / low > 20;
  const scale = isLog ? { type: "log", dtick: high / low < 1000 ? "D2" : null } : {}; // Ticks at 1, 2 and 5 do not collide.
  const [from, to] = isLog ? [Math.log10(low), Math.log10(high)] : [low, high];
  const margin = 0.05 * (to - from);
  return { exits, scale: limit < Infinity ? { ...scale, range: [from - margin, to + margin] } : scale };
}

// Every label is in the legend, where none can collide with another.
function drawCurves(element, traces, runs, { title, scale, exits, shapes, namesMarks }) {
  const marks = runs.flatMap(({ role, marks }) => marks.map((mark) => ({ ...mark, role })));
  const crosses = [...exits, ...(namesMarks ? marks : [])].map(({ step, role, symbol = "x", text: label }, i) => ({
    x: [step], y: [0.97 - 0.08 * i], yaxis: "y2", name: text(label), mode: "markers", cliponaxis: false,
    marker: { symbol, size: 11, color: color(role) }, hovertemplate: `${text(label)}<extra></extra>`,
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
    ...shown.map(({ role, raw }) => ({ ...backdrop(role), ...raw, opacity: shown.length > 2 ? 0.12 : 0.25, line: { color: color(role), width: 1 } })),
    ...(loss.x.length ? [...band, line(REFERENCE, loss, true)] : []),
    ...lines(shown, "loss"),
  ];
  const shapes = !data.window ? [] : [{
    type: "rect", x0: data.window[0], x1: data.window[1], yref: "paper", y0: 0, y1: 1, layer: "below",
    fillcolor: color("fix-tint"), line: { width: 0 }, showlegend: true, name: "The steps that were judged",
  }];
  drawCurves(element, traces, shown, { title: "loss", ...scaleFor(traces, shown, "loss", valuesOf([loss])), shapes, namesMarks: true });
}

function drawMetric(element, runs) {
  const shown = runs.filter((run) => run.metric.x.length);
  const traces = [
    ...data.reference.metrics.map((points, i) => line(REFERENCE, points, i === 0)),
    ...lines(shown, "metric"),
  ];
  element.hidden = !traces.length;
  if (element.hidden) return;
  const shapes = data.scoresMetric ? toleranceBand() : [];
  const reference = [...valuesOf(data.reference.metrics), ...(data.scoresMetric ? [data.goal.value, data.goal.limit] : [])];
  drawCurves(element, traces, shown, { title: data.metric, ...scaleFor(traces, shown, "metric", reference), shapes, namesMarks: false });
}

function drawConfirming(element) {
  const dot = (role, name, value) => ({
    x: [name], y: [value], mode: "markers", showlegend: false, hoverinfo: "x+y", marker: { color: color(role), symbol: SYMBOLS[role], size: 11 },
  });
  const traces = [
    ...data.goal.values.map((value) => dot("reference", "reference", value)),
    ...data.confirming.map((number) => data.trials[number])
      .map(({ name, seed, score, passed }) => dot(passed ? "fix" : "yours", seed === null ? name : `seed ${seed}`, score)),
  ];
  draw(element, traces, {
    showlegend: true,
    xaxis: { type: "category" },
    yaxis: { title: { text: data.scoresMetric ? text(data.metric) : "mean loss error" } },
    shapes: toleranceBand(),
  });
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
