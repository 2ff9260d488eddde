"""What batching gains, and what each approximation gains and loses against `exact`, on full-size synthetic weights.

    python benchmarks/tradeoffs.py

Errors on synthetic weights show the size of the rounding and of the solver's error. They say nothing about how a song
sounds.
"""

import json
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import synthetic
import torch
from sides import LYRICS, STYLE, exactly, in_fresh_process

from yue2 import GenerationConfig, SemanticResult, SongRequest, YuE2Pipeline, create_job
from yue2.inference.job import GenerationState
from yue2.inference.request_context import RequestContext
from yue2.inference.token_decoder import Phase
from yue2.protocol import get_preset
from yue2_base.inference.model_runner import Prefill
from yue2_base.inference.sequence import SamplingParams, SequenceGroup

CHECKPOINT_DIRECTORY = Path("checkpoints/synthetic")
TOKENS, FRAMES, VAE_FRAMES = 48, 50, 250
STREAM_FRAMES, STREAM_STEPS = 750, 4


def load_pipeline(**options):
    return YuE2Pipeline.from_pretrained(
        CHECKPOINT_DIRECTORY / "model", vae=CHECKPOINT_DIRECTORY / "vae", device="cpu", progress=False, **options
    )


def time_call(function, *args):
    start_time = perf_counter()
    return function(*args), perf_counter() - start_time


def measure_tokens_per_second(pipe, song_count):
    """Of the codes, from the first step on."""
    sampling, times = pipe.generation_config.semantic.with_overrides(exactly(TOKENS)), []
    plans = [pipe.plan(request=SongRequest(STYLE, LYRICS, "off", seed, cfg_scale=1)) for seed in range(song_count)]
    contexts = [RequestContext(on_token=lambda *_: times.append(perf_counter())) for _ in plans]
    tasks = [
        pipe._engine.generate_codes(plan, sampling, context) for plan, context in zip(plans, contexts, strict=True)
    ]
    list(pipe._engine.run_batch(tasks, song_count))
    return song_count * (TOKENS - 1) / (times[-1] - times[song_count - 1])


@torch.inference_mode()
def compute_forced_log_probabilities(pipe, semantic):
    """(codes, columns): the distribution after each of the codes of `semantic`, by single decode steps."""
    runner, code_ids = pipe._models.runner, pipe._models.model_config.vocabulary.codes
    params, rows = SamplingParams(end_id=0, max_tokens=len(semantic.tokens)), []
    with runner.cache.open_sequence() as sequence:
        prefill = Prefill(sequence, semantic.plan.prefix)
        while not runner.prefill_chunk(prefill):
            pass
        runner.cache.reserve(sequence, len(semantic.tokens))
        for code in semantic.tokens:
            ((logits, _),) = runner.compute_logits([SequenceGroup([sequence], [code_ids[code]], params, Phase.CODES)])
            sequence.token_ids.append(code_ids[code])
            rows.append(logits)
    return torch.cat(rows).float().log_softmax(-1)


def compute_relative_error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def compute_snr_db(actual, expected):
    return -20 * float(np.log10(compute_relative_error(actual, expected)))


def measure_streaming(pipe):
    """Against the whole song's flow with the same codes, noise and solver. It has few steps, to save an hour."""
    generation = GenerationConfig(semantic=exactly(STREAM_FRAMES), ode_steps=STREAM_STEPS)
    request, pipe.generation_config = SongRequest(STYLE, LYRICS, "off", cfg_scale=1), generation
    song, seconds = time_call(partial(pipe, **request.to_dict()))
    start_time, stage_times, context = perf_counter(), {}, RequestContext()
    context.cancelled = lambda: (
        not stage_times.setdefault(context.progress.stage, perf_counter())
    )  # Polled at each step.
    job = create_job(request, generation, streamed=True)
    streamed = pipe._engine.run(pipe._engine.generate_song(job, GenerationState(), context))
    first_seconds = stage_times["audio"] - start_time
    errors = {
        "latent_error": compute_relative_error(streamed.latents, song.latents),
        "snr_db": compute_snr_db(streamed.audio, song.audio),
    }
    return {"speedup": seconds / first_seconds} | errors


def main():
    in_fresh_process(synthetic.build, CHECKPOINT_DIRECTORY)
    exact, fast, rng = load_pipeline(), load_pipeline(preset="fast"), np.random.default_rng(0)
    semantic = SemanticResult(
        exact.plan(STYLE, LYRICS, cot="off"), rng.integers(32768, size=FRAMES).tolist(), {}, False
    )
    results = {}

    # The best of two interleaved repetitions, since memory bandwidth varies.
    repetitions = [[measure_tokens_per_second(*case) for case in ((exact, 1), (exact, 8), (fast, 1))] for _ in range(2)]
    one, eight, int8 = np.max(repetitions, axis=0)
    expected, quantized = (compute_forced_log_probabilities(pipe, semantic) for pipe in (exact, fast))
    results["batch of eight"] = {"speedup": eight / one, "tokens_per_second": eight}
    results["int8"] = {
        "speedup": int8 / one,
        "logit_kl": float((expected.exp() * (expected - quantized)).sum(-1).mean()),
    }

    latents = rng.standard_normal((VAE_FRAMES, 64), np.float32)
    for pipe in (exact, fast):
        pipe.decode(latents[:10])
    (audio, seconds), (half, half_seconds) = (time_call(pipe.decode, latents) for pipe in (exact, fast))
    results["half VAE"] = {"speedup": seconds / half_seconds, "snr_db": compute_snr_db(half, audio)}
    fast.close()

    _ = exact.model
    latents, seconds = time_call(exact.synthesize, semantic)
    for name in ("fast", "draft"):
        exact.generation_config = get_preset(name).apply_solver_defaults(GenerationConfig())
        solved, solver_seconds = time_call(exact.synthesize, semantic)
        results[f"{name} solver"] = {
            "speedup": seconds / solver_seconds,
            "latent_error": compute_relative_error(solved, latents),
        }

    results["streaming"] = measure_streaming(exact)

    for name, figures in results.items():
        print(f"{name:16}", ", ".join(f"{key} {value:.3g}" for key, value in figures.items()))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
