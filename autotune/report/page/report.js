"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads some HTML in its labels.
const text = (label) => String(label).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const DASHES = { reference: "dot", yours: "dash", fix: "solid" };
const SYMBOLS = { reference: "circle-open", yours: "x", fix: "circle" };
const references = data.runs.filter((run) => run.role === "reference");

function draw(element, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: color("line"), linecolor: color("line"), zeroline: false, automargin: true };
  const style = {
    height: 265,
    margin: { l: 60, r: 12, t: 28, b: 36 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: color("text"), family: "system-ui, sans-serif", size: 12 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hoverlabel: { bgcolor: color("panel"), font: { color: color("text") }, namelength: -1 },
    modebar: { bgcolor: "rgba(0,0,0,0)", color: color("quiet"), orientation: "v" },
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
    { ...across, type: "rect", y0: limit, y1: value, fillcolor: color("fix-tint"), line: { width: 0 } },
    { ...across, type: "line", y0: value, y1: value, line: { color: color("reference"), width: 1 } },
  ];
}

function drawCurves(element, runs, key) {
  const shown = runs.filter((run) => run[key].x.length);
  element.hidden = !shown.length;
  if (!shown.length) return;
  const traces = shown.map((run, i) => ({
    ...run[key],
    name: text(run.name),
    legendgroup: run.role,
    showlegend: shown.findIndex((other) => other.role === run.role) === i,
    mode: run[key].x.length <= 30 ? "lines+markers" : "lines",
    line: { color: color(run.role), dash: DASHES[run.role], width: run.role === "reference" ? 1.3 : 2 },
    marker: { symbol: SYMBOLS[run.role], size: 6 },
  }));
  const stopped = runs.filter((run) => run.stop);
  const stops = stopped.map(({ stop, role }) => ({
    type: "line", x0: stop.step, x1: stop.step, yref: "paper", y0: 0, y1: 1, line: { color: color(role), width: 1 },
  }));
  const annotations = stopped.map(({ stop, role, name }, i) => ({
    x: stop.step, yref: "paper", y: key === "loss" ? 1 - 0.1 * i : 0.1 * i, xanchor: "left", showarrow: false,
    text: text(`${name.split(" (")[0]} stopped: ${stop.kind}`), font: { color: color(role) },
  }));
  const banded = key === "metric" && data.scoresMetric;
  if (banded) annotations.push({ xref: "paper", x: 0.5, y: data.goal.limit, yanchor: "bottom", showarrow: false, text: "within the tolerance", font: { color: color("quiet") } });
  const values = shown.flatMap((run) => run[key].y).filter((value) => value !== null);
  const wide = Math.min(...values) > 0 && Math.max(...values) > 20 * Math.min(...values);
  draw(element, traces, {
    showlegend: true,
    xaxis: { title: { text: "step", standoff: 4 }, rangemode: "tozero" },
    yaxis: { title: { text: key === "loss" ? "loss" : text(data.metric) }, type: key === "loss" && wide ? "log" : "linear", minorloglabels: "complete" },
    shapes: [...stops, ...(banded ? toleranceBand() : [])],
    annotations,
  });
}

function drawConfirming(element) {
  const dots = (role, x, y) => ({ x, y, mode: "markers", hoverinfo: "x+y", marker: { color: color(role), symbol: SYMBOLS[role], size: 11 } });
  const { values, limit } = data.goal;
  const labels = data.confirming.map((run) => (run.seed === null ? `trial ${run.trial}` : `seed ${run.seed}`));
  const traces = [dots("reference", values.map(() => "reference"), values), dots("fix", labels, data.confirming.map((run) => run.metric))];
  draw(element, traces, {
    showlegend: false,
    xaxis: { type: "category" },
    yaxis: { title: { text: data.scoresMetric ? text(data.metric) : "mean loss error" } },
    shapes: toleranceBand(),
    annotations: [{ xref: "paper", x: 1, y: limit, yanchor: "bottom", showarrow: false, text: "edge of the tolerance" }],
  });
}

function drawTime(element) {
  element.hidden = !data.time.length;
  const column = (key) => data.time.map((row) => row[key]);
  const bars = {
    type: "bar", orientation: "h", y: column("purpose"), x: column("hours"), text: column("text"),
    hoverinfo: "y+text", marker: { color: color("fix") },
  };
  draw(element, [bars], { height: 50 + 32 * data.time.length, margin: { l: 60, r: 12, t: 10, b: 10 }, xaxis: { visible: false }, yaxis: { autorange: "reversed", showgrid: false } });
}

function drawTrial(button) {
  const trial = data.trials[button.dataset.trial];
  const runs = trial ? [...references, { ...trial, role: trial.stop ? "yours" : "fix" }] : [];
  const [loss, metric] = button.closest("tr").nextElementSibling.querySelectorAll(".plot");
  drawCurves(loss, runs, "loss");
  drawCurves(metric, runs, "metric");
}

// A trial's plots are drawn when asked for, so that a long study opens as fast as a short one.
for (const button of document.querySelectorAll("button[data-trial]")) {
  const trial = data.trials[button.dataset.trial];
  button.hidden = !trial || !(trial.loss.x.length || trial.metric.x.length);
  button.addEventListener("click", () => {
    const row = button.closest("tr");
    const open = button.getAttribute("aria-expanded") === "true";
    button.setAttribute("aria-expanded", String(!open));
    if (open) return row.nextElementSibling.remove();
    row.insertAdjacentHTML("afterend", '<tr><td colspan="5"><div class="pair"><div class="plot"></div><div class="plot"></div></div></td></tr>');
    drawTrial(button);
  });
}

function drawAll() {
  drawCurves(document.getElementById("loss"), data.runs, "loss");
  drawCurves(document.getElementById("metric"), data.runs, "metric");
  if (data.confirming.length) drawConfirming(document.getElementById("confirming"));
  drawTime(document.getElementById("time"));
  document.querySelectorAll('button[aria-expanded="true"]').forEach(drawTrial);
  document.body.dataset.drawn = "true";
}

drawAll();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
