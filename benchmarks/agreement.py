"""Time the comparison of 192 six-minute scores with their transcriptions, and of one ten times as long.

python benchmarks/agreement.py
"""

import json
import random
import time
from dataclasses import replace

from scores import song

from yue2_eval import agreement, edits
from yue2_eval.heard import Heard
from yue2_eval.songs import Song
from yue2_score import Score

PAIRS, BARS = 192, 180


def candidate(base, seed):
    """Another tune in the same rhythm, with a first chorus to edit."""
    choose = random.Random(seed).choice
    return replace(base, vocal=[note._replace(pitch=choose(range(60, 80))) for note in base.vocal])


def transcription(score, seed):
    """A little slow, with one note in twenty missed and as many wrong."""
    chance, heard = random.Random(seed).random, Heard.from_score(score.with_tempo(117))
    notes = [note._replace(pitch=note.pitch + (chance() < 0.05)) for note in heard.notes if chance() > 0.05]
    return replace(heard, notes=notes)


def timed(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def main():
    base, long = song(BARS), song(10 * BARS)
    scores = [candidate(base, seed) for seed in range(PAIRS)]
    songs = [Song(str(at), None, prompt=str(at // 2), abc=score.to_abc()) for at, score in enumerate(scores)]
    heard = {str(at): transcription(score, at) for at, score in enumerate(scores)}
    long_heard = transcription(long, 0)
    jobs = {
        f"read and compare {PAIRS} pairs": lambda: [
            agreement.evaluate(Score.from_abc(each.abc), heard[each.id]) for each in songs
        ],
        "the same, with controls and transposition": lambda: agreement.tables(songs, heard),
        "compare one pair": lambda: agreement.evaluate(scores[0], heard["0"]),
        "compare one pair of 60 minutes": lambda: agreement.evaluate(long, long_heard),
        "make and judge one score's edits": lambda: [edits.evaluate(e, heard["0"]) for e in edits.all_edits(scores[0])],
    }
    print(f"{len(base.vocal):,} vocal and {len(base.instrumental):,} instrumental notes in each score")
    seconds = {name: timed(job) for name, job in jobs.items()}
    for name, taken in seconds.items():
        print(f"{name:45}{taken:8.3f} s")
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
