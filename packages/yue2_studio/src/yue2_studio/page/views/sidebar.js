import { find, link } from "../library.js";
import { myJobs, state, update } from "../state.js";
import { html, nothing } from "../vendor/lit-html.js";
import { clock, icon, iconButton, progress } from "./parts.js";

const close = () => update({ isDrawerOpen: false });

export function sidebar() {
  const { songs, search, shownSongs } = state;
  const elsewhere = state.jobs.filter((job) => !myJobs().includes(job));
  return html`<nav class=${state.isDrawerOpen ? "open" : ""} aria-label="Library">
    <div class="brand">
      <img src="icon.svg" alt="" />
      <span>YuE2 Studio<small class="line">${state.studio.model}</small></span>
      <span class="narrow">${iconButton("close", "Close the library", close)}</span>
    </div>
    <a class="button" href="#" @click=${close}>${icon("plus")} New song</a>
    <input type="search" placeholder="Search songs" aria-label="Search songs" @input=${(event) => find({ search: event.target.value })} />
    <div class="songs">
      ${elsewhere.map(progress)} ${songs.map(row)}
      ${songs.length ? nothing : html`<p class="quiet">${search ? "No song matches." : "Your songs will be here."}</p>`}
      ${songs.length < shownSongs ? nothing : html`<button @click=${() => find({ shownSongs: 2 * shownSongs })}>Show more</button>`}
    </div>
    <a class="quiet" href="docs">API reference</a>
  </nav>`;
}

const row = (song) =>
  html`<a class="song" href=${link(song.id)} aria-current=${song.id === state.song?.id ? "page" : nothing} @click=${close}>
    <b class="line">${song.title}</b><small>${clock(song.seconds)}</small>
    <small class="line">${song.style}</small><small>${song.operation}</small>
  </a>`;
