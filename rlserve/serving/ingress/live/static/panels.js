// The figures, replicas, versions and samples. Each function gives the elements of one part of the page.

import { empty, html, table } from "./dom.js";
import { ago, bytes, count, duration, number } from "./format.js";

const TONES = { ready: "good", starting: "warn", asleep: "", failed: "bad" };
const badge = (text, tone = "") => html("span", { class: `badge ${tone}` }, text);
const muted = (...text) => html("span", { class: "muted" }, text);
const UNKNOWN = "Unknown until the publisher answers.";

export function figures({ status, uptime }) {
  if (!status) return [];
  const ready = status.replicas.filter((replica) => replica.state === "ready").length;
  const { answered, failed, refused } = status.samples;
  const { published, unchanged } = status.publishes;
  return [
    ["Replicas ready", `${ready} of ${status.replicas.length}`, `${status.mode}, up for ${duration(uptime)}`],
    ["Samples a second", number(status.samples_per_second), "over the last minute"],
    ["Samples queued", number(status.queued.samples), "waiting or running"],
    ["Samples answered", number(answered), `${number(failed)} failed, ${number(refused)} refused`],
    ["Publishes", number(published), `${number(unchanged)} unchanged, ${number(status.publishes.refused)} refused`],
  ].map(([name, value, note]) => html("div", { class: "card" }, html("dt", {}, name), html("dd", {}, html("b", {}, value), muted(note))));
}

export function replicas({ status }) {
  if (!status) return empty(UNKNOWN);
  const row = (replica, holds) => [
    html("code", {}, replica.id),
    badge(replica.state, TONES[replica.state]),
    replica.error ? html("p", { class: "error" }, replica.error) : holds,
    replica.busy_share == null ? muted("–") : [html("meter", { value: replica.busy_share, "aria-label": "Busy" }), ` ${Math.round(100 * replica.busy_share)}%`],
    replica.device_bytes == null ? muted(replica.device ?? "–") : memory(replica),
  ];
  const rows = [
    ...status.replicas.map((replica) => row(replica, held(replica))),
    ...status.rewards.flatMap((reward) => reward.replicas.map((replica) => row(replica, muted(`the reward ${reward.name}`)))),
  ];
  const none = status.min_replicas ? "No replica is up yet." : "No replica is up. The next request starts one.";
  return [rows.length > 0 && table(["Replica", "State", "Holds", "Busy", "Device"], rows), !status.replicas.length && empty(none)];
}

const memory = (replica) => bytes(replica.device_bytes) + (replica.device_total_bytes ? ` of ${bytes(replica.device_total_bytes)}` : "");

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
    const facts = [adapter.full ? "full weights" : "adapter", bytes(adapter.nbytes), step(adapter), ago(now - adapter.published_at)];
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
      html("img", { src: sample.url, alt: sample.settings.frames ? "The middle frame of a video" : "A sample", class: tiny && "tiny" }),
      html(
        "figcaption",
        {},
        html("p", { class: "prompt", title: sample.prompt }, sample.prompt || muted("no prompt")),
        html("p", { class: "facts" }, html("span", { class: "source" }, sample.source), scores),
        html(
          "p",
          { class: "facts last" },
          html("span", { title: `seed ${sample.seed}` }, sample.settings.frames && "video, ", ago(uptime - sample.time)),
          sample.exact_prompt && html("button", { type: "button", class: "link", "data-sample": sample.number }, "Try"),
        ),
      ),
    );
  });
}
