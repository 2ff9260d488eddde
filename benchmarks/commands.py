"""Time each command from start to exit with nano, on a small input and on one ten times as large. Linux only.

    python benchmarks/commands.py [--memory-gib 4]

Nano's own work is small, so this shows what surrounds the models: start-up, files, and anything that grows too fast.
"""

import argparse
import json
import os
import resource
import shlex
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

NANO = "--model nano"
SONGS = f"{NANO} --preset draft"
# The small size, and the command. Each may use what those before it have made.
JOBS = [
    ("", "yue2 --help"),
    ("10 s", f"yue2 generate {SONGS} --style pop --lyrics [Verse] --config length.json"),
    ("2 songs", f"yue2 batch {SONGS} --input requests.jsonl --output songs"),
    ("4 songs", "yue2 corpus corpus --songs {songs}"),
    ("4 songs", "yue2 prepare corpus/train --output data --vae nano --tokenizer nano --transcriber nano"),
    ("1 min", f"oobleck-vae encode music.flac latents.npy {NANO}"),
    ("1 min", f"oobleck-vae decode latents.npy again.flac {NANO}"),
    ("1 min", f"mert2 embed music.flac {NANO}"),
    ("1 min", f"mert2 tokenize music.flac {NANO}"),
    ("1 min", f"sheetsage2 transcribe music.flac {NANO} --output heard"),
    ("1 min", "yue2-eval transcription heard heard --output scores"),
    ("2 songs", "yue2-eval songs songs --judge agreement=nano"),
    ("1 tune", "yue2-score convert tune.abc tune.musicxml"),
    ("1 tune", "singable check tune.abc words.txt"),
]


def write_inputs(folder, scale):
    import numpy as np

    from yue2.training.synthetic import band, tunes
    from yue2_base.audio import write_audio

    music = np.concatenate([band.perform(tunes.compose(Random(seed)), "pop") for seed in range(8)], axis=1)
    write_audio(folder / "music.flac", [music[:, : 60 * 48_000]] * scale, 48_000)
    (folder / "length.json").write_text(
        json.dumps({"semantic": {"min_tokens": 250 * scale, "max_tokens": 250 * scale}})
    )
    scores = (tunes.compose(Random(seed % 2)).to_abc() for seed in range(2 * scale))
    requests = [
        {"id": f"song-{n}", "style": "pop", "lyrics": "", "abc": abc, "seed": n} for n, abc in enumerate(scores)
    ]
    (folder / "requests.jsonl").write_text("\n".join(map(json.dumps, requests)))
    (folder / "tune.abc").write_text("X:1\nM:4/4\nL:1/4\nK:C\n" + "CCGG|AAG2|z4|\n" * 16 * scale)
    (folder / "words.txt").write_text("Twinkle, twinkle, little star\n" * 16 * scale)


def measure(line, folder, memory):
    """Seconds, and peak MiB."""
    command, *arguments = shlex.split(line)
    started = time.perf_counter()
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [Path(sys.executable).with_name(command), *arguments],
            cwd=folder,
            stdout=log,
            stderr=log,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (memory, memory)),
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{line}\n{(folder / 'log').read_text()}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--memory-gib", type=float, default=4)
    memory = int(parser.parse_args().memory_gib * 2**30)
    with TemporaryDirectory() as small, TemporaryDirectory() as large:
        folders = {1: Path(small), 10: Path(large)}
        for scale, folder in folders.items():
            with ProcessPoolExecutor(1) as pool:  # This process must stay small: a child's peak starts at its parent's.
                pool.submit(write_inputs, folder, scale).result()
        print("| Command | Small input | Seconds | Ten times that | Peak MiB | Ten times that |")
        for size, line in JOBS:
            runs = [measure(line.format(songs=4 * scale), folder, memory) for scale, folder in folders.items()]
            name = " ".join(line.split()[:2])
            print(f"| `{name}` | {size} | {runs[0][0]:.1f} | {runs[1][0]:.1f} | {runs[0][1]:.0f} | {runs[1][1]:.0f} |")
