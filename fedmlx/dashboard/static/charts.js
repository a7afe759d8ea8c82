// The curves. They share a cursor and a zoom: drag to zoom, double-click to undo, click for that round's timeline.

import { byId, h, show } from "./dom.js";
import { bytes, count, duration, figure, TIME_STEPS, WHOLE_STEPS } from "./format.js";

const MOST_CHARTS = 12; // clients name metrics too, so there can be any number
const SMOOTH_FROM = 300; // points in view
const SOURCES = [
  ["", "--accent"],
  ["val_", "--teal"],
  ["train_", "--orange"],
];

const charts = new Map();
let zoom = null;
let everything = false;
let latest = null;

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
const size = (body) => ({ width: body.clientWidth, height: body.clientHeight });
const resizing = new ResizeObserver(() => charts.forEach(({ plot, body }) => plot.setSize(size(body))));
matchMedia("(prefers-color-scheme: dark)").onchange = () => charts.forEach(({ plot }) => plot.redraw(false, true));

export function showCharts(run, rounds, choose) {
  latest = { run, rounds, choose };
  const metrics = metricCharts(run, rounds);
  const shown = everything ? metrics : metrics.slice(0, MOST_CHARTS);
  const more = h("button.more", `Show all ${count(metrics.length)} metrics`);
  more.onclick = () => ((everything = true), showCharts(run, rounds, choose));
  const [curves, costs] = [shown, costCharts()].map((specs) => (rounds.length > 1 ? specs.map(drawn) : []));
  for (const [key, { card, plot, body }] of charts) {
    if (curves.includes(card) || costs.includes(card)) continue;
    resizing.unobserve(body);
    plot.destroy();
    charts.delete(key);
  }
  place(byId("curves"), shown.length < metrics.length ? [...curves, more] : curves);
  place(byId("costs"), costs);
}

function place(parent, cards) {
  const same = cards.length === parent.children.length && cards.every((card, i) => card === parent.children[i]);
  if (!same) parent.replaceChildren(...cards);
}

/** A chart for each metric, with its central, validation and training values together. */
function metricCharts(run, rounds) {
  const names = new Set(rounds.flatMap((row) => Object.keys(row.metrics).filter((name) => row.metrics[name] != null)));
  const spread = (name) => name.startsWith("val_") && name.endsWith("_std") && names.has(name.slice(0, -4));
  const stem = (name) => name.replace(/^(train|val)_/, "");
  const rank = (title) => (title === "loss" ? 0 : title === stem(run.trend.metric ?? "") ? 1 : 2);
  const titles = [...new Set([...names].filter((name) => !spread(name)).map(stem))];
  const of = (name) => (row) => (Object.hasOwn(row.metrics, name) ? row.metrics[name] : null);
  return titles
    .sort((a, b) => rank(a) - rank(b))
    .map((title) => ({
      title,
      format: figure,
      lines: SOURCES.map(([prefix, tint]) => ({ label: prefix + title, tint, value: of(prefix + title) }))
        .filter(({ label }) => names.has(label) && stem(label) === title)
        .map((line) => ({ ...line, spread: spread(`${line.label}_std`) && of(`${line.label}_std`) })),
    }));
}

function costCharts() {
  const line = (label, tint, value) => ({ label, tint, value: (row) => (row.round ? value(row) : null) });
  const traffic = [line("up", "--accent", (row) => row.bytes_up), line("down", "--teal", (row) => row.bytes_down)];
  return [
    {
      title: "Time per round",
      format: duration,
      incrs: TIME_STEPS,
      lines: [line("time", "--accent", (r) => r.finished - r.started)],
    },
    {
      title: "Updates per round",
      format: count,
      incrs: WHOLE_STEPS,
      lines: [line("updates", "--accent", (row) => row.clients)],
    },
    { title: "Traffic per round", format: bytes, lines: traffic },
  ].map((spec) => ({ ...spec, fromZero: true }));
}

/** A client may report any number, and uPlot's axes overflow near the ends of what a float holds. */
const drawable = (value) => (Math.abs(value) < 1e30 ? value && Math.fround(value) : null);

function drawn(spec) {
  const values = spec.lines.map((line) => latest.rounds.map((row) => drawable(line.value(row))));
  const log = !spec.fromZero && squashed(values.flat().filter((value) => value != null));
  const key = JSON.stringify([spec.title, spec.fromZero, log, spec.lines.map((line) => line.label)]);
  if (!charts.has(key)) charts.set(key, created(spec, log));
  fill(Object.assign(charts.get(key), { spec, values }));
  return charts.get(key).card;
}

/** Whether most of a curve would lie flat along the bottom of a linear scale. */
function squashed(values) {
  const sorted = Float64Array.from(values).sort();
  const [low, middle, high] = [sorted[0], sorted[sorted.length >> 1], sorted.at(-1)];
  return low > 1e-20 && high < 1e20 && high > 5 * low && middle - low < (high - low) / 10;
}

/** Each line is drawn twice: faintly as it is, and on top smoothed, which for a short run is as it is too. */
function fill(chart) {
  const last = latest.rounds.length - 1;
  if (zoom && zoom.max > last) zoom = null;
  const { min, max } = zoom ?? { min: 0, max: last };
  const reach = max - min > SMOOTH_FROM ? Math.round((max - min) / 200) : 0;
  const data = [latest.rounds.map((row) => row.round), ...chart.values, ...chart.values.map((v) => smoothed(v, reach))];
  chart.plot.batch(() => {
    chart.plot.setData(data, false);
    chart.plot.setScale("x", { min, max });
  });
  label(chart, chart.plot.cursor.idx);
}

