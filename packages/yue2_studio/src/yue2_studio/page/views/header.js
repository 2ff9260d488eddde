import { OFFLINE, songPath } from "../api.js";
import { remove, rename } from "../library.js";
import { save } from "../sheet.js";
import { isSame, rewrite, state, untouched, update } from "../state.js";
import { html, nothing } from "../vendor/lit-html.js";
import { icon, iconButton, typing } from "./parts.js";

const SCORE_FORMATS = { mid: "MIDI", musicxml: "MusicXML", abc: "ABC", svg: "a picture" };

export function header() {
  const { song, draft } = state;
  return html`<header>
    <span class="narrow">${iconButton("menu", "Open the library", () => update({ isDrawerOpen: true }))}</span>
    <input class="title" aria-label="Title" placeholder="Untitled song" maxlength="200" .value=${draft.title}
      @input=${typing("title")} @change=${() => song && rename(state.draft.title)} />
    ${isSame(draft, untouched()) ? nothing : html`<button class="plain" @click=${() => rewrite(untouched())}>${song ? "Revert" : "Clear"}</button>`}
    ${song || draft.abc ? downloads() : nothing} ${song ? iconButton("trash", "Move to the trash", remove) : nothing}
  </header>`;
}

function downloads() {
  const audio = (format) => html`<a href="api/${songPath(state.song.id)}/audio.${format}">Audio as ${format.toUpperCase()}</a>`;
  const score = ([format, name]) => html`<button @click=${() => save(format)}>Score as ${name}</button>`;
  return html`<button popovertarget="downloads" aria-label="Download">${icon("download")}<span class="wide">Download</span></button>
    <div id="downloads" popover @click=${(event) => event.currentTarget.hidePopover()}>
      ${state.song ? ["flac", "mp3"].map(audio) : nothing} ${state.draft.abc ? Object.entries(SCORE_FORMATS).map(score) : nothing}
    </div>`;
}

export function notice() {
  const shown = state.isOffline ? { text: OFFLINE, isError: true } : state.notice;
  const dismiss = () => update({ notice: null });
  return html`<div role="status">${shown ? html`<div class="notice ${shown.isError ? "error" : ""}">
    <span>${shown.text}</span>
    ${shown.link ? html`<a class="button" href=${shown.link} @click=${dismiss}>Open it</a>` : nothing}
    ${shown.again ? html`<button @click=${shown.again}>Try again</button>` : nothing}
    ${state.isOffline ? nothing : iconButton("close", "Dismiss", dismiss)}
  </div>` : nothing}</div>`;
}
