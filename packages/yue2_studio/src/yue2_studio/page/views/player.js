import { extend, retake } from "../jobs.js";
import { isStreaming, seek, song as audio, toggle } from "../sound.js";
import { state, update } from "../state.js";
import { html, nothing } from "../vendor/lit-html.js";
import { clock, icon, iconButton } from "./parts.js";

const DRAG_PIXELS = 6; // Less is a click.
const DEFAULT_SPAN_SECONDS = 8;

const percent = (seconds) => `${(100 * seconds) / state.song.seconds}%`;
const covering = (start, end) => `left: ${percent(start)}; width: ${percent(Math.min(end, state.song.seconds) - start)}`;
const within = (seconds) => Math.round(10 * Math.min(Math.max(0, seconds), state.song.seconds)) / 10;
const select = (one, other) => update({ span: { start: within(Math.min(one, other)), end: within(Math.max(one, other)) } });

export function player() {
  if (!state.song && !isStreaming()) return nothing;
  const name = audio.paused ? "Play" : "Pause";
  return html`<footer aria-label="Player">
    <button class="primary round" aria-label=${name} @click=${toggle}>${icon(name.toLowerCase())}</button>
    ${isStreaming() ? html`<p>${audio.currentTime ? `Playing while it renders · ${clock(audio.currentTime)}` : "Waiting for the first sound…"}</p>` : [track(), revising()]}
  </footer>`;
}

function track() {
  const { song, span, waveform } = state;
  const bars = waveform.map((level, at) => `M${at + 0.5} ${-level - 0.02}V${level + 0.02}`).join("");
  const wave = (name, style) => html`<svg class=${name} .style=${style} viewBox="0 -1.1 ${waveform.length || 1} 2.2" preserveAspectRatio="none" aria-hidden="true"><path d=${bars} /></svg>`;
  const sections = state.draft.abc === song.abc ? (state.sheet?.sections ?? []) : [];
  return html`<div class="track">
    <div class="sections">
      ${sections.filter((part) => part.start < song.seconds).map((part) =>
        html`<button class="line" .style=${covering(part.start, part.end)} title="Select the ${part.label}" @click=${() => select(part.start, part.end)}>${part.label}</button>`)}
    </div>
    <div class="wave" @pointerdown=${drag}>
      ${wave("ahead", "")} ${wave("played", `clip-path: inset(0 calc(100% - ${percent(audio.currentTime)}) 0 0)`)}
      ${span ? html`<div class="span" .style=${covering(span.start, span.end)}></div>` : nothing}
      <input class="unseen" type="range" aria-label="Position" aria-valuetext=${clock(audio.currentTime)} max=${song.seconds}
        .value=${audio.currentTime} @input=${(event) => seek(event.target.valueAsNumber)} />
    </div>
    <small>${clock(audio.currentTime)} / ${clock(song.seconds)}</small>
  </div>`;
}

function drag(down) {
  const wave = down.currentTarget;
  const { left, width } = wave.getBoundingClientRect();
  const time = (event) => ((event.clientX - left) / width) * state.song.seconds;
  const isFar = (event) => Math.abs(event.clientX - down.clientX) > DRAG_PIXELS;
  wave.setPointerCapture(down.pointerId);
  wave.onpointermove = (event) => void (isFar(event) && select(time(down), time(event)));
  wave.onlostpointercapture = () => (wave.onpointermove = null);
  wave.onpointerup = (event) => void (isFar(event) || seek(within(time(event))));
}

function revising() {
  const { song, span } = state;
  if (!song.is_revisable) return html`<small>Made by another model</small>`;
  const edge = (name, label) => html`<input type="number" step="0.1" min="0" aria-label=${label} .value=${span[name]}
    @change=${(event) => update({ span: { ...state.span, [name]: event.target.valueAsNumber } })} />`;
  const begin = () => {
    const start = Math.min(audio.currentTime, song.seconds - 1);
    select(start, start + DEFAULT_SPAN_SECONDS);
    document.querySelector(".revising input").focus();
  };
  const extended = (event) => extend(new FormData(event.target).get("lyrics").trim());
  return html`<div class="revising">
    ${span
      ? html`${edge("start", "From second")} to ${edge("end", "To second")}
          <button class="primary" @click=${retake}>Retake</button>${iconButton("close", "Select nothing", () => update({ span: null }))}`
      : html`<button title="Or drag over the waveform" @click=${begin}>Retake a span</button>
          <button @click=${() => document.querySelector("dialog").showModal()}>Extend</button>`}
    <dialog aria-label="Extend the song">
      <form method="dialog" @submit=${extended}>
        <label>What comes next<textarea name="lyrics" rows="6" placeholder="[Chorus]"></textarea></label>
        <small>Leave it empty for an outro.</small>
        <div class="actions">
          <button type="button" @click=${(event) => event.target.closest("dialog").close()}>Cancel</button>
          <button class="primary">Extend the song</button>
        </div>
      </form>
    </dialog>
  </div>`;
}
