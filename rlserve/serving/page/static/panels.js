// The figures, replicas, versions and samples. Each function gives the elements of one part of the page.

import { empty, html, table } from "./dom.js";
import { ago, bytes, count, duration, number } from "./format.js";

const TONES = { ready: "good", starting: "warn", asleep: "", failed: "bad" };
const badge = (text, tone = "") => html("span", { class: `badge ${tone}` }, text);
const muted = (...text) => html("span", { class: "muted" }, text);
const UNKNOWN = "Unknown until the publisher answers.";

// A replica's own report can't say that it has fallen silent, and a reward that raises or hangs still says "ready".
function stateOf(replica, longCall) {
  if (replica.silent_seconds) return ["not answering", "bad"];
  if (replica.state === "ready" && replica.call_seconds > longCall) return [`in one call for ${duration(replica.call_seconds)}`, "warn"];
  if (replica.state === "ready" && replica.last_error) return ["failing", "bad"];
  return [replica.state, TONES[replica.state]];
}

const isUp = (replica) => replica.state === "ready" || replica.state === "asleep";
// Of the workers, or of one reward. A replica that is starting or has failed stands for one that is wanted anyway.
const wanted = ({ min_replicas, replicas }) => Math.max(min_replicas, replicas.filter(isUp).length, Math.min(replicas.length, 1));
const ready = ({ replicas }) => replicas.filter((each) => each.state === "ready" && !each.silent_seconds && !each.last_error).length;
const sum = (values, read) => values.reduce((total, each) => total + read(each), 0);

export function rewardTrouble(reward, about) {
  if (!reward.replicas.some(isUp)) return `The reward ${reward.name} has no working replica.`;
  const [state] = reward.replicas.filter(isUp).map((each) => stateOf(each, about.long_calls[reward.name])).find(([, tone]) => tone === "bad" || tone === "warn") ?? [];
  return state && `The reward ${reward.name} is ${state}.`;
}

export function figures({ status, uptime }) {
  if (!status) return [];
  const { answered, failed, refused } = status.samples;
  const { published, unchanged } = status.publishes;
  const { rewards } = status;
  const lost = status.replicas_lost ? `${number(status.replicas_lost)} lost, ` : "";
  const failures = sum(rewards.flatMap((reward) => reward.replicas), (replica) => replica.counts?.failures ?? 0);
  return [
    ["Replicas ready", `${ready(status)} of ${wanted(status)}`, `${lost}${status.mode}, up for ${duration(uptime)}`],
    rewards.length && [
      "Reward replicas ready",
      `${sum(rewards, ready)} of ${sum(rewards, wanted)}`,
      `${number(sum(rewards, (reward) => reward.replicas_lost))} lost${failures ? `, ${count(failures, "failed call")}` : ""}`,
    ],
    ["Samples a second", number(status.samples_per_second), "over the last minute"],
    ["Samples queued", number(status.queued.samples), `waiting or running, limit ${number(status.queue_limits.samples)}`],
    ["Samples answered", number(answered), `${number(failed)} failed, ${number(refused)} refused`],
    ["Publishes", number(published), `${number(unchanged)} unchanged, ${number(status.publishes.refused)} refused`],
  ]
    .filter(Boolean)
    .map(([name, value, note]) => html("div", { class: "card" }, html("dt", {}, name), html("dd", {}, html("b", {}, value), muted(note))));
}

export function replicas({ status, about }) {
  if (!status) return empty(UNKNOWN);
  const error = (text) => text && html("p", { class: "error" }, text);
  const row = (replica, holds, longCall) => [
    html("code", {}, replica.id),
    badge(...stateOf(replica, longCall)),
    [holds, error(replica.error ?? replica.last_error)],
    replica.busy_share == null ? muted("–") : [html("meter", { value: replica.busy_share, "aria-label": "Busy" }), ` ${Math.round(100 * replica.busy_share)}%`],
    [replica.device_bytes == null ? muted(replica.device ?? "–") : memory(replica), split(replica)],
  ];
  // A row for the replicas that are wanted and not there.
  const missing = (group, what) => {
    const absent = group.min_replicas - group.replicas.length;
    const why = group.start_error ? `Can't start: ${group.start_error}` : group.last_loss && `Lost: ${group.last_loss.reason}`;
    return absent > 0 ? [[muted("–"), badge(`${absent} missing`, why ? "bad" : "warn"), [muted(what), error(why)], muted("–"), muted("–")]] : [];
  };
  const scoring = (reward, { counts }) => muted(`the reward ${reward.name}`, counts?.failures > 0 && `, ${count(counts.failures, "failed call")}`);
  const rows = [
    ...status.replicas.map((replica) => row(replica, !replica.error && held(replica))),
    ...missing(status, "the model"),
    ...status.rewards.flatMap((reward) => [
      ...reward.replicas.map((replica) => row(replica, scoring(reward, replica), about.long_calls[reward.name])),
      ...missing(reward, `the reward ${reward.name}`),
    ]),
  ];
  const idle = !status.replicas.length && !status.min_replicas;
  return [rows.length > 0 && table(["Replica", "State", "Holds", "Busy", "Device"], rows), idle && empty("No replica is up. The next request starts one.")];
}

