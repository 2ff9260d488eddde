import { compose, render, writeLyrics } from "../jobs.js";
import { myJobs, state } from "../state.js";
import { html, nothing } from "../vendor/lit-html.js";
import { checkbox, progress, typing } from "./parts.js";

export function words() {
  const { draft, song, studio, sheet } = state;
  const hint = studio.sings_words ? "One line for each phrase, under tags such as [Verse]." : "This model sings no words. It follows the tags.";
  return html`<section class="card words" aria-label="Words">
    <label>Style
      <textarea rows="2" placeholder="English, folk, warm female voice, acoustic guitar" .value=${draft.style} @input=${typing("style")}></textarea>
    </label>
    ${studio.model === "nano" ? html`<small>Nano knows pop, ballad, dance and folk.</small>` : nothing}
    <label>Lyrics
      <textarea rows="10" placeholder=${"[Verse]\nCarry the morning down to the sea"} .value=${draft.lyrics} @input=${typing("lyrics")}></textarea>
    </label>
    <small>${hint}</small>
    ${draft.abc && (state.fit || studio.writes_lyrics) ? fitting() : nothing} ${options()}
    <div class="actions">
      ${myJobs().map(progress)}
      <button @click=${compose}>${draft.abc ? "Compose anew" : "Compose"}</button>
      <button class="primary" title="Ctrl+Enter" ?disabled=${Boolean(sheet?.problem) && draft.abc !== song?.abc} @click=${render}>Render</button>
    </div>
  </section>`;
}

const fitted = ({ text, bars, syllables, notes, verdict }) =>
  html`<li class=${["exact", "close"].includes(verdict) ? "" : "unfit"} title="${syllables} syllables on ${notes} notes: ${verdict}">
    <span class="line">${text || `No words from bar ${bars[0]}`}</span><b>${syllables} on ${notes}</b>
  </li>`;

const fitting = () =>
  html`<details>
    <summary>Fit the words to the tune</summary>
    ${state.fit?.facts ? html`<ol class="fit">${state.fit.facts.lines.map(fitted)}</ol>` : html`<small>${state.fit?.problem}</small>`}
    ${state.studio.writes_lyrics ? html`<div class="fields">
      <label class="long">About<input placeholder="anything" maxlength="200" .value=${state.draft.about} @input=${typing("about")} /></label>
      <button @click=${writeLyrics}>Write lyrics</button>
    </div><small>To rewrite only some lines, put ? in their place.</small>` : nothing}
  </details>`;

function options() {
  const field = (name, label, kind) =>
    html`<label>${label}<input type=${kind} placeholder="any" .value=${state.draft[name]} @input=${typing(name)} /></label>`;
  return html`<details>
    <summary>Options</summary>
    <small>${state.draft.abc ? "Key, tempo and length apply when you compose anew." : nothing}</small>
    <div class="fields">
      ${field("key", "Key", "text")} ${field("bpm", "BPM", "number")} ${field("seconds", "Seconds", "number")} ${field("seed", "Seed", "number")}
    </div>
    ${checkbox("instrumental", "Instrumental")} ${checkbox("stream", "Play while it renders")}
  </details>`;
}
