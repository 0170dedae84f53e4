// The plots of throughput, the queue, time by phase and rewards.

import { byId, show } from "./dom.js";
import { ago, count, number, seconds } from "./format.js";
import { rewardTrouble } from "./panels.js";
import { draw, nearest, stops, ticks } from "./plot.js";

const PHASES = ["queue", "encode", "denoise", "decode", "reward"];
const PHASE_COLOURS = ["grey", 3, 0, 2, 1];
const POINTS = 60;
const TICKS = { 300: [120, 60, "min"], 3600: [1200, 60, "min"], 86400: [28800, 3600, "h"] }; // step, unit and its name
const container = byId("plots");
let plots = [];
let cursor = { key: null, x: null };

export function showActivity(state) {
  plots = state ? [...timePlots(state), ...rewardPlots(state)] : [];
  redraw();
}

function redraw() {
  const width = () => Math.round(container.querySelector("h3")?.clientWidth || 300);
  const drawAll = (size) => show(container, plots.map((plot) => draw(plot, size, cursor.key === plot.key ? cursor.x : null)));
  const before = width();
  drawAll(before);
  if (width() !== before) drawAll(width()); // the number of plots sets their width
}

function timePlots({ timeline, span }) {
  const [step, unit, unitName] = TICKS[span];
  const width = span / POINTS;
  // An interval's place counts from the newest, so that a cursor keeps its place between refreshes.
  const points = new Map(timeline.map((point, i) => [(i + 1 - timeline.length) * width, point]));
  const series = (name, colour, read) => ({
    name,
    colour,
    points: [...points].map(([x, point]) => [x, read(point)]).filter(([, y]) => y != null),
  });
  const shared = {
    domain: [-span, 0],
    ticks: [0, step, 2 * step].map((back) => [-back, back ? `−${back / unit} ${unitName}` : "now"]),
    describe: (x) => ago(points.get(x).ago),
    format: number,
    empty: "No request was answered in this time.",
  };
  const answered = timeline.some((point) => point.requests);
  const queued = timeline.some((point) => point.queued);
  return [
    {
      ...shared,
      key: "throughput",
      title: "Throughput",
      unit: "samples a second",
      series: answered ? [series("answered", 0, (point) => point.samples_per_second)] : [],
    },
    {
      ...shared,
      key: "queue",
      title: "Queue",
      unit: "samples",
      series: answered || queued ? [series("waiting or running", 3, (point) => point.queued)] : [],
      empty: "Nothing was queued in this time.",
    },
    {
      ...shared,
      key: "phases",
      title: "Time by phase",
      unit: "seconds a request",
      barWidth: width,
      series: PHASES.map((phase, i) => series(phase, PHASE_COLOURS[i], (point) => point.seconds?.[phase])),
      describe: (x) => `${count(points.get(x).requests, "request")}, ${ago(points.get(x).ago)}`,
      format: seconds,
    },
  ];
}

function rewardPlots({ curves, about, status }) {
  if (!curves.length) {
    const troubles = (status?.rewards ?? []).map((reward) => rewardTrouble(reward, about)).filter(Boolean);
    const why = about.rewards.length ? `No rollout has been scored by ${about.rewards.join(" or ")} yet.` : "This service serves no reward.";
    const empty = `${why} ${troubles.join(" ") || "Rewards that a trainer computes itself never reach the service, so only served ones show here."}`;
    return [{ key: "rewards", title: "Reward", unit: "by version", series: [], empty }];
  }
  const names = [...new Set(curves.map((curve) => curve.name))].filter((name) => name !== "base model");
  return [...new Set(curves.map((curve) => curve.reward))].map((reward) => {
    const series = curves
      .filter((curve) => curve.reward === reward)
      .map(({ name, points }) => ({
        name,
        level: points[0][0] === 0, // the base model has no versions
        colour: name === "base model" ? "grey" : names.indexOf(name) % 6,
        points: points.map(([version, mean, scores]) => [version, mean, `(${version ? `v${version}, ` : ""}${count(scores, "sample")})`]),
      }));
    const versions = stops({ series });
    const first = versions[0] ?? 1;
    const last = Math.max(versions.at(-1) ?? 1, first + 1);
    const marks = ticks(first, last, 4, 1).filter((x) => versions.length && x >= first && x <= last);
    return {
      key: `reward ${reward}`,
      title: `Reward: ${reward}`,
      unit: "mean by version",
      tight: true,
      domain: [first, last],
      ticks: marks.map((x) => [x, `v${x}`]),
      format: number,
      series,
    };
  });
}

function moveCursor(event, place) {
  const picture = event.target.closest("svg");
  const plot = picture && plots.find((each) => each.key === picture.parentElement?.dataset.key);
  const next = plot ? { key: plot.key, x: place(plot, picture.getBoundingClientRect()) } : { key: null, x: null };
  if (next.key !== cursor.key || next.x !== cursor.x) {
    cursor = next;
    redraw();
  }
}

container.addEventListener("pointermove", (event) => moveCursor(event, (plot, box) => nearest(plot, event.clientX - box.left, box.width)));
// Removing a plot that has the focus fires `focusout` in the middle of `redraw`, which must finish first.
for (const name of ["pointerleave", "focusout"]) {
  container.addEventListener(name, (event) => queueMicrotask(() => moveCursor(event, () => null)));
}
container.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
  if (!step || event.altKey) return;
  event.preventDefault();
  moveCursor(event, (plot) => {
    const places = stops(plot);
    const now = cursor.key === plot.key && places.includes(cursor.x) ? places.indexOf(cursor.x) : places.length - 1;
    return places[Math.max(0, Math.min(places.length - 1, now + step))];
  });
});
addEventListener("resize", redraw);
