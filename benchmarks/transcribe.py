"""Time MERT2 and SheetSage2 on full-size synthetic weights, beside the same network run as the official code runs it.

    pip install transformers && python benchmarks/transcribe.py

The baseline is float32. Its encoder is ours with stock linear layers and stock attention. Its decoder is transformers'
BART decoder, as the official one is, with the whole head and a fresh grammar mask for each token. Synthetic weights
give meaningless tokens, so both sides sample each token and are then forced to that of a synthetic song. Each side
runs in a fresh process. The last line of the output is JSON.
"""

import argparse
import json
import resource
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import numpy as np
import torch
from sides import in_fresh_process

from sheetsage2 import DEFAULT_PROMPTS, SheetSage2, SheetSage2Config, Transcription, grammar
from sheetsage2.window_decoder import WindowDecoder
from sheetsage2.windows import Stitcher
from yue2_base.inference.sampler import sample_token

CHECKPOINT_DIRECTORY = Path("checkpoints/synthetic/sheetsage2")
RECORDING = CHECKPOINT_DIRECTORY.with_name("noise.flac")
STAGES = ("clip", "window", "tokens", "transcription")


def build_model():
    torch.manual_seed(0)
    if not (CHECKPOINT_DIRECTORY / "weights_manifest.json").exists():
        SheetSage2(SheetSage2Config()).save_pretrained(CHECKPOINT_DIRECTORY)


def build():
    from yue2_base.audio import write_audio

    build_model()
    if not RECORDING.exists():
        write_audio(RECORDING, np.random.default_rng(0).uniform(-0.3, 0.3, (2, 300 * 44_100)), 44_100)


