// Sending jobs, and following them. A result waits until the draft from which it was asked is open.

import { call, get, post, upload } from "./api.js";
import { link, open, refreshSongs } from "./library.js";
import { listen, play } from "./sound.js";
import { isSame, place, remember, rewrite, state, store, stored, telling, update } from "./state.js";

const BUSY_MS = 300;
const IDLE_MS = 3000;
const SCORE_FILE = /\.(abc|midi?|kar|musicxml|xml|mxl)$/i;

const number = (text) => (text === "" ? undefined : Number(text));
const here = () => ({ place: place(), song: state.song?.id ?? "", draft: state.draft });
const directions = ({ key, bpm, seconds }) => ({ key: key || undefined, bpm: number(bpm), seconds: number(seconds) });

export function compose() {
  const { title, style, lyrics, seed } = state.draft;
  return submit({ kind: "plan", title, style, lyrics, seed: number(seed), ...directions(state.draft) });
}

export function render() {
  const { song, draft } = state;
  const { title, style, lyrics, abc, instrumental, stream } = draft;
  const parent = song?.is_revisable && (abc.trim() || !song.abc) ? song : null;
  const seed = number(draft.seed);
  const score = abc.trim() ? { abc: abc === parent?.abc ? undefined : abc } : directions(draft);
  return submit({ kind: "render", parent: parent?.id, title, style, lyrics, seed, instrumental, stream, ...score });
}

export const retake = () => submit({ kind: "retake", parent: state.song.id, ...state.span });
export const extend = (lyrics) => submit({ kind: "extend", parent: state.song.id, lyrics: lyrics || undefined });

export function writeLyrics() {
  const { title, abc, about, lyrics } = state.draft;
  const keep = /^\s*\?\s*$/m.test(lyrics) ? lyrics : undefined;
  return submit({ kind: "lyrics", title, abc, keep, about: about || undefined });
}

export const cover = telling(async (file) => {
  if (state.song) await open(""); // A cover is no version of the song that is open.
  const asked = here();
  const title = file.name.replace(/\.[^.]*$/, "").slice(0, 200);
  update({ notice: { text: `Reading ${file.name}…` }, isDrawerOpen: false });
  if (!SCORE_FILE.test(file.name)) {
    return follow(await upload("recordings", file, { lyrics: state.draft.hearsLyrics }), asked);
  }
  const { abc, lyrics, notes } = await upload("scores/import", file);
  if (state.song) await open("");
  deliver({ abc, lyrics, title: state.draft.title || title });
  update({ notice: notes.length ? { text: `On the way in: ${notes.join("; ")}.` } : null });
});

export const cancel = telling(async (job) => {
  await call("DELETE", `jobs/${job.id}`);
  await refreshJobs();
});

const submit = telling(async (order, asked = here()) => {
  const job = await post("jobs", order);
  if (order.stream) listen(job.id);
  follow(job, { ...asked, order });
});

function follow(job, asked) {
  remember({ ...state.mine, [job.id]: asked });
  update({ jobs: [...state.jobs.filter((each) => each.id !== job.id), job], notice: null });
  wake();
}

async function refreshJobs() {
  const jobs = await get("jobs?ended=false");
  for (const [id, asked] of Object.entries(state.mine)) {
    if (jobs.some((job) => job.id === id) || (asked.isWaiting && asked.place !== place())) continue;
    const job = await get(`jobs/${id}`).catch((error) => (error.status === 404 ? {} : Promise.reject(error)));
    if (["queued", "running"].includes(job.state)) jobs.push(job);
    else if (state.mine[id]) {
      remember(Object.fromEntries(Object.entries(state.mine).filter(([other]) => other !== id)));
      await ended({ id, ...job }, asked);
    }
  }
  const hasAnyEnded = state.jobs.some((old) => !jobs.some((job) => job.id === old.id));
  update({ jobs, isOffline: false });
  if (hasAnyEnded || !jobs.length) await refreshSongs();
}

async function ended({ id, kind, title, result, error }, asked) {
  if (error) {
    const again = asked.order && (() => submit({ ...asked.order, id: kind === "plan" ? undefined : id }, asked));
    return update({ notice: { text: `${title}: ${error}`, isError: true, again } });
  }
  if (!result) return;
  if (!result.song && asked.place !== place()) {
    remember({ ...state.mine, [id]: { ...asked, isWaiting: true } });
    return update({ notice: { text: `“${title}” is ready.`, link: link(asked.song) } });
  }
  if (!result.song) {
    const { abc, style, lyrics } = result;
    // A plan gives back its texts, and only those that it changed may replace what was typed since.
    const changed = Object.entries({ abc, style, lyrics }).filter(([name, value]) => value !== asked.order?.[name]);
    return deliver({ ...Object.fromEntries(changed), title: kind === "transcribe" && !state.draft.title && title });
  }
  const isWaitedFor = asked.place === place() && isSame(asked.draft, state.draft) && !document.querySelector("dialog[open]");
  if (kind === "render" && isSame(asked.draft, stored(asked.place))) store(asked.place, null);
  if (!isWaitedFor) return update({ notice: { text: `“${title}” is ready.`, link: link(result.song) } });
  await open(result.song);
  play(id, asked.order.start);
}

const deliver = (found) => rewrite(Object.fromEntries(Object.entries(found).filter(([, value]) => value)));

export let wake = () => {};

export async function watchJobs() {
  for (;;) {
    if (!document.hidden) await refreshJobs().catch(() => update({ isOffline: true }));
    await new Promise((resolve) => setTimeout((wake = resolve), state.jobs.length ? BUSY_MS : IDLE_MS));
  }
}
