// Two players, of which one sounds at a time: the song's, which also takes a job's stream, and the score's preview.

import { songPath } from "./api.js";
import { exported } from "./sheet.js";
import { state, telling, update } from "./state.js";

export const [song, preview] = ["song", "preview"].map((id) => Object.assign(new Audio(), { id }));
let streamed = null; // The job whose stream is in the song's player.
let loaded = null; // The song that is.
let previewed = null; // The score that is in the other.

for (const [audio, other] of [[song, preview], [preview, song]]) {
  audio.addEventListener("play", () => other.pause());
  for (const event of ["play", "pause", "timeupdate", "emptied"]) audio.addEventListener(event, () => update());
}

// A browser may refuse to start by itself, and the button is still there.
const start = (audio) => audio.play().catch(() => {});

// A stream plays on after its job has ended, until it is paused.
export const isStreaming = () => state.jobs.some((job) => job.id === streamed) || Boolean(streamed && !loaded && !song.paused && !song.error);

export function keepLoaded() {
  if (previewed !== state.draft.abc) preview.pause();
  const isOpen = loaded === state.song?.id;
  if (isStreaming() || (isOpen && !(streamed && song.paused))) return;
  const reached = isOpen && !song.ended ? song.currentTime : 0;
  load();
  song.currentTime = reached;
}

function load() {
  [streamed, loaded] = [null, state.song?.id];
  if (loaded) song.src = `api/${songPath(loaded)}/audio.flac`;
  else song.removeAttribute("src");
  song.load();
}

export function listen(job) {
  [streamed, loaded] = [job, null];
  song.src = `api/jobs/${job}/stream`;
  start(song);
}

// A job's song has just been opened. If its stream is sounding, that plays on.
export function play(job, from = 0) {
  if (job === streamed && !song.paused && song.currentTime) return void (loaded = state.song.id);
  seek(Math.max(0, from - 2));
  start(song);
}

export function seek(seconds) {
  const wasPlaying = !song.paused;
  if (streamed) load();
  song.currentTime = seconds;
  if (wasPlaying) start(song);
}

export const toggle = () => (song.paused ? start(song) : song.pause());

export const togglePreview = telling(async () => {
  if (!preview.paused) return preview.pause();
  const abc = state.draft.abc;
  if (previewed !== abc) {
    const sound = await exported("flac");
    URL.revokeObjectURL(preview.src);
    [previewed, preview.src] = [abc, URL.createObjectURL(sound)];
  }
  start(preview);
});
