import { arriving, edit } from "../sheet.js";
import { preview, togglePreview } from "../sound.js";
import { redo, state, undo, update } from "../state.js";
import { html, nothing } from "../vendor/lit-html.js";
import { checkbox, coverButton, icon, iconButton, typing } from "./parts.js";

export function score() {
  const { sheet, engraving, draft } = state;
  const isEmpty = !draft.abc && !arriving() && !state.isEditing;
  const remarks = arriving() ? [] : [...(sheet?.warnings ?? []), ...(sheet?.notes ?? [])];
  return html`<section class="card score" aria-label="Score">
    ${isEmpty ? nothing : toolbar()} ${state.isEditing ? editor() : nothing}
    ${remarks.map((line) => html`<p class="remark">${line}</p>`)}
    ${state.song?.truncated ? html`<p class="remark">this song reached its budget of tokens, and is cut short</p>` : nothing}
    ${sheet?.problem ? problem(sheet.problem) : nothing}
    <div class="paper ${sheet?.problem ? "stale" : ""} ${isEmpty ? "empty" : ""}">
      ${isEmpty ? invitation() : engraving ? html`<img src=${engraving} alt="The engraved score" />` : nothing}
    </div>
  </section>`;
}

const invitation = () =>
  html`<h2>The score appears here</h2>
    <p>Compose one from your words, or drop in a recording, MIDI, MusicXML or ABC to cover it.</p>
    <div class="actions">
      ${coverButton()}<button @click=${() => update({ isEditing: true })}>${icon("edit")} Type ABC</button>
      ${!state.isTyping && state.earlier.length + state.later.length ? history() : nothing}
    </div>
    ${state.studio.sings_words ? checkbox("hearsLyrics", "Also hear a recording’s lyrics") : nothing}`;

const history = () => [iconButton("undo", "Undo", undo, !state.earlier.length), iconButton("redo", "Redo", redo, !state.later.length)];

function toolbar() {
  const { sheet, isEditing } = state;
  const isUnusable = !sheet?.abc || Boolean(arriving());
  const facts = sheet?.abc ? [sheet.summary.meter, sheet.summary.length] : [];
  return html`<div class="toolbar">
    <button ?disabled=${isUnusable} @click=${togglePreview}>${icon(preview.paused ? "play" : "pause")} Preview</button>
    <button aria-pressed=${isEditing} @click=${() => update({ isEditing: !isEditing })}>${icon("edit")} Edit</button>
    <span class="stepper">
      ${iconButton("minus", "A semitone down", () => edit({ transpose: -1 }), isUnusable)}
      <output aria-label="Key">${sheet?.summary?.key}</output>
      ${iconButton("plus", "A semitone up", () => edit({ transpose: 1 }), isUnusable)}
    </span>
    <label class="tempo">♩ =<input type="number" aria-label="Tempo" ?disabled=${isUnusable} .value=${sheet?.tempo ?? ""}
      @change=${(event) => edit({ tempo: event.target.valueAsNumber })} /></label>
    ${sheet?.has_chords ? html`<button class="plain" ?disabled=${isUnusable} title="The model then chooses its own" @click=${() => edit({ melody_only: true })}>Drop chords</button>` : nothing}
    ${history()}
    <small>${facts.join(" · ")}</small>
  </div>`;
}

function editor() {
  const lines = state.draft.abc.split("\n");
  const broken = state.sheet?.problem?.line;
  return html`<div class="editor">
    <div class="lines" aria-hidden="true">${lines.map((_, index) => html`<div class=${index + 1 === broken ? "broken" : ""}>${index + 1}</div>`)}</div>
    <textarea aria-label="The score as ABC" aria-invalid=${Boolean(state.sheet?.problem)} wrap="off" spellcheck="false" autocapitalize="off"
      rows=${Math.max(6, lines.length + 1)} .value=${state.draft.abc} @input=${typing("abc")}></textarea>
  </div>`;
}

function problem({ cause, line, bar }) {
  const place = [line && `Line ${line}`, bar && `bar ${bar}`].filter(Boolean).join(", ");
  return html`<p class="remark problem" role="alert">${place ? html`<button class="plain" @click=${() => goTo(line ?? 1)}>${place}</button>` : nothing} ${cause}</p>`;
}

function goTo(line) {
  update({ isEditing: true });
  const text = document.querySelector(".editor textarea");
  const start = state.draft.abc.split("\n").slice(0, line - 1).reduce((sum, each) => sum + each.length + 1, 0);
  text.setSelectionRange(start, start);
  text.focus({ preventScroll: true });
  document.querySelector(".editor .broken")?.scrollIntoView({ block: "nearest" });
}
