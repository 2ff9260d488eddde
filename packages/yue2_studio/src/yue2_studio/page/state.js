// All that the page shows. The draft is what the user is writing; each song has its own, which the browser keeps.

const kept = (name) => JSON.parse(localStorage[name] ?? "null");

export const state = {
  studio: null,
  songs: [],
  search: "",
  shownSongs: 100,
  jobs: [],
  mine: kept("jobs") ?? {}, // This browser's jobs by id: the place, order and draft of each.
  song: null,
  waveform: [],
  versions: [],
  draft: null,
  earlier: [], // Drafts, for undo.
  later: [],
  isTyping: false,
  sheet: null,
  engraving: null,
  fit: null,
  span: null,
  notice: null,
  isOffline: false,
  isEditing: false,
  isDrawerOpen: false,
  isDragging: false,
};

const listeners = [];
export const subscribe = (listener) => listeners.push(listener);

export function update(changes = {}) {
  Object.assign(state, changes);
  for (const listener of listeners) listener();
}

export const place = () => state.song?.identity ?? "new";
export const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);
export const myJobs = () => state.jobs.filter((job) => state.mine[job.id]?.place === place());

export function untouched(song = state.song) {
  const example = state.studio.model === "nano" ? { style: "pop", lyrics: "[Verse]\n[Chorus]\n[Outro]" } : {};
  const { title = "", style = "", lyrics = "", abc } = song ?? example;
  const options = { about: "", key: "", bpm: "", seconds: "", seed: "", instrumental: false, stream: false };
  return { title, style, lyrics, abc: abc ?? "", ...options, hearsLyrics: false };
}

export const stored = (at) => kept(`draft:${at}`);

export function store(at, draft) {
  if (draft) localStorage[`draft:${at}`] = JSON.stringify(draft);
  else delete localStorage[`draft:${at}`];
}

export const restored = (song) => ({ ...untouched(song), ...stored(song?.identity ?? "new") });

export function remember(mine) {
  state.mine = mine;
  localStorage.jobs = JSON.stringify(mine);
}

// Another tab has changed what the browser keeps.
export const adopt = () => update({ mine: kept("jobs") ?? {}, draft: restored(state.song) });

function show(draft, isTyping = false) {
  update({ draft, isTyping });
  store(place(), isSame(draft, untouched()) ? null : draft);
}

// What is typed between two other changes is one step.
function change(changes, isTyping) {
  if (!(isTyping && state.isTyping)) state.earlier.push(state.draft);
  state.later = [];
  show({ ...state.draft, ...changes }, isTyping);
}

function travel(from, to) {
  to.push(state.draft);
  show(from.pop());
}

export const type = (changes) => change(changes, true);
export const rewrite = (changes) => change(changes, false);
export const undo = () => travel(state.earlier, state.later);
export const redo = () => travel(state.later, state.earlier);

// The action, with its errors shown to the user.
export const telling =
  (action) =>
  async (...given) => {
    try {
      await action(...given);
    } catch (error) {
      update({ notice: { text: error.message, isError: true } });
    }
  };