def made_up_song(ids, count):
    """`count` tokens that fill 300 s: on each beat a time and a position, and two notes."""
    tokens, beats = ids.prompt(DEFAULT_PROMPTS), count // 8
    tokens += [ids.shift[0], ids.time[0], ids.meter[20], ids.position[0], ids.key[0]]
    for beat in range(1, beats):
        tokens += [ids.shift[2], ids.pitch[60 + beat % 12], ids.duration[1], ids.shift[2]]
        tokens += [ids.time[beat * 29_900 // beats], ids.position[beat % 4 * 2], ids.pitch[64], ids.duration[1]]
    return [*tokens, ids.eos]


def load_model(dtype, decoder_only):
    """With `decoder_only`, the encoder's output is noise."""
    deferred = ["encoder"] if decoder_only else []
    model = SheetSage2.from_pretrained(CHECKPOINT_DIRECTORY, dtype=dtype, device="cpu", defer=deferred)
    if decoder_only:
        model.encode = lambda *_, **__: torch.randn(1, model.config.window_frames, model.config.hidden_size)
    return model


def time_clip(model):
    clip, seconds = torch.randn(1, 30 * 24_000, device=next(model.parameters()).device) / 10, []
    for _ in range(2):
        start_time = perf_counter()
        model.encoder(clip).last_hidden_state.cpu()
        seconds.append(perf_counter() - start_time)
    return min(seconds)


def get_peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


@torch.inference_mode()
def time_ours(dtype, count, decoder_only):
    model, timestamps = load_model(dtype, decoder_only), {}
    ids, decode_window = model.config.vocabulary, WindowDecoder.decode_window
    song = made_up_song(ids, count)
    prompt_length = song.index(ids.out) + 1

    def sample_forced_token(group, *arguments):
        sample_token(group, *arguments)
        return song[prompt_length + len(group.output_ids)]

    def decode_timed_window(*arguments, **options):
        timestamps["encoded"] = perf_counter()
        return decode_window(*arguments, **options)

    def record_progress(report):
        timestamps[report["stage"]] = perf_counter()

    clip, start_time = None if decoder_only else time_clip(model), perf_counter()
    with (
        patch("yue2_base.inference.eager_runner.sample_token", sample_forced_token),
        patch.object(WindowDecoder, "decode_window", decode_timed_window),
    ):
        result = model.transcribe(RECORDING, progress=record_progress)
    assert result["tokens"] == [song]
    window = timestamps["encoded"] - timestamps["encoding"]
    tokens = timestamps["window_complete"] - timestamps["encoded"]
    return dict(zip(STAGES, (clip, window, tokens, perf_counter() - start_time), strict=True)) | {
        "peak_gib": get_peak_gib()
    }


def build_bart_decoder(model):
    from transformers.models.bart.modeling_bart import BartConfig, BartDecoder

    config = model.config
    sizes = {
        "d_model": config.hidden_size,
        "decoder_ffn_dim": config.intermediate_size,
        "vocab_size": config.vocabulary.size,
    }
    sizes |= {"decoder_layers": config.decoder_layers, "decoder_attention_heads": config.num_attention_heads}
    decoder = BartDecoder(
        BartConfig(**sizes, max_position_embeddings=config.max_output_seq_len, attn_implementation="sdpa")
    )
    decoder.load_state_dict(model.decoder.state_dict() | {"embed_tokens.weight": model.token_embedding.weight})
    return decoder.eval()


def decode_baseline(model, decoder, memory, song):
    ids = model.config.vocabulary
    cache, cached_length = None, 0
    for length in range(song.index(ids.out) + 1, len(song)):
        tokens = torch.tensor([song[cached_length:length]])
        step = decoder(tokens, encoder_hidden_states=memory, past_key_values=cache, use_cache=True)
        logits = torch.nn.functional.linear(step.last_hidden_state, model.token_embedding.weight)[0, -1]
        allowed = torch.zeros(ids.size, dtype=torch.bool)
        for block in grammar.get_allowed_blocks(ids, song[:length]):
            allowed[block.start : block.stop] = True
        logits.masked_fill(~allowed, -torch.inf).argmax().item()
        cache, cached_length = step.past_key_values, length


@torch.inference_mode()
def time_baseline(count, decoder_only):
    from mert2 import Recording

    model = load_model("float32", decoder_only)
    ids, decoder = model.config.vocabulary, build_bart_decoder(model)
    song = made_up_song(ids, count)
    with (
        patch("yue2_base.layers.supports_onednn_matmul", lambda _: False),
        patch("yue2_base.kernels.cpu_attention.supports_onednn_matmul", lambda _: False),
        patch("mert2.network.apply_in_row_chunks", lambda f, x: f(x)),
    ):
        clip, start_time = None if decoder_only else time_clip(model), perf_counter()
        with Recording(RECORDING, model.config.backbone_config) as recording:
            audio, read = recording.read(0, recording.samples), perf_counter()
        memory, encoded = model.encode(audio[None]), perf_counter()
    decode_baseline(model, decoder, memory, song)
    decoded, stitcher = perf_counter(), Stitcher(ids, recording.seconds, DEFAULT_PROMPTS, len(song))
    stitcher.accept(song)
    assert Transcription.from_windows(stitcher).score
    seconds = clip, encoded - read, decoded - encoded, perf_counter() - start_time
    return dict(zip(STAGES, seconds, strict=True)) | {"peak_gib": get_peak_gib()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=3000)
    parser.add_argument("--decoder-only", action="store_true", help="skip the encoder, which takes minutes")
    options = parser.parse_args()
    arguments = options.tokens, options.decoder_only
    in_fresh_process(build)
    results = {"bfloat16": in_fresh_process(time_ours, "bfloat16", *arguments)}
    results |= {
        "baseline": in_fresh_process(time_baseline, *arguments),
        "float32": in_fresh_process(time_ours, "float32", *arguments),
    }
    print(f"{'':14}{'baseline':>10}{'float32':>18}{'bfloat16':>18}")
    for stage in ["tokens"] if options.decoder_only else STAGES:
        baseline = results["baseline"][stage]
        ours = [
            f"{results[side][stage]:10.1f} s {baseline / results[side][stage]:4.1f}×"
            for side in ("float32", "bfloat16")
        ]
        print(f"{stage:14}{baseline:8.1f} s{''.join(ours)}")
    print("peak GiB", *(f"{results[side]['peak_gib']:15.1f}" for side in ("baseline", "float32", "bfloat16")))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
