// What several views share.

import { cancel, cover } from "../jobs.js";
import { state, type } from "../state.js";
import { html, nothing } from "../vendor/lit-html.js";

const ICONS = {
  play: "M8 5.5v13l10.5-6.5z",
  pause: "M8.5 5.5v13m7-13v13",
  plus: "M12 5v14M5 12h14",
  minus: "M5 12h14",
  close: "M6 6l12 12M18 6L6 18",
  menu: "M4 7h16M4 12h16M4 17h16",
  upload: "M12 16V4M7 9l5-5 5 5M5 20h14",
  download: "M12 4v12M7 11l5 5 5-5M5 20h14",
  undo: "M9 5L4 10l5 5M4 10h10a5 5 0 010 10h-3",
  redo: "M15 5l5 5-5 5M20 10H10a5 5 0 000 10h3",
  edit: "M4 20l1-4L16 5l3 3L8 19z",
  trash: "M5 7h14M10 7V4h4v3M7 7l1 13h8l1-13",
};
const STAGES = {
  score: "Composing",
  codes: "Performing",
  latents: "Shaping the sound",
  audio: "Finishing",
  transcription: "Listening",
};

export const icon = (name) => html`<svg class="icon ${name}" viewBox="0 0 24 24" aria-hidden="true"><path d=${ICONS[name]} /></svg>`;

export const iconButton = (name, label, action, disabled = false) =>
  html`<button type="button" class="square" title=${label} aria-label=${label} ?disabled=${disabled} @click=${action}>${icon(name)}</button>`;

export const clock = (seconds) => `${Math.floor(Math.round(seconds) / 60)}:${String(Math.round(seconds) % 60).padStart(2, "0")}`;
export const typing = (name) => (event) => type({ [name]: event.target.value });

export const checkbox = (name, label) =>
  html`<label class="check"><input type="checkbox" .checked=${state.draft[name]} @change=${(event) => type({ [name]: event.target.checked })} />${label}</label>`;

export function coverButton() {
  const chosen = ({ target }) => {
    if (target.files.length) cover(target.files[0]);
    target.value = "";
  };
  return html`<label class="button">${icon("upload")} Open a file<input class="unseen" type="file" @change=${chosen} /></label>`;
}

export function progress(job) {
  const stage = job.state === "queued" ? "Waiting" : (STAGES[job.stage] ?? "Starting");
  return html`<div class="job">
    <span class="line"><b>${stage}</b> ${job.title}</span>
    ${iconButton("close", `Cancel ${job.title}`, () => cancel(job))}
    <progress aria-label=${stage} value=${job.share ?? nothing}></progress>
  </div>`;
}
