// Polls the service and shows what it says. It asks for the key when refused, and keeps trying when cut off.

import { showActivity } from "./activity.js";
import { clearForm, fillForm, showForm } from "./compare.js";
import { byId, html, show } from "./dom.js";
import * as panels from "./panels.js";
import { call, hasKey, setKey } from "./service.js";

const PERIOD = 2; // seconds between polls
const TIMEOUT = 10;
const RESTART_NOTICE = 60; // seconds for which a restart is mentioned

let state = null;
let samples = []; // newest first
let heardAt = null;
let restartedAt = -Infinity;
let paused = false;
let failure = null; // of the last poll
let timer = null;
let polls = 0; // a reply counts only if no later poll has begun

function stopPolling() {
  clearTimeout(timer);
  polls += 1;
}

async function poll() {
  stopPolling();
  const turn = polls;
  const query = new URLSearchParams({ span: byId("span").value, known: state?.record ?? "", after: samples[0]?.number ?? 0 });
  let reply;
  try {
    reply = JSON.parse(await (await call(`live/state?${query}`, TIMEOUT)).body.text());
  } catch (error) {
    reply = error;
  }
  if (turn !== polls) return;
  if (reply.status === 401) return askForKey(hasKey() ? "The service doesn't accept that key." : "");
  if (reply.status === 403) return askForKey("That key may only generate. This page needs the full key.");
  if (!paused && !document.hidden) timer = setTimeout(poll, 1000 * PERIOD);
  failure = reply instanceof Error ? reply : null;
  if (failure) showNotices();
  else showState(reply);
}

function showConnection(text, tone, ...notices) {
  const badge = byId("connection");
  if (badge.textContent !== text) badge.textContent = text;
  badge.className = `badge ${tone}`;
  show(byId("notices"), notices.filter(Boolean).map((notice) => html("p", { class: `notice ${tone}` }, notice)));
  byId("content").classList.toggle("stale", tone === "bad");
  byId("forget").hidden = !hasKey();
  byId("pause").hidden = !state;
}

function showNotices() {
  if (failure) {
    const stale = state ? ` What you see is from ${heardAt.toLocaleTimeString()}.` : "";
    return showConnection("Disconnected", "bad", `Disconnected. ${failure.message}${stale} The page ${paused ? "is paused" : "keeps trying"}.`);
  }
  showConnection(
    paused ? "Paused" : "Live",
    paused ? "" : "good",
    Date.now() - restartedAt < 1000 * RESTART_NOTICE && "The service has restarted, so the plots and samples begin again.",
    state.status_error && `The publisher doesn't answer: ${state.status_error}`,
    ...(state.status?.notices ?? []),
  );
}

function showState(next) {
  heardAt = new Date();
  if (state && state.record !== next.record) {
    samples = [];
    restartedAt = Date.now();
  }
  state = next;
  const { about } = state;
  samples = [...state.samples.reverse(), ...samples].slice(0, about.page_samples);

  byId("key-form").hidden = true;
  byId("content").hidden = false;
  showIdentity(about);
  showNotices();
  for (const name of ["figures", "replicas", "names", "samples"]) show(byId(name), panels[name](state, samples));
  showActivity(state);
  showForm(state, samples);
}

function showIdentity({ name = "rlserve", model = "", dashboard = null }) {
  document.title = name === "rlserve" ? name : `${name} · rlserve`;
  show(byId("name"), new Text(name));
  show(byId("model"), new Text(model.replace(/^\/.+(?=(\/[^/]+){3}$)/, "…"))); // the end of a long path says most
  byId("model").title = model;
  const link = byId("dashboard");
  link.hidden = !/^https?:\/\//.test(dashboard);
  link.href = link.hidden ? "" : dashboard;
}

// Also removes all that the old key had shown.
function askForKey(problem) {
  stopPolling();
  setKey("");
  state = null;
  samples = [];
  for (const name of ["figures", "replicas", "names", "samples"]) show(byId(name));
  showActivity(null);
  showIdentity({});
  clearForm();
  showConnection("Locked", "");
  byId("content").hidden = true;
  byId("key-form").hidden = false;
  byId("key-error").textContent = problem;
  byId("key").focus();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[ -~]+$/.test(key)) return askForKey("A key has only printable ASCII characters.");
  setKey(key);
  poll();
});
byId("forget").addEventListener("click", () => askForKey(""));
byId("span").addEventListener("change", poll);
byId("pause").addEventListener("click", () => {
  paused = !paused;
  byId("pause").textContent = paused ? "Resume" : "Pause";
  if (!paused) return poll();
  stopPolling();
  showNotices();
});
byId("samples").addEventListener("click", (event) => {
  const sample = samples.find((each) => String(each.number) === event.target.dataset.sample);
  if (sample) fillForm(sample);
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && !paused && (hasKey() || byId("key-form").hidden)) poll();
});
poll();
