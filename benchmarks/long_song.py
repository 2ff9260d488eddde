"""A full-length song, from samples of each stage at its real length. `generate.py` runs this.

A token's cost grows evenly with the context, so each phase is sampled at its middle. Prefills are counted only for
the flow, where the peer repeats one and we do not.
"""

from contextlib import suppress
from functools import partial
from statistics import median

import numpy as np
import torch
from sides import LYRICS, STYLE, exactly, in_fresh_process, load_ours, load_peer, now, timed

SCORE_TOKENS, CODES = 2000, 5375
SAMPLED_TOKENS, SAMPLED_FRAMES = 16, 500
GUIDANCE = 1.5
MIDDLE_OF_SCORE, MIDDLE_OF_CODES = SCORE_TOKENS // 2, SCORE_TOKENS + CODES // 2


class Enough(Exception):
    pass


def filler(tokens):
    return "1" * tokens  # Each digit is a token.


def seconds_per_token(call, options):
    times = []

    def on_token(*_):
        times.append(now(options))
        if len(times) > SAMPLED_TOKENS:
            raise Enough

    with suppress(Enough):
        call(on_token=on_token)
    return median(np.diff(times))


def first_evaluation(call, owner, name, options):
    """Seconds from the call to the first velocity, and those of one velocity."""
    seconds, start_time, compute_velocity = [], now(options), getattr(owner, name)

    def time_and_stop(*args, **kwargs):
        for _ in range(get_repeat_count(options)):
            timed(compute_velocity, seconds, options)(*args, **kwargs)
        raise Enough

    setattr(owner, name, time_and_stop)
    with suppress(Enough):
        call()
    return now(options) - start_time - sum(seconds), min(seconds)


def get_repeat_count(options):
    """A GPU's first call of each shape selects its kernels."""
    return 3 if options.device == "cuda" else 1


def decoding(decode, options):
    seconds = []
    with torch.inference_mode():
        frame_count = CODES if options.device == "cuda" else SAMPLED_FRAMES
        for _ in range(get_repeat_count(options)):
            timed(decode, seconds, options)(torch.randn(1, 64, frame_count, device=options.device))
    return min(seconds) * CODES / frame_count


def sample_ours(options, preset, evaluation=None):
    from yue2 import SemanticResult, SongRequest, SymbolicPlan, prompts

    pipe = load_ours(options, preset)

    def plan(tokens, guidance=1):
        request, ids = SongRequest(STYLE, LYRICS, cfg_scale=guidance), pipe.tokenizer.encode(filler(tokens))
        return SymbolicPlan(request, filler(tokens), ids, prompts.build_prefix(request, pipe.tokenizer, ids))

    calls = {
        "score": partial(pipe.plan, STYLE, LYRICS + filler(MIDDLE_OF_SCORE)),
        "codes": partial(pipe.generate_semantic, plan(MIDDLE_OF_CODES)),
        "guided": partial(pipe.generate_semantic, plan(MIDDLE_OF_CODES, GUIDANCE)),
    }
    sample = {name: seconds_per_token(call, options) for name, call in calls.items()}
    if evaluation is None:
        semantic = SemanticResult(plan(SCORE_TOKENS), [0] * CODES, {}, False)
        _, evaluation = first_evaluation(partial(pipe.synthesize, semantic), pipe.model, "compute_velocity", options)
    return sample | {"prefill": 0, "evaluation": evaluation, "vae": decoding(pipe.decode, options)}


def sample_peer(options):
    pipe = load_peer(options)
    pipe.generation_config = {"abc": exactly(SCORE_TOKENS), "semantic": exactly(CODES)}
    calls = {
        "score": partial(pipe, STYLE, LYRICS + filler(MIDDLE_OF_SCORE)),
        "codes": partial(pipe, STYLE, LYRICS, abc=filler(MIDDLE_OF_CODES)),
        "guided": partial(pipe, STYLE, LYRICS, abc=filler(MIDDLE_OF_CODES), cfg_scale=GUIDANCE),
    }
    sample = {name: seconds_per_token(call, options) for name, call in calls.items()}
    (writer,) = (unit for unit in pipe.units if "Semantic" in type(unit).__name__)
    writer.process = lambda *_, **__: {"semantic_tokens": [0] * CODES}
    song = partial(pipe, STYLE, LYRICS, abc=filler(SCORE_TOKENS))
    prefill, evaluation = first_evaluation(song, pipe, "model_fn", options)
    return sample | {"prefill": prefill, "evaluation": evaluation, "vae": decoding(pipe.vae.decode_tiled, options)}


def scaled(sample, evaluations):
    stages = {
        "score": sample["score"] * SCORE_TOKENS,
        "codes": sample["codes"] * CODES,
        "flow": sample["prefill"] + sample["evaluation"] * evaluations,
        "vae": sample["vae"],
    }
    total = sum(stages.values())
    return stages | {"total": total, "guided": total + (sample["guided"] - sample["codes"]) * CODES}


def compare(options):
    sample = in_fresh_process(sample_ours, options, "exact")
    exact = scaled(sample, 64)
    fast = scaled(in_fresh_process(sample_ours, options, "fast", sample["evaluation"]), 33)  # The same acoustic expert.
    peer = scaled(in_fresh_process(sample_peer, options), 64)
    print(f"{'long song':10}{'DiffSynth':>12}{'exact':>12}{'ratio':>8}{'fast':>12}{'ratio':>8}")
    for stage, theirs in peer.items():
        ours = "".join(f"{side[stage]:10.0f} s{theirs / side[stage]:7.2f}×" for side in (exact, fast))
        print(f"{stage:10}{theirs:10.0f} s{ours}")
    return {
        "long_speedup": peer["total"] / exact["total"],
        "fast_speedup": peer["total"] / fast["total"],
        "long_seconds": {"peer": peer, "exact": exact, "fast": fast},
    }
