// One plot as inline SVG: lines or stacked bars, and a cursor that the pointer and the arrow keys move.

import { empty, html, svg } from "./dom.js";
import { number } from "./format.js";

const HEIGHT = 150;
const MARGIN = { top: 8, right: 8, bottom: 22, left: 46 };
const DIGITS = 5; // of a value on the axis
const CHARACTER = 7; // pixels that one of them takes, at most

// Round values that cover low to high in about `steps` steps.
export function ticks(low, high, steps, smallest = 0) {
  if (high <= low) high = low + (Math.abs(low) || 1);
  const rough = Math.max((high - low) / steps, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((each) => each * power).find((each) => each >= rough * (1 - 1e-9));
  const first = Math.floor(low / step);
  return Array.from({ length: Math.max(Math.ceil(high / step) - first, 1) + 1 }, (_, i) => (first + i) * step);
}

// The places that the cursor can take, in order.
export const stops = (plot) =>
  [...new Set(plot.series.flatMap((each) => (each.level ? [] : each.points.map(([x]) => x))))].sort((a, b) => a - b);

// The values on a plot's axis, never closer than their labels can tell apart, and the margin that those need.
function levelsOf(plot) {
  const values = plot.barWidth ? stops(plot).map((x) => stackAt(plot, x)) : plot.series.flatMap((each) => each.points.map(([, y]) => y));
  const [low, high] = [plot.tight ? Math.min(...values) : 0, Math.max(...values)];
  const levels = ticks(low, high, 4, Math.max(-low, high) / 10 ** (DIGITS - 1));
  return { levels, left: Math.max(MARGIN.left, ...levels.map((y) => 8 + CHARACTER * number(y, DIGITS).length)) };
}

// The place nearest to a pointer, which is `offset` pixels from the left of a plot `width` wide.
export function nearest(plot, offset, width) {
  const [from, to] = plot.domain;
  const { left } = levelsOf(plot);
  const x = from + ((offset - left) / (width - left - MARGIN.right)) * (to - from);
  return stops(plot).reduce((best, each) => (best === null || Math.abs(each - x) < Math.abs(best - x) ? each : best), null);
}

// A plot is { key, title, unit, domain, ticks: [[x, text]], describe(x), format(y), series, empty }, with `barWidth`
// for stacked bars and `tight` for an axis that needn't include zero.
// A series is { name, colour, points: [[x, y, note]] }. With `level`, its one value is drawn across the whole plot.
export function draw(plot, width, cursor) {
  const title = html("h3", {}, plot.title, " ", html("span", { class: "muted" }, plot.unit));
  const attributes = { class: "card plot", "data-key": plot.key };
  if (!plot.series.some((each) => each.points.length)) return html("figure", attributes, title, empty(plot.empty));

  const places = stops(plot);
  const at = places.includes(cursor) ? cursor : places.at(-1);
  const { levels, left } = levelsOf(plot);
  const toX = scale(plot.domain, [left, width - MARGIN.right]);
  const toY = scale([levels[0], levels.at(-1)], [HEIGHT - MARGIN.bottom, MARGIN.top]);
  const cursorX = toX(at - (plot.barWidth ?? 0) / 2);
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${width} ${HEIGHT}`, height: HEIGHT, tabindex: 0, role: "img", "aria-label": `${plot.title}. The arrow keys read its values.` },
    svg("g", {}, axes(plot, levels, toX, toY)),
    svg("g", {}, plot.barWidth ? bars(plot, toX, toY) : plot.series.map((each) => line(plot, each, toX, toY))),
    at === cursor && svg("line", { class: "cursor", x1: cursorX, x2: cursorX, y1: MARGIN.top, y2: toY(levels[0]) }),
  );
  return html("figure", attributes, title, picture, readout(plot, at, at === cursor));
}

const scale = ([from, to], [start, end]) => (value) => +(start + ((value - from) / (to - from)) * (end - start)).toFixed(1);
const pointAt = (series, x) => series.points.find((point) => point[0] === x);
const stackAt = (plot, x) => plot.series.reduce((sum, each) => sum + (pointAt(each, x)?.[1] ?? 0), 0);

function axes(plot, levels, toX, toY) {
  const [left, right] = plot.domain.map(toX);
  const anchor = (x) => (right - toX(x) < 12 ? "end" : "middle");
  return [
    levels.map((y) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: toY(y), y2: toY(y) }),
      svg("text", { x: left - 6, y: toY(y) + 4, "text-anchor": "end" }, number(y, DIGITS)),
    ]),
    plot.ticks.map(([x, text]) => svg("text", { x: toX(x), y: HEIGHT - 5, "text-anchor": anchor(x) }, text)),
  ];
}

function line(plot, series, toX, toY) {
  const points = series.level ? plot.domain.map((x) => [x, series.points[0][1]]) : series.points;
  const path = `M${points.map(([x, y]) => `${toX(x)},${toY(y)}`).join("L")}`;
  const [lastX, lastY] = points.at(-1);
  return svg(
    "g",
    { class: `colour-${series.colour}` },
    !plot.tight && svg("path", { class: "area", d: `${path}V${toY(0)}H${toX(points[0][0])}Z` }),
    svg("path", { class: series.level ? "line level" : "line", d: path }),
    !series.level && svg("circle", { cx: toX(lastX), cy: toY(lastY), r: 2.5 }),
  );
}

function bars(plot, toX, toY) {
  const stacked = new Map();
  return plot.series.map((series) => {
    const boxes = series.points.map(([x, y]) => {
      const base = stacked.get(x) ?? 0;
      stacked.set(x, base + y);
      return `M${toX(x - 0.85 * plot.barWidth)},${toY(base)}V${toY(base + y)}H${toX(x)}V${toY(base)}Z`;
    });
    return svg("path", { class: `bar colour-${series.colour}`, d: boxes.join("") });
  });
}

// The legend, with each series' value at the cursor, or else its last.
function readout(plot, at, chosen) {
  const entries = plot.series.map((series) => {
    const point = chosen && !series.level ? pointAt(series, at) : series.points.at(-1);
    const swatch = html("i", { class: `swatch colour-${series.colour}` });
    return html("span", {}, swatch, `${series.name} `, html("b", {}, point ? plot.format(point[1]) : "–"), point?.[2] && ` ${point[2]}`);
  });
  return html("figcaption", { class: "legend", "aria-live": chosen && "polite" }, entries, plot.describe && html("span", {}, plot.describe(at)));
}
