// The form that tries a prompt on two versions, and makes a shown sample again.

import { byId, empty, html, show } from "./dom.js";
import { seconds } from "./format.js";
import { inOrder } from "./panels.js";
import { call } from "./service.js";

const LABELS = {
  guidance_scale: "Guidance",
  guidance_scale_2: "Late guidance",
  true_cfg_scale: "True CFG",
  max_sequence_length: "Text length",
  flow_shift: "Shift",
  vae_use_tiling: "VAE tiling",
};
const SIDES = ["left", "right"];
const urls = {}; // of each side's result
const chosen = new Set(); // the sides that the user has set or used
let about = null;
let adapters = [];
let running = null; // the comparison whose results are awaited
let source = null; // the sample that the settings came from
let tried = null; // the same, if it was chosen with Try
let touched = false; // until then, the settings follow the newest sample

const labelOf = (name) => LABELS[name] ?? name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

function settingField({ name, usual, choices }) {
  const id = `setting-${name}`;
  const options = [html("option", { value: "" }, `default (${usual})`), choices.map((each) => html("option", { value: each }, String(each)))];
  const field = choices.length ? html("select", { id }, options) : html("input", { id, type: "number", min: 0, step: "any", placeholder: usual });
  return html("label", { "data-key": name }, labelOf(name), field);
}

export function showForm(state, newestFirst) {
  about = state.about;
  show(byId("settings"), about.settings.map(settingField));
  byId("negative-field").hidden = !about.negatives;
  byId("input-images-field").hidden = !about.max_input_images;
  byId("input-images").multiple = about.max_input_images > 1;
  const newest = newestFirst.find((sample) => sample.recipe);
  if (newest && !touched) fillSettings(newest);
  if (!state.status) return;
  adapters = state.status.adapters;
  for (const side of SIDES) showChoices(side);
}

function showChoices(side, wanted) {
  const select = byId(side);
  const choices = new Map([["", "base model"]]);
  for (const { name, versions } of inOrder(adapters)) {
    choices.set(name, `${name}, newest`);
    for (const version of [...versions].reverse()) choices.set(`${name}@${version}`, `${name}@${version}`);
  }
  if (tried?.recipe.lora.length && tried.recipe.lora.every(({ name, version }) => choices.has(`${name}@${version}`))) {
    choices.set(tried.source, tried.source); // a stack, or a scale
  }
  const stays = chosen.has(side) || side === "left" || (select.value && choices.has(select.value));
  const value = wanted ?? (stays ? select.value : (adapters[0]?.name ?? ""));
  if (!choices.has(value)) choices.set(value, `${value} (gone)`); // never another version in its place
  show(select, [...choices].map(([key, text]) => html("option", { value: key, "data-key": key }, text)));
  if (select.value !== value) select.value = value;
}

function fillSettings(sample) {
  source = sample;
  const { settings, negative_prompt, rollout } = sample.recipe;
  for (const { name } of about.settings) byId(`setting-${name}`).value = settings[name] ?? "";
  byId("negative").value = negative_prompt ?? "";
  byId("rollout-field").hidden = !rollout;
  byId("rollout").checked = true;
  const noise = rollout?.window.length ? `, with its noise at step${rollout.window.length > 1 ? "s" : ""} ${rollout.window.join(", ")}` : "";
  byId("rollout-text").textContent = `Use the rollout's sampler and schedule${noise}`;
}

export function fillForm(sample) {
  if (tried && byId("left").value === tried.source) byId("left").value = ""; // that choice goes with its sample
  touched = true;
  tried = sample;
  fillSettings(sample);
  byId("prompt").value = sample.recipe.prompt;
  byId("seed").value = sample.seed;
  chosen.add("right");
  showChoices("right", sample.recipe.lora.length ? sample.source : "");
  byId("input-images").value = "";
  showError(sample.recipe.input_images ? "The service doesn't keep input images. Choose this sample's again." : "");
  byId("generate").focus();
  byId("try").scrollIntoView({ block: "nearest" });
}

function showError(text) {
  byId("try-error").textContent = text;
  byId("try-error").hidden = !text;
}

