"""Measure the nano family on held-out tunes of the synthetic corpus. The last line of the output is JSON.

    pip install ".[pitch]" && python benchmarks/nano.py [--songs 50] [--model nano] [--only performances plans …]

A CPU without bfloat16 instructions wants `--dtype float32`, and fewer `--steps` of the flow than the usual 32.

Melody agreement is the paper's equation 18, by the pitch tracker, which has no part in training. Mismatched pairs take
each score with the next one's audio. The songs stay in checkpoints/nano-measured.
"""

import argparse
import json
import logging
from itertools import count, islice
from pathlib import Path
from random import Random
from statistics import fmean

import numpy as np
import torch

from oobleck_vae import OobleckVAE
from sheetsage2 import SheetSage2
from yue2 import GenerationConfig, SongRequest, YuE2Pipeline, create_job
from yue2.training.synthetic import band, builder, tunes
from yue2.workflows.batch import run_jobs
from yue2_base.audio import write_audio
from yue2_eval import transcription
from yue2_eval.agreement import measures
from yue2_eval.heard import Heard
from yue2_eval.pitch import PitchTracker
from yue2_score import Score, ScoreError

FOLDER = Path("checkpoints/nano-measured")
STYLES, RATE = list(band.STYLES), 48_000
MOST_CODES = {"max_tokens": 1000}  # A quarter more than the longest tune takes.


def held_out(songs):
    """The first sung tunes of `yue2 corpus --seed 0`, in the styles by turns."""
    scores = (tunes.compose(Random(f"0 {number}")) for number in count(1, builder.HELD_OUT_EVERY))
    return [(score, STYLES[n % len(STYLES)]) for n, score in enumerate(islice((s for s in scores if s.vocal), songs))]


def tags(score):
    return "\n\n".join(f"[{section.label.title()}]" for section in score.sections) + "\n"


def saved(name, clips):
    """(2, samples) audio → files."""
    paths = [FOLDER / name / f"{number:02}.wav" for number in range(len(clips))]
    for path, clip in zip(paths, clips, strict=True):
        write_audio(path, clip, RATE)
    return paths


def agreement(scores, paths):
    heard = list(map(PitchTracker(), paths))
    own, other = (
        [measures.evaluate(s, h)["melody"] for s, h in zip(scores, x, strict=True)]
        for x in (heard, heard[1:] + heard[:1])
    )
    return {"own": fmean(own), "mismatched": fmean(other)}


def performed(pipe, name, songs):
    requests = [SongRequest(style, tags(score), abc=score.to_abc(), seed=n) for n, (score, style) in enumerate(songs)]
    made = pipe.batch(requests, semantic_sampling=MOST_CODES)
    return made, saved(name, [song.audio.T for song in made])


def corpus(pipe, songs, renders):
    vae = OobleckVAE.from_pretrained("nano", progress=False)
    clips = [vae.decode_tiled(vae.encode(torch.from_numpy(band.perform(*song))[None]))[0].numpy() for song in songs]
    scores = [score for score, _ in songs]
    return {"audio": agreement(scores, renders), "round_trip": agreement(scores, saved("round-trip", clips))}


def performances(pipe, songs, renders):
    made, paths = performed(pipe, "performances", songs)
    misses = [abs(len(song.audio) / RATE / score.seconds - 1) for song, (score, _) in zip(made, songs, strict=True)]
    ended = fmean(not song.truncated["semantic"] for song in made)
    return agreement([score for score, _ in songs], paths) | {"ended": ended, "length_error": fmean(misses)}


