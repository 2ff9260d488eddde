"""Songs, transcription and features on a CUDA GPU, at full size on synthetic weights, beside DiffSynth.

    pip install -e ".[test]" pandas && pip install --no-deps diffsynth==2.1.12
    python benchmarks/gpu.py [--only songs peer …] [--presets exact]

Each part runs in a fresh process and prints lines of JSON; one that fails does not stop the others. Triton starts
with an empty cache, so `first_song` pays for all compilation, and the first song of `songs` for loading the cache.
"""

import argparse
import json
import os
import subprocess
import sys
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

import long_song
import synthetic
import torch
from sides import LYRICS, STYLE, exactly, in_fresh_process, load_ours, now

GUIDANCE = 1.5
PROMPT_TOKENS = 300  # Of STYLE and LYRICS, and a little more.
TRANSCRIPTION_TOKENS = 3000


def report(name, **figures):
    rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in figures.items()}
    print(json.dumps({name: rounded}), file=sys.__stdout__, flush=True)


def get_peak_gib():
    return torch.cuda.max_memory_reserved() / 2**30 if torch.cuda.is_available() else None


def measure_seconds(function, options):
    start_time = now(options)
    function()
    return now(options) - start_time


def summarize_timing(timing):
    return {
        "seconds": timing["e2e_seconds"],
        "score": timing["abc"]["seconds"],
        "codes": timing["semantic"]["seconds"],
        "flow": timing["nar_seconds"],
        "vae": timing["vae_seconds"],
        "code_tokens_per_second": timing["semantic"]["output_tps"],
        "execution": timing["semantic"]["execution"],
    }


def measure_first_song(options, preset):
    report(f"{preset} first song ever", **summarize_timing(load_ours(options, preset)(STYLE, LYRICS).timing))


def measure_songs(options, preset):
    from yue2 import SongRequest

    pipe = load_ours(options, preset)
    for name in ("first song", "warm song"):
        report(f"{preset} {name}", **summarize_timing(pipe(STYLE, LYRICS).timing), peak_gib=get_peak_gib())

    short = {"abc_sampling": exactly(8), "semantic_sampling": exactly(8)}
    pipe(STYLE, LYRICS, cfg_scale=GUIDANCE, **short)
    report(f"{preset} guided song", **summarize_timing(pipe(STYLE, LYRICS, cfg_scale=GUIDANCE).timing))

    # The prompt stands in for the score, so that the context has its real length.
    lyrics, token_times = LYRICS + long_song.filler(options.score_tokens), {}
    for name in ("first stream", "warm stream"):
        next(
            pipe.stream(
                STYLE,
                lyrics,
                abc_sampling=exactly(1),
                on_token=lambda phase, _: token_times.update({phase: perf_counter()}),
            )
        )
        report(f"{preset} {name}", seconds_from_score_to_audio=now(options) - token_times["abc"])

    if options.batch_size:
        requests = [SongRequest(STYLE, f"{LYRICS}{index}", seed=index) for index in range(options.batch_size)]
        pipe.batch(requests, batch_size=len(requests), **short)
        seconds = measure_seconds(partial(pipe.batch, requests, batch_size=len(requests)), options)
        songs_per_hour = 3600 * len(requests) / seconds
        report(f"{preset} batch", size=len(requests), songs_per_hour=songs_per_hour, peak_gib=get_peak_gib())


def measure_smallest_budget(options, preset):
    from yue2 import GenerationConfig, YuE2Pipeline
    from yue2.inference.memory import GIB, SongSize

    generation = GenerationConfig(exactly(options.score_tokens), exactly(options.codes), options.steps)
    settings = {"vae": options.checkpoints / "vae", "device": options.device, "preset": preset, "progress": False}
    load = partial(
        YuE2Pipeline.from_pretrained, options.checkpoints / "model", generation_config=generation, **settings
    )
    size = SongSize(PROMPT_TOKENS + options.score_tokens, options.codes)
    budget_gib = load()._models.memory.estimate_song_bytes(size) / GIB
    # A request is checked as if its prompt were long; this one's length is known.
    with patch("yue2.inference.memory.MAX_PROMPT_TOKENS", PROMPT_TOKENS):
        timing = load(memory_budget_gib=budget_gib)(STYLE, LYRICS).timing
    report(f"{preset} smallest budget", budget_gib=budget_gib, peak_gib=get_peak_gib(), **summarize_timing(timing))


def list_model_arguments(options, preset, directory):
    config = {"abc": exactly(options.score_tokens), "semantic": exactly(options.codes), "ode_steps": options.steps}
    Path(directory, "config.json").write_text(json.dumps(config))
    arguments = ["--model", options.checkpoints / "model", "--vae", options.checkpoints / "vae", "--preset", preset]
    return [*arguments, "--config", Path(directory, "config.json"), "--device", options.device, "--quiet"]


