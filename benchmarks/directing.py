"""Measure edits, lengths, joins and the best of eight, on nano's own songs. The last line of the output is JSON.

    pip install ".[pitch]" && python benchmarks/directing.py [--songs 20] [--model nano] [--only edited lengths …]

The options are those of `nano.py`. Each song's figures stay in checkpoints/directing-measured.
"""

import json
from pathlib import Path
from random import Random
from statistics import fmean

import numpy as np
from nano import RATE, STYLES, command_line
from scipy import signal, stats

from yue2 import ScoreControls, SongRequest, create_edit_job, create_extension_job, create_job, create_retake_job
from yue2.controls.score_input import get_score_seconds
from yue2.inference.job import GenerationState
from yue2.protocol import FRAME_RATE
from yue2.training.synthetic import tunes
from yue2.workflows.batch import run_jobs
from yue2_base import InputError
from yue2_base.files import write_json
from yue2_eval import agreement, edits, transcribers
from yue2_eval.edits.interventions import KEY_SHIFTS
from yue2_score import Score

FOLDER = Path("checkpoints/directing-measured")
FORMS = "[Verse] [Chorus]", "[Verse] [Chorus] [Outro]"
SOURCE_SECONDS = 12  # Short, since sixteen songs are made for each.
TARGET_SECONDS, RETAKE_SECONDS, CANDIDATES, BATCH = (10, 30), 4, 8, 20
ABOVE_THE_MUSIC, CLICK_DB = signal.butter(8, 6000, "highpass", fs=RATE, output="sos"), 6
LISTENERS = {"sheetsage2": transcribers.named("nano"), "pitch": transcribers.named("pitch")}


def together(pipe, jobs, plan_only=False):
    """Each job's song or plan, or its refusal. One batch is several times as fast as one call after another."""

    def create_task(index, context):
        if plan_only:
            return pipe._engine.plan(jobs[index], context)
        return pipe._engine.generate_song(jobs[index], GenerationState(), context)

    outcomes = dict(run_jobs(pipe._engine, jobs, create_task, BATCH))
    for outcome in outcomes.values():
        if isinstance(outcome, Exception) and not isinstance(outcome, InputError):
            raise outcome
    return [outcomes[index] for index in range(len(jobs))]


def new_song(pipe, number, seed, seconds=None):
    """In the styles and forms by turns."""
    turn, style = divmod(number, len(STYLES))
    request = SongRequest(STYLES[style], FORMS[turn % len(FORMS)], seed=seed)
    return create_job(request, pipe.generation_config, ScoreControls(seconds=seconds))


def sources(pipe, count):
    """The first songs that can take a melody edit. Their seeds leave room for the candidates'."""
    plans = together(pipe, [new_song(pipe, n, 100 * n, SOURCE_SECONDS) for n in range(4 * count)], plan_only=True)
    usable = [plan for plan in plans if not isinstance(plan, InputError) and edits.melody(score_of(plan))]
    return pipe.batch([plan.request for plan in usable[:count]], batch_size=BATCH)


def score_of(song):
    return Score.from_abc(song.abc)


def hear(song, listener):
    return LISTENERS[listener](Path(song.save(FOLDER / "heard.wav")))


def tracked_melody(song):
    return agreement.evaluate(score_of(song), hear(song, "pitch"))["melody"]


def seconds_of(song):
    return len(song.audio) / RATE


def edited(pipe, songs):
    """Appendix D.2, within nano's compass and tempos. The control is the source, judged by the edit's target."""
    asked = [list(edits_of(score_of(song), Random(n))) for n, song in enumerate(songs)]
    pairs = list(zip(songs, asked, strict=True))
    jobs = [create_edit_job(song, pipe.generation_config, changes) for song, own in pairs for _, changes in own]
    made = iter(together(pipe, jobs))
    for song, own in pairs:
        before = hear(song, "sheetsage2")
        unedited = agreement.evaluate(score_of(song), before)
        row = {"unedited melody": unedited["melody"], "unedited harmony": unedited["chords"]}
        for edit, _ in own:
            found = edits.evaluate(edit, hear(next(made), "sheetsage2"))
            found["control"] = edits.evaluate(edit, before)["attainment"]
            row |= {f"{edit.kind} edit, {name}": value for name, value in found.items()}
        yield row


def edits_of(score, random):
    """Each with the arguments of `edit` that ask for it."""
    for edit in filter(None, (edits.melody(score), edits.harmony(score))):
        yield edit, {"abc": edit.score.to_abc()}
    shifts = [shift for shift in KEY_SHIFTS if all(note.pitch + shift in tunes.LEAD for note in score.vocal)]
    key = edits.key(score, random.choice(shifts or KEY_SHIFTS))
    yield key, {"key": key.score.keys[0].name}
    tempo = next(other for other in tunes.TEMPOS if other != score.tempo)
    yield edits.tempo(score, tempo / score.tempo), {"bpm": tempo}