export function clearForm() {
  running = source = tried = null;
  touched = false;
  byId("try").reset();
  byId("rollout-field").hidden = true;
  byId("generate").removeAttribute("aria-disabled");
  showError("");
  chosen.clear();
  for (const side of SIDES) {
    show(byId(side));
    showResult(side, empty("The result appears here."));
  }
}

function showResult(side, ...elements) {
  URL.revokeObjectURL(urls[side]);
  byId(`${side}-result`).replaceChildren(...elements);
}

// The sample's own text, unless the user has changed it. A textarea drops carriage returns, and can't tell "" from none.
function textOf(id, original) {
  const { value } = byId(id);
  return original != null && value === original.replace(/\r\n?/g, "\n") ? original : value || null;
}

function base64(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result.split(",")[1]), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });
}

function loraOf(choice) {
  if (choice === tried?.source) return tried.recipe.lora;
  const [name, version] = choice.split("@");
  return name ? { name, ...(version && { version: +version }) } : null;
}

async function request(choice) {
  const recipe = source?.recipe ?? {};
  const body = { prompts: [textOf("prompt", tried?.recipe.prompt) ?? ""], lora: loraOf(choice) };
  body.seeds = [byId("seed").value]; // as text, since JavaScript would round a large one
  body.negative_prompt = textOf("negative", recipe.negative_prompt);
  for (const { name, choices } of about.settings) {
    const { value } = byId(`setting-${name}`);
    if (value) body[name] = choices.find((each) => String(each) === value) ?? +value;
  }
  let path = "live/image";
  if (recipe.rollout && byId("rollout").checked) {
    // The window and the sigmas belong to the sample's number of steps, and the rest of its noise to its seed.
    const sameSteps = body.steps === recipe.settings.steps;
    const sameNoise = sameSteps && tried?.seed === body.seeds[0];
    Object.assign(body, sameSteps ? recipe.rollout : { sampler: recipe.rollout.sampler, window: [] }, sameNoise && recipe.noise);
    path = `live/rollout?place=${(sameNoise && recipe.place) || 0}`;
  }
  const files = await Promise.all([...byId("input-images").files].map(base64));
  if (files.length) body.input_images = [files];
  return [path, { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } }];
}

async function generate(side, comparison) {
  chosen.add(side);
  showResult(side, empty("Generating…"));
  const began = performance.now();
  try {
    const [path, options] = await request(byId(side).value);
    const { headers, body } = await call(path, about.request_timeout + 30, { method: "POST", ...options });
    if (running !== comparison) return;
    const stamp = (name) => headers.get(`X-Rlserve-${name}`);
    const members = JSON.parse(stamp("Adapters") ?? "[]").map(({ name, version, scale }) => `${name}@${version}${scale === 1 ? "" : ` ×${scale}`}`);
    const made = members.join(" + ") || "base model";
    const src = URL.createObjectURL(body);
    const result = body.type.startsWith("video/") ? html("video", { src, controls: "", loop: "" }) : html("img", { src, alt: `From ${made}` });
    result.addEventListener("load", () => result.classList.toggle("tiny", result.naturalWidth <= 64));
    const facts = ` · seed ${stamp("Seed")} · ${seconds((performance.now() - began) / 1000)}`;
    showResult(side, result, html("p", { class: "muted" }, html("b", {}, made), facts));
    urls[side] = src;
  } catch (error) {
    if (running === comparison) showResult(side, empty(html("span", { class: "error" }, error.message)));
  }
}

byId("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  touched = true;
  const comparison = (running = {});
  byId("generate").setAttribute("aria-disabled", "true"); // `disabled` would drop the keyboard's focus
  await Promise.all(SIDES.map((side) => generate(side, comparison)));
  if (running !== comparison) return;
  running = null;
  byId("generate").removeAttribute("aria-disabled");
});
for (const name of ["focusin", "input"]) byId("try").addEventListener(name, () => (touched = true));
for (const side of SIDES) byId(side).addEventListener("change", () => chosen.add(side));
clearForm();
