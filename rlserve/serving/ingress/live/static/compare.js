// The form that tries a prompt on two versions. It uses the service's public routes, as any client would.

import { byId, empty, html, show } from "./dom.js";
import { seconds } from "./format.js";
import { inOrder } from "./panels.js";
import { call } from "./service.js";

const SETTINGS = {
  steps: "Steps",
  width: "Width",
  height: "Height",
  frames: "Frames",
  guidance_scale: "Guidance",
  true_cfg_scale: "True CFG",
  max_sequence_length: "Text length",
};
const THEIR_NAMES = { steps: "num_inference_steps", frames: "num_frames" };
const SIDES = ["left", "right"];
const urls = {}; // of each side's result
const chosen = new Set(); // the sides that the user has set or used
let about = null;
let running = null; // the comparison whose results are awaited

export function showForm(state) {
  about = state.about;
  const field = (name, usual) =>
    html("input", { id: `setting-${name}`, type: "number", min: 0, step: name.endsWith("_scale") ? "any" : 1, placeholder: usual });
  show(byId("settings"), Object.entries(about.defaults).map(([name, usual]) => html("label", { "data-key": name }, SETTINGS[name], field(name, usual))));
  byId("input-images-field").hidden = !about.max_input_images;
  byId("input-images").required = about.min_input_images > 0;
  byId("input-images").multiple = about.max_input_images > 1;
  if (state.status) for (const side of SIDES) showChoices(side, state.status.adapters);
}

function showChoices(side, adapters) {
  const select = byId(side);
  const choices = new Map([["", "base model"]]);
  for (const { name, versions } of inOrder(adapters)) {
    choices.set(name, `${name}, newest`);
    for (const version of [...versions].reverse()) choices.set(`${name}@${version}`, `${name}@${version}`);
  }
  const stays = chosen.has(side) || side === "left" || (select.value && choices.has(select.value));
  const value = stays ? select.value : (adapters[0]?.name ?? "");
  if (!choices.has(value)) choices.set(value, `${value} (gone)`); // never another version in its place
  show(select, [...choices].map(([key, text]) => html("option", { value: key, "data-key": key }, text)));
  if (select.value !== value) select.value = value;
}

export function fillForm(sample) {
  byId("prompt").value = sample.prompt;
  byId("seed").value = sample.seed;
  for (const name of Object.keys(about.defaults)) byId(`setting-${name}`).value = sample.settings[name] ?? "";
  byId("generate").focus();
  byId("try").scrollIntoView({ block: "nearest" });
}

export function clearForm() {
  running = null;
  byId("try").reset();
  byId("generate").removeAttribute("aria-disabled");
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

function request(choice) {
  const [name, version] = choice.split("@");
  const given = Object.keys(about.defaults).map((key) => [THEIR_NAMES[key] ?? key, byId(`setting-${key}`).value]);
  const { width, height, ...settings } = Object.fromEntries(given.filter(([, value]) => value).map(([key, value]) => [key, +value]));
  const video = "frames" in about.defaults;
  const fields = {
    ...settings,
    prompt: byId("prompt").value,
    seed: byId("seed").value, // as text, since JavaScript would round a large one
    lora: name ? { name, ...(version && { version: +version }) } : null,
    ...((width ?? height) != null && { size: `${width ?? about.defaults.width}x${height ?? about.defaults.height}` }),
    ...(!video && { response_format: "file" }),
  };
  const files = [...byId("input-images").files];
  if (!video && !files.length) {
    return ["v1/images/generations", { body: JSON.stringify(fields), headers: { "Content-Type": "application/json" } }];
  }
  const parts = Object.entries(fields).map(([key, value]) => [key, key === "lora" ? JSON.stringify(value) : value]);
  for (const file of files) parts.push([video ? "input_reference" : "image", file]);
  return [video ? "v1/videos/sync" : "v1/images/edits", multipart(parts)];
}

// FormData would turn a prompt's line breaks into CR LF, which many tokenizers read as another prompt.
function multipart(parts) {
  const boundary = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const pieces = parts.flatMap(([name, value]) => {
    const file = value instanceof File ? '; filename="input"' : "";
    return [`--${boundary}\r\nContent-Disposition: form-data; name="${name}"${file}\r\n\r\n`, value, "\r\n"];
  });
  return { body: new Blob([...pieces, `--${boundary}--\r\n`]), headers: { "Content-Type": `multipart/form-data; boundary=${boundary}` } };
}

async function generate(side, comparison) {
  chosen.add(side);
  showResult(side, empty("Generating…"));
  const began = performance.now();
  try {
    const [path, options] = request(byId(side).value);
    const { headers, body } = await call(path, about.request_timeout + 30, { method: "POST", ...options });
    if (running !== comparison) return;
    const stamp = (name) => headers.get(`X-Rlserve-${name}`);
    const source = stamp("Lora") ? `${stamp("Lora")}@${stamp("Version")}` : "base model";
    const src = URL.createObjectURL(body);
    const result = body.type.startsWith("video/") ? html("video", { src, controls: "", loop: "" }) : html("img", { src, alt: `From ${source}` });
    result.addEventListener("load", () => result.classList.toggle("tiny", result.naturalWidth <= 64));
    const facts = ` · seed ${stamp("Seed")} · ${seconds((performance.now() - began) / 1000)}`;
    showResult(side, result, html("p", { class: "muted" }, html("b", {}, source), facts));
    urls[side] = src;
  } catch (error) {
    if (running === comparison) showResult(side, empty(html("span", { class: "error" }, error.message)));
  }
}

byId("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  const comparison = (running = {});
  byId("generate").setAttribute("aria-disabled", "true"); // `disabled` would drop the keyboard's focus
  await Promise.all(SIDES.map((side) => generate(side, comparison)));
  if (running !== comparison) return;
  running = null;
  byId("generate").removeAttribute("aria-disabled");
});
for (const side of SIDES) byId(side).addEventListener("change", () => chosen.add(side));
clearForm();