def lengths(pipe, songs):
    """As many new songs, with evenly spaced targets. The control is the undirected plan. A refusal is a miss."""
    targets = np.linspace(*TARGET_SECONDS, len(songs)).tolist()
    plans = together(pipe, [new_song(pipe, n, n) for n in range(len(songs))], plan_only=True)
    made = together(pipe, [new_song(pipe, n, n, target) for n, target in enumerate(targets)])
    for target, plan, new in zip(targets, plans, made, strict=True):
        row = {"target": target, "control within 10%": abs(get_score_seconds(plan.abc) / target - 1) <= 0.1}
        if isinstance(new, InputError):
            yield row | {"refusal": str(new), "within 10% and ended": False}
            continue
        error = abs(seconds_of(new) / target - 1)
        row |= {"within 10% and ended": error <= 0.1 and not new.truncated["semantic"], "error": error}
        yield row | {"ends with its score": ends_with_its_score(new), "melody": tracked_melody(new)}


def ends_with_its_score(song):
    return abs(seconds_of(song) - get_score_seconds(song.abc)) < 0.2


def joins(pipe, songs):
    """One control cuts hard between the old song and the new, where the codes change. The other is a real click."""
    starts = [Random(n).uniform(0, seconds_of(song) - RETAKE_SECONDS) for n, song in enumerate(songs)]
    generation, spans = pipe.generation_config, zip(songs, starts, strict=True)
    retakes = together(pipe, [create_retake_job(song, generation, at, at + RETAKE_SECONDS) for song, at in spans])
    extensions = together(pipe, [create_extension_job(song, generation) for song in songs])
    for song, retake, extension in zip(songs, retakes, extensions, strict=True):
        row, hop = {"source melody": tracked_melody(song), "retake melody": tracked_melody(retake)}, RATE // FRAME_RATE
        for name, new in {"retake": retake, "extension": extension}.items():
            first, stop = hop * new.parent["start"], hop * (new.parent["stop"] or len(new.latents))
            cut = np.concatenate([song.audio[:first], new.audio[first:stop], song.audio[stop:]])
            for which, audio in {name: new.audio, f"{name} cut hard": cut}.items():
                rise = sharpest_edge(audio) - sharpest_edge(song.audio)
                row |= {f"{which}, dB": rise, f"{which}, clicks": rise > CLICK_DB}
        slipped = np.delete(song.audio, len(song.audio) // 2 + np.arange(RATE // 200), axis=0)
        row["5 ms dropped, dB"] = sharpest_edge(slipped) - sharpest_edge(song.audio)
        yield row | {"extension ends with its score": ends_with_its_score(extension)}


def sharpest_edge(audio):
    """The peak above 6 kHz, in dB. Nano plays nothing there, but a step in the waveform reaches it."""
    settled = signal.sosfilt(ABOVE_THE_MUSIC, audio[:, 0])[RATE // 20 : -RATE // 20]
    return float(20 * np.log10(abs(settled).max()))


def candidates(pipe, songs):
    """Performances of one score. SheetSage2 chooses, and the pitch tracker judges. A single one scores their mean."""
    for song in songs:
        request = song.request
        choice = pipe.best_of(CANDIDATES, request.style, request.lyrics, abc=song.abc, seed=request.seed + 1)
        tracked, chosen_by = list(map(tracked_melody, choice.songs)), [each["agreement"] for each in choice.scores]
        yield {
            "single": fmean(tracked),
            "chosen": tracked[choice.index],
            "gain": tracked[choice.index] - fmean(tracked),
            "the tracker's own choice": max(tracked),
            "SheetSage2, tied for first": chosen_by.count(max(chosen_by)),
            "all": list(zip(chosen_by, tracked, strict=True)),
        }


def summary(rows):
    """Each figure's mean over the songs that have it, with Student's 95% interval, and its range."""
    for name in dict.fromkeys(name for row in rows for name in row):
        if values := [float(row[name]) for row in rows if isinstance(row.get(name), int | float)]:
            margin = stats.sem(values) * stats.t.ppf(0.975, len(values) - 1) if len(values) > 1 else 0
            yield (
                name,
                {"mean": fmean(values), "±": margin, "least": min(values), "most": max(values), "n": len(values)},
            )


MEASURES = {each.__name__: each for each in (edited, lengths, joins, candidates)}

if __name__ == "__main__":
    options, pipe = command_line(__doc__, 20, MEASURES)
    songs, figures = sources(pipe, options.songs), {}
    for measure in options.only:
        rows = []
        for row in MEASURES[measure](pipe, songs):
            rows.append(row)
            write_json(FOLDER / f"{measure}.json", {"songs": rows})
        figures[measure] = dict(summary(rows))
        for name, figure in figures[measure].items():
            print(f"{measure}: {name:40}", *(f"{key} {value:<7.3g}" for key, value in figure.items()), flush=True)
    print(json.dumps(figures))
