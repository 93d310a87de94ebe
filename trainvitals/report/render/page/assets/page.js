"use strict";

const HEIGHT = 170;
const COLOURS = ["--blue", "--orange", "--grey", "--purple"];
const FEW_POINTS = 40;
const TIME_STEPS = [0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800]
  .concat([1, 2, 3, 6, 12, 24, 48, 120, 240, 720, 2400].map((hours) => hours * 3600));

const charts = JSON.parse(document.getElementById("data").textContent);
const plots = [];

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const digits = (value, count = 3) => String(Number(value.toPrecision(count)));

function scaled(value, units) {
  let power = 0;
  for (; Math.abs(value) >= 1000 && power < units.length - 1; power++) value /= 1000;
  return digits(value, power ? 4 : 3) + units[power];
}

function elapsed(seconds) {
  for (const [size, name, part, partName] of [[86400, "d", 3600, "h"], [3600, "h", 60, "m"], [60, "m", 1, "s"]]) {
    if (seconds < size) continue;
    const rest = Math.floor((seconds % size) / part);
    return Math.floor(seconds / size) + name + (rest ? ` ${rest}${partName}` : "");
  }
  return digits(seconds) + "s";
}

const SPELL = {
  s: (value) => (value && Math.abs(value) < 1 ? digits(value * 1000) + " ms" : digits(value) + " s"),
  bytes: (value) => scaled(value, [" B", " kB", " MB", " GB", " TB"]),
  "%": (value) => digits(value) + "%",
  W: (value) => digits(value) + " W",
  "": (value) => scaled(value, ["", "k", "M", "B"]),
  time: elapsed,
  step: (value) => scaled(Math.round(value), ["", "k", "M"]),
  rank: String,
};

// Charts on one axis show the same span, so a spike in one lines up with its cause in another.
function span(axis) {
  const places = charts.filter((chart) => chart.axis === axis).map((chart) => chart.x);
  const low = axis === "time" ? 0 : Math.min(...places.map((x) => x[0]));
  const high = Math.max(...places.map((x) => x[x.length - 1]));
  const pad = axis === "rank" ? Math.max(0.5, high / 50) : high > low ? 0 : 1;
  return { min: low - pad, max: high + pad };
}

function zoom(axis, range) {
  for (const { chart, plot } of plots) if (chart.axis === axis) plot.setScale("x", range);
}

function options(chart, width, data) {
  const spell = (kind) => (_, value) => (value == null ? "" : SPELL[kind](value));
  const axis = (kind, more) => ({
    stroke: () => colour("--faint"),
    grid: { stroke: () => colour("--edge"), width: 1 },
    ticks: { show: false },
    values: (_, ticks) => ticks.map(SPELL[kind]),
    ...more,
  });
  const series = [{ label: chart.axis, value: spell(chart.axis) }];
  const bands = [];
  const dots = chart.axis === "rank";
  chart.lines.forEach((line, index) => {
    const paint = (alpha = "") => () => colour(COLOURS[index % COLOURS.length]) + alpha;
    const shared = { value: spell(chart.unit), spanGaps: true };
    const few = chart.x.length < FEW_POINTS;
    data.push(line.values);
    series.push({
      ...shared,
      label: line.label,
      stroke: paint(),
      width: 1.5,
      paths: dots ? () => null : undefined,
      points: { show: dots || few, size: dots && few ? 9 : 4, fill: paint() },
    });
    if (!line.high) return;
    const mean = series.length - 1;
    for (const [label, values] of [["max", line.high], ["min", line.low]]) {
      if (!values) continue;
      data.push(values);
      const quiet = chart.lines.length > 1 ? "extreme" : undefined;
      series.push({ ...shared, label, class: quiet, stroke: paint("66"), width: 0.7, points: { show: false } });
    }
    bands.push({ series: [mean + 1, line.low ? mean + 2 : mean], fill: paint("2b") });
  });
  const whole = span(chart.axis);
  const counted = [1, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8].flatMap((n) => [n, 2 * n, 5 * n]);
  const fromZero = (_, low, high) => [0, chart.unit === "%" ? 100 : high > 0 ? high * 1.08 : 1];
  return {
    width,
    height: HEIGHT,
    series,
    bands,
    scales: { x: { time: false, ...whole }, y: chart.axis === "step" ? {} : { range: fromZero } },
    axes: [
      axis(chart.axis, { size: 26, space: 60, incrs: chart.axis === "time" ? TIME_STEPS : counted }),
      axis(chart.unit, { size: 62 }),
    ],
    legend: { markers: { width: 0, fill: (plot, index) => plot.series[index].stroke(plot, index) } },
    cursor: {
      y: false,
      sync: { key: chart.axis },
      bind: { dblclick: () => () => zoom(chart.axis, whole) },
    },
  };
}

const frames = charts.map((chart) => {
  const figure = document.getElementById("charts").appendChild(document.createElement("figure"));
  figure.className = "card";
  figure.appendChild(document.createElement("h2")).textContent = chart.title;
  return figure.appendChild(document.createElement("div"));
});
charts.forEach((chart, index) => {
  const frame = frames[index];
  const data = [chart.x];
  const plot = new uPlot(options(chart, frame.clientWidth, data), data, frame);
  new ResizeObserver(() => plot.setSize({ width: frame.clientWidth, height: HEIGHT })).observe(frame);
  plots.push({ chart, plot });
});
document.getElementById("hint").hidden = !charts.length;
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const { plot } of plots) plot.redraw(false);
});