def plans(pipe, songs, renders):
    """A plan is valid if it ends by itself, and is read with nothing to mend."""
    jobs = [
        create_job(SongRequest(style, tags(score), seed=n), pipe.generation_config.with_sampling(None, MOST_CODES))
        for n, (score, style) in enumerate(songs)
    ]

    def create_task(index, context):
        plan = yield from pipe._engine.plan(jobs[index], context)
        return (yield from pipe._engine.generate_codes(plan, jobs[index].generation.semantic, context))

    valid, ended = [], []
    for _, codes in run_jobs(pipe._engine, jobs, create_task, len(jobs)):
        plan = codes.plan
        ended.append(not codes.truncated)
        try:
            valid.append(not plan.truncated and not Score.from_abc(plan.abc).report)
        except ScoreError:
            valid.append(False)
    return {"valid": fmean(valid), "ended": fmean(ended)}


def transcriptions(pipe, songs, renders):
    def tables(heard):
        chords = transcription.Segments(
            np.array([c[:2] for c in heard.chords]).reshape(-1, 2), [c.label for c in heard.chords]
        )
        notes = np.array([(note.start, note.pitch) for note in heard.notes]).reshape(-1, 2)
        return {"vocal": notes, "beat": np.array([beat.time for beat in heard.beats]), "chord": chords}

    model, tracks = SheetSage2.from_pretrained("nano", progress=False), []
    for (score, _), path in zip(songs, renders, strict=True):
        wanted, found = (
            tables(Heard.from_score(score)),
            tables(Heard.from_sheetsage2(model.transcribe(path, progress=False))),
        )
        wanted["beat"] = wanted["beat"][:-1]  # That one closes the last bar.
        tracks += [transcription.evaluate(task, wanted[task], found[task]) for task in wanted]
    return transcription.pool(tracks)


def covers(pipe, songs, renders):
    """Each render in the next style, from its melody alone."""
    made = [
        pipe.cover(path, STYLES[(STYLES.index(style) + 1) % len(STYLES)], tags(score), semantic_sampling=MOST_CODES)
        for (score, style), path in zip(songs, renders, strict=True)
    ]
    return agreement([score for score, _ in songs], saved("covers", [song.audio.T for song in made]))


def changes(pipe, songs, renders):
    """Transposed by a tone, against both scores. In another style: whether its spectrogram is nearest to that one's."""

    def spectrogram(audio, samples):
        mono = torch.as_tensor(audio[0, :samples])
        return torch.stft(mono, 4096, window=torch.hann_window(4096), return_complex=True).abs().sqrt()

    old = [score for score, _ in songs]
    new = [score.transpose(2 if max(n.pitch for n in score.vocal) + 2 in tunes.LEAD else -2) for score in old]
    changed = [
        (score, STYLES[(STYLES.index(style) + 1) % len(STYLES)]) for score, (_, style) in zip(new, songs, strict=True)
    ]
    made, paths = performed(pipe, "changes", changed)
    is_nearest = []
    for song, (score, style) in zip(made, changed, strict=True):
        samples = min(len(song.audio), round(score.seconds * RATE))
        heard = spectrogram(song.audio.T, samples)
        is_nearest.append(style == min(STYLES, key=lambda s: heard.dist(spectrogram(band.perform(score, s), samples))))
    return {
        "new_key": agreement(new, paths)["own"],
        "old_key": agreement(old, paths)["own"],
        "style": fmean(is_nearest),
    }


def command_line(description, songs, measures):
    """The options, and the pipeline that they ask for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--songs", type=int, default=songs)
    parser.add_argument("--model", default="nano")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--steps", type=int, default=GenerationConfig().ode_steps)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    settings = {"dtype": options.dtype, "generation_config": GenerationConfig(ode_steps=options.steps)}
    return options, YuE2Pipeline.from_pretrained(options.model, progress=False, **settings)


MEASURES = {each.__name__: each for each in (corpus, performances, plans, transcriptions, covers, changes)}

if __name__ == "__main__":
    options, pipe = command_line(__doc__, 50, MEASURES)
    songs, figures = held_out(options.songs), {}
    renders = saved("corpus", [band.perform(*song) for song in songs])
    for name in options.only:
        figures[name] = MEASURES[name](pipe, songs, renders)
        print(name, figures[name], flush=True)
    print(json.dumps(figures))
