// The list of songs, and the one that is open. The address holds its id.

import { call, get, songPath } from "./api.js";
import { isSame, restored, state, store, telling, update } from "./state.js";

export const link = (id) => `#${encodeURIComponent(id)}`;
const linked = () => decodeURIComponent(location.hash.slice(1));

export const openLinked = telling(async () => {
  const id = linked();
  const song = id ? await get(songPath(id)) : null;
  if (id !== linked()) return;
  const history = { earlier: [], later: [], isTyping: false };
  const unknown = { waveform: [], sheet: null, engraving: null, fit: null, span: null };
  const versions = state.versions.some((version) => version.id === id) ? state.versions : [];
  const draft = restored(song);
  const isEditing = state.isEditing && Boolean(draft.abc); // Without a score, the ways to get one are shown.
  update({ song, draft, versions, isEditing, isDrawerOpen: false, ...history, ...unknown });
  document.title = song ? `${song.title} · YuE2 Studio` : "YuE2 Studio";
  ["waveform", "versions"].forEach(fetchDetail);
});

const fetchDetail = telling(async (name) => {
  const song = state.song;
  const found = song && (await get(`${songPath(song.id)}/${name}.json`));
  if (song && song === state.song) update({ [name]: found });
});

export async function open(id) {
  history.pushState(null, "", link(id));
  await openLinked();
}

export async function refreshSongs() {
  const { search, shownSongs, song } = state;
  const songs = await get(`songs?${new URLSearchParams({ search, limit: shownSongs })}`);
  if (search !== state.search || isSame(songs, state.songs)) return;
  update({ songs });
  if (songs.some((each) => each.id === song?.id)) fetchDetail("versions");
}

let finding;

export function find(changes) {
  update(changes);
  clearTimeout(finding);
  finding = setTimeout(telling(refreshSongs), 150);
}

export const rename = telling(async (title) => {
  const song = state.song;
  song.title = (await call("PATCH", songPath(song.id), { title })).title;
  await refreshSongs();
});

export const remove = telling(async () => {
  const { id, title, identity } = state.song;
  await call("DELETE", songPath(id));
  store(identity, null);
  await open("");
  update({ notice: { text: `“${title}” is now in the library’s .trash folder.` } });
  await refreshSongs();
});
