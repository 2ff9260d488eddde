import { link } from "../library.js";
import { state } from "../state.js";
import { html, nothing } from "../vendor/lit-html.js";
import { clock } from "./parts.js";

const OPERATIONS = { edit: "Edit", retake: "Retake", extend: "Extension" };

export function versions() {
  const all = state.versions;
  const numbered = (id) => all.findIndex((version) => version.id === id) + 1;
  const row = ({ id, parent, operation, style, seconds, changes }) =>
    html`<li>
      <a href=${link(id)} aria-current=${id === state.song.id ? "page" : nothing}>
        <b>${numbered(id)}</b>
        <span class="line">${parent ? `${OPERATIONS[operation]} of ${numbered(parent)}` : "First take"} <small>${style}</small></span>
        <small>${clock(seconds)}</small>
      </a>
      <ul>${(parent && !changes.length ? ["the same score and words"] : changes).map((change) => html`<li>${change}</li>`)}</ul>
    </li>`;
  return all.length > 1 ? html`<section class="card versions" aria-label="Versions"><h2>Versions</h2><ol>${all.map(row)}</ol></section>` : nothing;
}
