"""Time a short and a full-length song beside DiffSynth, stage by stage, on full-size synthetic checkpoints in bfloat16.

    pip install -e ".[test]" transformers pandas && pip install --no-deps diffsynth==2.1.12
    python benchmarks/generate.py

Each side runs alone in a fresh process, with torch already imported. Loading is the best of three turns each, since it
depends on what the system has cached. The last line of the output is JSON.
"""

import argparse
import json
import resource
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from time import perf_counter

import long_song
import torch
from sides import LYRICS, STYLE, in_fresh_process, load_ours, load_peer, now, timed

EVALUATIONS = 64
SONG = ("score", "codes", "flow", "vae")


def whole_flow(measured, evaluations):
    """The stage as measured, set-up included, plus the evaluations that were not run, at the median of the others."""
    return measured + (EVALUATIONS - len(evaluations)) * median(evaluations)


def prepare(options):
    """Build the checkpoints, and time what only the first start ever does: hashing them."""
    import synthetic

    from yue2_base.checkpoints import Checkpoint

    synthetic.build(options.checkpoints)
    started = perf_counter()
    for name in ("model", "vae"):
        Checkpoint(options.checkpoints / name).fingerprint()
    return perf_counter() - started


def time_ours(pipe, options):
    evaluations = []
    pipe.model.compute_velocity = timed(pipe.model.compute_velocity, evaluations, options)
    timing = pipe(STYLE, LYRICS).timing
    return {
        "score": timing["abc"]["seconds"],
        "codes": timing["semantic"]["seconds"],
        "flow": whole_flow(timing["nar_seconds"], evaluations),
        "vae": timing["vae_seconds"],
    }


def time_peer(pipe, options):
    at, evaluations, decodes = {"loaded": now(options)}, [], []
    pipe.model_fn = timed(pipe.model_fn, evaluations, options)
    pipe.vae.decode_tiled = timed(pipe.vae.decode_tiled, decodes, options)
    pipe(STYLE, LYRICS, num_inference_steps=options.steps, on_token=lambda phase, _: at.update({phase: now(options)}))
    return {
        "score": at["abc"] - at["loaded"],
        "codes": at["semantic"] - at["abc"],
        "flow": whole_flow(now(options) - at["semantic"] - sum(decodes), evaluations),
        "vae": sum(decodes),
    }


def time_load(load, options):
    started = now(options)
    load(options)
    return now(options) - started


def time_song(load, make, options):
    seconds = make(load(options), options)
    seconds |= {"tokens": seconds["score"] + seconds["codes"], "total": sum(seconds[stage] for stage in SONG)}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Bytes on macOS, KiB on Linux.
    return seconds, peak / (2**30 if sys.platform == "darwin" else 2**20)


def compare(options):
    loads = [[in_fresh_process(time_load, load, options) for load in (load_ours, load_peer)] for _ in range(3)]
    ours, our_peak = in_fresh_process(time_song, load_ours, time_ours, options)
    peer, peer_peak = in_fresh_process(time_song, load_peer, time_peer, options)
    ours["load"], peer["load"] = map(min, zip(*loads, strict=True))

    print(f"{'':10}{'DiffSynth':>12}{'ours':>12}{'ratio':>8}")
    for stage in ("load", "score", "codes", "tokens", "flow", "vae", "total"):
        print(f"{stage:10}{peer[stage]:10.1f} s{ours[stage]:10.1f} s{peer[stage] / ours[stage]:7.2f}×")
    print(f"{'peak':10}{peer_peak:8.2f} GiB{our_peak:8.2f} GiB")
    speedups = {f"{stage}_speedup": peer[stage] / ours[stage] for stage in ours}
    return speedups | {"peak_gib": our_peak, "seconds": ours, "peer_seconds": peer}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints/synthetic"), help="8 GB, built once")
    parser.add_argument("--score-tokens", type=int, default=300)
    parser.add_argument("--codes", type=int, default=750)
    parser.add_argument("--steps", type=int, default=3, help=f"solver steps to run; scaled to {EVALUATIONS // 2}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", choices=["short", "long"], help="each takes about eight minutes on two cores")
    options = parser.parse_args()
    if missing := [name for name in ("diffsynth", "transformers", "pandas", "dashscope") if not find_spec(name)]:
        parser.error(f"{', '.join(missing)} not installed; see --help")

    hashing = in_fresh_process(prepare, options)
    print(f"Hashing the checkpoints, which is done once and remembered, took {hashing:.1f} s in this run.")
    results = {} if options.only == "long" else compare(options)
    results |= {} if options.only == "short" else long_song.compare(options)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