/** A centred mean that narrows towards the start, where a curve is steep. */
function smoothed(values, reach) {
  return values.map((value, index) => {
    if (value == null) return null;
    const own = Math.min(reach, index >> 2);
    let [sum, known] = [0, 0];
    for (let at = index - own; at <= index + own; at++) {
      sum += values[at] ?? 0;
      known += values[at] != null;
    }
    return sum / known;
  });
}

function label({ legend, spec, values }, index) {
  const entries = spec.lines.map((line, number) => {
    const at = index ?? values[number].findLastIndex((value) => value != null);
    const spread = line.spread && latest.rounds[at] && line.spread(latest.rounds[at]);
    const value = h("b", spec.format(values[number][at]), spread ? ` ± ${figure(spread)}` : null);
    return h("span.key", { style: `--tint:var(${line.tint})` }, h("span", line.label), value);
  });
  show(legend, entries, index != null && h("span", `round ${count(index)}`));
}

function created(spec, log) {
  const [legend, body] = [h(".legend"), h(".plot", { role: "img", "aria-label": `${spec.title}, by round` })];
  const card = h("figure.card", h("figcaption", h("h2", spec.title, log && h("small", " log scale")), legend), body);
  const chart = { card, legend, body, spec, values: spec.lines.map(() => []) };
  const axis = { stroke: () => colour("--muted"), font: `11px ${colour("--font")}`, ticks: { show: false }, gap: 6 };
  const grid = { stroke: () => colour("--line"), width: 1 };
  const line = { spanGaps: true, points: { show: false } };
  const options = {
    width: 300,
    height: 200,
    padding: [8, 14, 0, 0],
    legend: { show: false },
    cursor: {
      y: false,
      points: { show: false },
      sync: { key: "rounds", filters: { pub: (type) => type === "mousemove" } },
      drag: { setScale: false, dist: 6 },
      bind: { dblclick: () => () => (zoomTo(null), latest.choose(null)) },
    },
    scales: { x: { time: false }, y: { distr: log ? 3 : 1, range: (_, low, high) => range(low, high, spec, log) } },
    axes: [
      {
        ...axis,
        size: 24,
        space: 64,
        incrs: WHOLE_STEPS,
        grid: { show: false },
        values: (_, ticks) => ticks.map(count),
      },
      {
        ...axis,
        size: 56,
        space: 28,
        grid,
        values: (_, ticks) => ticks.map(spec.format),
        ...(log ? LOG_TICKS : spec.incrs && { incrs: spec.incrs }),
      },
    ],
    series: [
      {},
      ...spec.lines.map(({ tint }) => ({ ...line, stroke: () => `${colour(tint)}38`, width: 1 })),
      ...spec.lines.map(({ tint }) => ({
        ...line,
        stroke: () => colour(tint),
        width: 2,
        points: { space: 24, size: 5, fill: () => colour(tint) },
      })),
    ],
    hooks: {
      setCursor: [(plot) => label(chart, plot.cursor.idx)],
      setSelect: [selected],
      drawAxes: [markChanges],
    },
  };
  chart.plot = new uPlot(options, [[], ...options.series.slice(1).map(() => [])], body);
  chart.plot.over.onclick = () => chart.plot.cursor.idx && latest.choose(chart.plot.cursor.idx);
  resizing.observe(body);
  return chart;
}

function range(low, high, { fromZero }, log) {
  if (low == null) return log ? [1, 10] : [0, 1];
  if (log) return [low / 1.2, high * 1.2];
  return fromZero ? [0, 1.1 * high || 1] : uPlot.rangeNum(low, high, 0.08, true);
}

const LOG_TICKS = {
  filter: (_, ticks) => ticks,
  splits(_, __, low, high) {
    const [first, decades] = [Math.floor(Math.log10(low)), Math.log10(high / low)];
    if (decades < 0.8) {
      const step = WHOLE_STEPS.map((n) => n * 10 ** (first - 2)).find((step) => (high - low) / step < 5);
      return [0, 1, 2, 3, 4].map((n) => (Math.ceil(low / step) + n) * step).filter((tick) => tick <= high);
    }
    const heads = decades > 3 ? [1] : decades > 1.7 ? [1, 3] : [1, 2, 5];
    const powers = Array.from({ length: decades + 2 }, (_, n) => n).filter((n) => n % Math.ceil(decades / 5) === 0);
    return powers.flatMap((n) => heads.map((head) => head * 10 ** (first + n))).filter((v) => low <= v && v <= high);
  },
};

function selected(plot) {
  const { left, width } = plot.select;
  const [min, max] = [Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x"))];
  plot.setSelect({ width: 0, height: 0 }, false);
  if (width > 0) zoomTo({ min, max });
}

function zoomTo(rounds) {
  zoom = rounds;
  charts.forEach(fill);
}

/** A dashed line wherever `fedmlx set` took effect. */
function markChanges(plot) {
  const { ctx, bbox, scales } = plot;
  ctx.save();
  Object.assign(ctx, { strokeStyle: colour("--muted"), lineWidth: devicePixelRatio });
  ctx.setLineDash([3 * devicePixelRatio, 4 * devicePixelRatio]);
  ctx.beginPath();
  for (const { kind, round } of latest.run.changes) {
    if (kind !== "set" || round == null || round < scales.x.min || round > scales.x.max) continue;
    ctx.moveTo(plot.valToPos(round, "x", true), bbox.top);
    ctx.lineTo(plot.valToPos(round, "x", true), bbox.top + bbox.height);
  }
  ctx.stroke();
  ctx.restore();
}
