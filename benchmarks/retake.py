"""What a retake of 10 s costs, beside making its song of 200 s, on full-size synthetic checkpoints in bfloat16.

    python benchmarks/retake.py [--layers 28] [--device cpu]

The song is scaled from samples, as in `long_song.py`, and pays for no loading and no files. The retake is the whole
command in a process of its own, with one step of the solver; the other steps are counted at that one's time. With
fewer `--layers`, for a slow machine, those left out are counted at the first one's time, and their loading is not.
On a CPU the times are the process's own, so that other work does not count. The last line of the output is JSON.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import long_song
import numpy as np
import sides
import synthetic
import torch
from long_song import SCORE_TOKENS, filler, first_evaluation, seconds_per_token
from sides import LYRICS, STYLE, in_fresh_process, load_ours, now, timed

from yue2 import SemanticResult, SongRequest, SongResult, SymbolicPlan, YuE2Config, YuE2Model, prompts
from yue2.cli import app
from yue2.model import Layer

CODES, EVALUATIONS, LAYERS = 5000, 64, YuE2Config.num_hidden_layers
START, END = 185, 195  # Seconds. A late span costs most, since all the codes before it are read.


def count_all_layers(options):
    """Make `now` run ahead by the time that the layers left out would take."""
    clock, forward, ahead = process_time if options.device == "cpu" else perf_counter, Layer.forward, 0

    def counted(layer, *args):
        nonlocal ahead
        result = timed(forward, seconds := [], options)(layer, *args)
        ahead += (LAYERS - options.layers) * seconds[0] * (layer.index == 0)
        return result

    Layer.forward, sides.perf_counter = counted, lambda: clock() + ahead


def make(options, folder):
    """The seconds of each stage. A song of that size, all noise, is left in `folder`."""
    count_all_layers(options)
    pipe, random = load_ours(options), np.random.default_rng(0)

    def plan(tokens):
        request, ids = SongRequest(STYLE, LYRICS), pipe.tokenizer.encode(filler(tokens))
        return SymbolicPlan(request, filler(tokens), ids, prompts.build_prefix(request, pipe.tokenizer, ids))

    semantic = SemanticResult(plan(SCORE_TOKENS), random.integers(32_768, size=CODES).tolist(), {}, False)
    audio, latents = (
        random.uniform(-0.5, 0.5, (pipe._models.vae_config.decoded_samples(CODES), 2)),
        random.random((CODES, 64)),
    )
    SongResult(audio.astype(np.float32), 48_000, semantic, latents, {}, pipe.weights, {}, "").save_artifacts(folder)
    score = partial(pipe.plan, STYLE, LYRICS + filler(SCORE_TOKENS // 2))
    codes = partial(pipe.generate_semantic, plan(SCORE_TOKENS + CODES // 2))
    return {
        "score": seconds_per_token(score, options) * SCORE_TOKENS,
        "codes": seconds_per_token(codes, options) * CODES,
        "flow": first_evaluation(partial(pipe.synthesize, semantic), pipe.model, "velocity", options)[1] * EVALUATIONS,
        "vae": long_song.decoding(pipe.decode, options) * CODES / long_song.CODES,
    }


def retake(options, folder):
    """The seconds of the flow, and of all else."""
    count_all_layers(options)
    YuE2Model.velocity = timed(YuE2Model.velocity, evaluations := [], options)
    (folder / "steps.json").write_text('{"ode_steps": 1}')
    arguments = ["retake", folder / "song", "--from", START, "--to", END, "--output", folder, "--quiet"]
    arguments += ["--model", options.checkpoints / "model", "--vae", options.checkpoints / "vae"]
    arguments += ["--config", folder / "steps.json", "--device", options.device]
    started = now(options)
    app(list(map(str, arguments)), standalone_mode=False)
    return {"flow": fmean(evaluations) * EVALUATIONS, "rest": now(options) - started - sum(evaluations)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, choices=range(2, LAYERS + 1), default=LAYERS, metavar="2…28")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.set_defaults(score_tokens=SCORE_TOKENS, codes=CODES, steps=EVALUATIONS // 2)
    options = parser.parse_args()
    options.checkpoints = Path("checkpoints/synthetic" + f"-{options.layers}" * (options.layers < LAYERS))
    in_fresh_process(synthetic.build, options.checkpoints, options.layers)
    with TemporaryDirectory() as name:
        seconds = {"song": in_fresh_process(make, options, Path(name, "song"))}
        seconds["retake"] = in_fresh_process(retake, options, Path(name))
    totals = {what: sum(stages.values()) for what, stages in seconds.items()}
    for what, stages in seconds.items():
        print(f"{what:8}{totals[what]:8.0f} s  ({', '.join(f'{stage} {x:.0f}' for stage, x in stages.items())})")
    print(json.dumps({"retake_share": totals["retake"] / totals["song"], "seconds": seconds}))
