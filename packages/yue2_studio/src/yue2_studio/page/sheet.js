// Keeps the engraving and its problems in step with the score that is shown, one request at a time.

import { post } from "./api.js";
import { isSame, myJobs, place, rewrite, state, telling, update } from "./state.js";

const PAUSE_MS = 120;
let checked = null;
let isChecking = false;

// The score that the model is writing, if it is to be shown in place of the draft's.
export function arriving() {
  const job = myJobs().find((job) => job.kind === "plan" || job.kind === "extend" || (job.kind === "render" && !state.draft.abc));
  return job?.abc ?? "";
}

function wanted() {
  const { abc, style, lyrics } = state.draft;
  // In steps, so that dragging the window's edge does not engrave at every pixel.
  const width = Math.round(((document.querySelector(".paper")?.clientWidth ?? 800) * 1.3) / 100) * 100;
  return { at: place(), abc: arriving() || abc, style, lyrics, width: Math.min(4000, Math.max(500, width)) };
}

export async function keepChecked() {
  if (isChecking || state.isOffline || (isSame(checked, wanted()) && (state.sheet || !checked.abc.trim()))) return;
  isChecking = true;
  const { at, ...asked } = (checked = wanted());
  const isArriving = Boolean(arriving());
  const found = await look(asked).catch((error) => error.status && { sheet: { problem: { cause: error.message } }, fit: null });
  if (!found) {
    checked = null;
    update({ isOffline: true });
  } else if (at === place()) {
    if (state.engraving && "engraving" in found) URL.revokeObjectURL(state.engraving);
    update(isArriving && found.sheet.problem ? { sheet: state.sheet ?? {} } : found);
  }
  await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
  isChecking = false;
  keepChecked();
}

async function look(asked) {
  if (!asked.abc.trim()) return { sheet: null, engraving: null, fit: null };
  const sheet = await post("scores/check", asked);
  if (sheet.problem) return { sheet, fit: null };
  const hasWords = asked.lyrics.replace(/\[.*?\]/g, "").trim();
  const fit = hasWords && state.studio.checks_lyrics ? await post("scores/fit", { abc: asked.abc, lyrics: asked.lyrics }) : null;
  return { sheet, fit, engraving: URL.createObjectURL(new Blob([sheet.svg], { type: "image/svg+xml" })) };
}

// In turn, so that two quick clicks both count.
let editing = Promise.resolve();

export function edit(edits) {
  const apply = async () => {
    const abc = state.draft.abc;
    const edited = await post("scores/edit", { abc, edits });
    if (abc === state.draft.abc) rewrite({ abc: edited.abc });
  };
  editing = editing.then(telling(apply));
}

export const exported = (format) => post(`scores/export.${format}`, { abc: state.draft.abc });

export const save = telling(async (format) => {
  const href = URL.createObjectURL(format === "abc" ? new Blob([state.draft.abc]) : await exported(format));
  Object.assign(document.createElement("a"), { href, download: `${state.draft.title || "score"}.${format}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
});