def measure_command(options, preset):
    with TemporaryDirectory() as directory:
        command = [sys.executable, "-c", "from yue2.cli import main; main()", "generate", "--output", directory]
        command += ["--style", STYLE, "--lyrics", LYRICS, *list_model_arguments(options, preset, directory)]
        seconds = measure_seconds(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL), options)
        timing = json.loads(Path(directory, "song/result.json").read_text())["timing"]
    load_seconds = sum(timing["load"].values())
    report(f"{preset} command", start_to_exit=seconds, weight_loading=load_seconds, **summarize_timing(timing))


def measure_studio(options, preset):
    from studio import run_client, serve_studio

    with TemporaryDirectory() as directory:
        with serve_studio(directory, list_model_arguments(options, preset, directory)) as address:
            request = {"style": STYLE, "lyrics": LYRICS}
            run_client(address, [request | {"id": "first"}])
            seconds = measure_seconds(partial(run_client, address, [request | {"id": "warm"}]), options)
        timing = json.loads(Path(directory, "warm/result.json").read_text())["timing"]
    report(f"{preset} studio", submit_to_done=seconds, **summarize_timing(timing))


def measure_peer(options):
    """From samples of each stage at its real length, as for the long song on a CPU."""
    sample = long_song.sample_peer(options)
    report("DiffSynth", **long_song.scaled(sample, 64), code_tokens_per_second=1 / sample["codes"])


@torch.inference_mode()
def measure_transcription(options):
    """Synthetic weights write nonsense, so a made-up song of the same length replaces the decoded tokens."""
    import transcribe

    from sheetsage2 import SheetSage2, window_decoder

    transcribe.build_model()
    create_params, decode_window = window_decoder.SamplingParams, window_decoder.WindowDecoder.decode_window

    def create_fixed_length_params(**params):
        return replace(create_params(**params), **exactly(TRANSCRIPTION_TOKENS), stop_ids=range(0))

    def decode_and_replace(decoder, *arguments):
        yield from decode_window(decoder, *arguments)
        return transcribe.made_up_song(decoder.config.vocabulary, TRANSCRIPTION_TOKENS)

    audio = torch.rand(300 * 24_000) - 0.5
    for dtype in ("bfloat16", "float32"):
        model, stage_times = (
            SheetSage2.from_pretrained(transcribe.CHECKPOINT_DIRECTORY, dtype=dtype, device=options.device),
            {},
        )
        run = partial(model.transcribe, audio, sampling_rate=24_000)
        with (
            patch.object(window_decoder, "SamplingParams", create_fixed_length_params),
            patch.object(window_decoder.WindowDecoder, "decode_window", decode_and_replace),
        ):
            first_seconds = measure_seconds(partial(run, progress=False), options)
            seconds = measure_seconds(partial(run, progress=partial(record_stage_time, stage_times)), options)
        stages = {f"until_{name}": time - stage_times["audio"] for name, time in stage_times.items()}
        report(f"SheetSage2 {dtype}", first=first_seconds, seconds=seconds, peak_gib=get_peak_gib(), **stages)
        embed = partial(model.encoder, torch.randn(16, 30 * 24_000, device=options.device) / 10)
        seconds = min(measure_seconds(embed, options) for _ in range(3))
        report(f"MERT2 {dtype}", audio_seconds_per_second=16 * 30 / seconds)
        del model, run, embed
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def record_stage_time(stage_times, progress):
    stage_times.setdefault(progress["stage"], perf_counter())


PRESET_PARTS = {
    "first_song": measure_first_song,
    "songs": measure_songs,
    "budget": measure_smallest_budget,
    "command": measure_command,
    "studio": measure_studio,
}
OTHER_PARTS = {"peer": measure_peer, "transcription": measure_transcription}


def main():
    names = [*PRESET_PARTS, *OTHER_PARTS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--presets", nargs="+", default=["exact", "fast"])
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints/synthetic"), help="8 GB, built once")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    sizes = {"score-tokens": long_song.SCORE_TOKENS, "codes": long_song.CODES, "steps": 32, "batch-size": 16}
    for name, size in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    options, has_failed = parser.parse_args(), False
    print(torch.cuda.get_device_name() if options.device == "cuda" else "CPU", "with torch", torch.__version__)
    if not (options.checkpoints / "model/qwen.tiktoken").exists():
        in_fresh_process(synthetic.build, options.checkpoints)
    calls = [
        (PRESET_PARTS[name], preset) for preset in options.presets for name in options.only if name in PRESET_PARTS
    ]
    calls += [(OTHER_PARTS[name],) for name in options.only if name in OTHER_PARTS]
    with TemporaryDirectory() as triton_cache:
        if "first_song" in options.only:
            os.environ["TRITON_CACHE_DIR"] = triton_cache
        for measure, *arguments in calls:
            try:
                in_fresh_process(measure, options, *arguments)
            except Exception:
                traceback.print_exc()
                has_failed = True
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
