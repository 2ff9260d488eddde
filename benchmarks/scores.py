"""Time yue2_score on a busy six-minute score, and on one ten times as long.

python benchmarks/scores.py
"""

import json
import random
import subprocess
import sys
import tempfile
import timeit
from fractions import Fraction
from functools import partial
from pathlib import Path

import yue2_score
from yue2_score import Chord, Key, Note, Score, Section

FORMATS = ("mid", "musicxml", "svg", "flac")


def song(bars):
    """At 120 a minute, 180 bars last six minutes: about 1,500 notes, and a chord in each bar."""
    choose = random.Random(0).choice

    def melody(lengths):
        time = Fraction(0)
        while time < 4 * bars - 2:
            length = Fraction(choose(lengths), 4)
            yield Note(time, length, choose(range(60, 80)))
            time += length + Fraction(choose([0, 0, 0, 1]), 4)

    chords = [Chord(4 * bar, 4, choose(["G", "Em7", "C/E", "D7"])) for bar in range(bars)]
    sections = [Section(4 * bar, ["verse", "chorus"][bar // 16 % 2]) for bar in range(0, bars, 16)]
    return Score(
        120, [(4, 4)] * bars, [Key(0, "G")], list(melody([1, 2, 2, 4])), list(melody([4, 8])), chords, sections
    )


def jobs(score, folder):
    text, edited = score.to_abc(), score.drop(2).transpose(2)
    yield "read native ABC", partial(Score.from_abc, text)
    yield "read ordinary ABC", partial(Score.from_abc, text, melody="Vocal")
    yield "write ABC", score.to_abc
    yield "transpose", partial(score.transpose, 2)
    yield "diff", partial(yue2_score.diff, score, edited)
    for suffix in FORMATS:
        yield f"write .{suffix}", partial(score.save, folder / f"song.{suffix}")
    for suffix in FORMATS[:2]:
        yield f"read .{suffix}", partial(yue2_score.load, folder / f"song.{suffix}")
    score.save(folder / "song.abc")
    check = [Path(sys.executable).with_name("yue2-score"), "check", folder / "song.abc"]
    yield "yue2-score check", partial(subprocess.run, check, check=True, capture_output=True)


def main():
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for bars in (180, 1800):
            for name, job in jobs(song(bars), Path(folder)):
                seconds.setdefault(name, []).append(min(timeit.repeat(job, number=1, repeat=2 if bars > 180 else 5)))
    print(f"{'':20}{'6 minutes':>12}{'60 minutes':>12}")
    for name, (short, long) in seconds.items():
        print(f"{name:20}{short * 1e3:9.0f} ms{long * 1e3:9.0f} ms")
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
