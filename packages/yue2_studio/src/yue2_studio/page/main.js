// The page is drawn from `state` whenever that changes. lit-html puts values in as text, never as markup.

import { get } from "./api.js";
import { cover, render as renderSong, wake, watchJobs } from "./jobs.js";
import { openLinked } from "./library.js";
import { keepChecked } from "./sheet.js";
import { keepLoaded, preview, song, toggle } from "./sound.js";
import { adopt, restored, state, subscribe, update } from "./state.js";
import { html, nothing, render } from "./vendor/lit-html.js";
import { header, notice } from "./views/header.js";
import { player } from "./views/player.js";
import { score } from "./views/score.js";
import { sidebar } from "./views/sidebar.js";
import { versions } from "./views/versions.js";
import { words } from "./views/words.js";

const page = () =>
  html`${sidebar()}<div class="shade" @click=${() => update({ isDrawerOpen: false })}></div>
    <main>
      ${header()} ${notice()}
      <div class="desk">${words()}<div class="column">${score()} ${versions()}</div></div>
      ${player()}
    </main>
    ${state.isDragging ? html`<div class="drop">Drop a recording or a score to cover it</div>` : nothing}`;

function onKey(event) {
  if (event.target.closest("dialog")) return;
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat) renderSong();
  else if (event.key === "Escape") update({ isDrawerOpen: false });
  else if (event.key === " " && state.song && event.target.matches("body, a, [type=range]")) toggle();
  else return;
  if (event.key !== "Escape") event.preventDefault();
}

function onDrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  update({ isDragging: event.type === "dragover" || (event.type === "dragleave" && Boolean(event.relatedTarget)) });
  if (event.type === "drop") cover(event.dataTransfer.files[0]);
}

state.studio = await get("studio");
state.draft = restored(null);
document.body.append(song, preview);
subscribe(() => render(page(), document.body));
subscribe(keepChecked);
subscribe(keepLoaded);
addEventListener("keydown", onKey);
addEventListener("resize", keepChecked);
addEventListener("hashchange", () => {
  update({ notice: null });
  openLinked().then(() => wake());
});
addEventListener("visibilitychange", () => wake());
addEventListener("storage", adopt);
for (const name of ["dragover", "dragleave", "drop"]) addEventListener(name, onDrag);
await openLinked();
watchJobs();