const split = ({ parallel }) => Object.entries(parallel ?? {}).map(([kind, ranks]) => muted(` (${kind} over ${ranks} ranks)`));
const memory = (replica) =>
  [replica, ...(replica.further_ranks ?? [])].map((rank) => bytes(rank.device_bytes)).join(", ") + (replica.device_total_bytes ? ` of ${bytes(replica.device_total_bytes)}` : "");

function held({ state, adapters, weights, lag }) {
  if (state === "starting") return muted("nothing yet");
  const stamps = adapters.map(({ name, version, digest }) =>
    html("span", { class: "stamp" }, `${name}@${version}`, digest === weights && " (on device)"),
  );
  return html("div", { class: "stamps" }, stamps.length ? stamps : muted("base model"), lag > 0 && badge(`${lag} behind`, "warn"));
}

// The names published last, which have a history, and then the rest. Each by name, so that a publish moves none.
export const inOrder = (adapters) => [...adapters].sort((a, b) => !a.history - !b.history || a.name.localeCompare(b.name, "en"));

export function names({ status, now }) {
  if (!status) return empty(UNKNOWN);
  if (!status.adapters.length) {
    return empty("Nothing is published, so requests get the base model. Try ", html("code", {}, "rlserve publish NAME PATH"), ".");
  }
  return inOrder(status.adapters).map((adapter) => {
    const recorded = adapter.history?.length > 0; // an older state folder has an empty one
    const history = recorded ? adapter.history : [adapter];
    const unchanged = history.filter((each) => each.unchanged).length;
    const step = (each) => (each.step == null ? "" : `step ${each.step}`);
    const marks = history.map((each) =>
      html("i", { class: each.unchanged ? "publish unchanged" : "publish", title: `v${each.version} ${step(each)}`.trim() }),
    );
    const changed = adapter.changed != null && `${(100 * adapter.changed).toFixed(1)}% changed`;
    const sent = adapter.full && adapter.sent_bytes != null && `${bytes(adapter.sent_bytes)} sent`;
    const facts = [adapter.full ? "full weights" : "adapter", bytes(adapter.nbytes), changed, sent, step(adapter), ago(now - adapter.published_at)];
    const summary = html(
      "summary",
      {},
      html("b", {}, `${adapter.name}@${adapter.version}`),
      muted(facts.filter(Boolean).join(" · ")),
      adapter.pinned && badge("pinned"),
      unchanged > 0 && badge(`${unchanged} unchanged`, "warn"),
      adapter.error && html("span", { class: "error" }, adapter.error),
      html("span", { class: "strip", role: "img", "aria-label": `The last ${count(history.length, "version")}` }, marks),
    );
    const rows = [...history].reverse().map((each) => [
      `v${each.version}`,
      String(each.step ?? "–"),
      ago(now - each.published_at),
      each.unchanged ? badge("unchanged", "warn") : "new",
      adapter.versions.includes(each.version) ? "yes" : muted("no"),
    ]);
    const note = !recorded && empty("Only the newest version is listed until this name is published again.");
    return html("details", { "data-key": adapter.name }, summary, table(["Version", "Step", "Published", "Weights", "Kept"], rows), note);
  });
}

export function samples({ about, uptime, record }, newestFirst) {
  if (!about.page_samples) return empty("Samples are turned off: ", html("code", {}, "page_samples"), " is 0.");
  if (!newestFirst.length) return empty("No samples yet. They appear once a request returns images or asks for a served reward.");
  return newestFirst.map((sample) => {
    const scores = Object.entries(sample.rewards).map(([name, score]) => html("span", {}, `${name} `, html("b", {}, number(score))));
    const tiny = sample.url.startsWith("data:image/png");
    return html(
      "figure",
      { class: "card", "data-key": `${record} ${sample.number}` },
      html("img", { src: sample.url, alt: about.video ? "The middle frame of a video" : "A sample", class: tiny && "tiny" }),
      html(
        "figcaption",
        {},
        html("p", { class: "prompt", title: sample.prompt }, sample.prompt || muted("no prompt")),
        html("p", { class: "facts" }, html("span", { class: "source" }, sample.source), scores),
        html(
          "p",
          { class: "facts last" },
          html("span", { title: `seed ${sample.seed}` }, about.video && "video, ", ago(uptime - sample.time)),
          sample.recipe && html("button", { type: "button", class: "link", "data-sample": sample.number }, "Try"),
        ),
      ),
    );
  });
}
