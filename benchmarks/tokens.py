"""Token speed beside llama.cpp, for which the token expert is a Qwen3 model, and beside the memory bandwidth.

    pip install gguf && python benchmarks/tokens.py --llama DIRECTORY_WITH_LLAMA_BENCH

Both sides read the same weights, and only the codes' rows of the head. Our time includes sampling; llama-bench's does
not. Our KV cache is filled with noise. llama-bench prefills its own, which takes minutes at long contexts; `--layers`
shortens that.
"""

import argparse
import json
import subprocess
from pathlib import Path
from statistics import median
from time import perf_counter

import gguf
import synthetic
import torch
from sides import in_fresh_process

from yue2 import GenerationConfig, SongRequest, YuE2Config, YuE2Model, YuE2Pipeline
from yue2.inference.token_decoder import Phase, build_sampling_params
from yue2_base.checkpoints import Checkpoint
from yue2_base.inference.sequence import SequenceGroup

LLAMA_FORMATS = {"exact": "BF16", "fast": "Q8_0"}
TOKEN_COUNT, REPETITION_COUNT = 16, 3
GGUF_NAMES = {
    "attention_norm": "attn_norm",
    "attention.q_proj": "attn_q",
    "attention.k_proj": "attn_k",
    "attention.v_proj": "attn_v",
    "attention.o_proj": "attn_output",
    "attention.q_norm": "attn_q_norm",
    "attention.k_norm": "attn_k_norm",
    "mlp_norm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def write_gguf(directory, path):
    model = YuE2Model.from_pretrained(directory / "model", dtype="bfloat16", defer=["acoustic_expert"])
    config, head = model.config, model.code_head.weight
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(len(head))
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    tensors = {"token_embd": model.token_embedding.weight[-len(head) :], "output_norm": model.norm.weight}
    for index, layer in enumerate(model.token_expert.layers):
        for name, gguf_name in GGUF_NAMES.items():
            tensors[f"blk.{index}.{gguf_name}"] = layer.get_submodule(name).weight
    for name, tensor in (tensors | {"output": head}).items():
        if tensor.ndim == 1:
            writer.add_tensor(f"{name}.weight", tensor.detach().float().numpy())
        else:
            stored = tensor.detach().view(torch.uint8).numpy()
            writer.add_tensor(f"{name}.weight", stored, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def create_gguf_files(llama, directory):
    paths = {preset: directory / f"tokens-{name}.gguf" for preset, name in LLAMA_FORMATS.items()}
    if not paths["fast"].exists():
        in_fresh_process(write_gguf, directory, paths["exact"])
        subprocess.run([llama / "llama-quantize", *paths.values(), "Q8_0"], check=True, capture_output=True)
    return paths


def measure_llama_speeds(options, path, context_length):
    """Median tokens per second for each flash attention setting."""
    command = [
        options.llama / "llama-bench",
        "-m",
        path,
        "-p",
        0,
        "-n",
        TOKEN_COUNT,
        "-d",
        context_length,
        "-o",
        "json",
    ]
    command += ["-r", 2 * REPETITION_COUNT, "-t", torch.get_num_threads(), "-fa", options.flash_attention]
    runs = json.loads(subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout)
    return [median(run["samples_ts"]) for run in runs]


@torch.inference_mode()
def measure_our_speeds(models, context_length):
    """Tokens per second in each repetition, after one step that may compile."""
    runner, layout, speeds = models.runner, models.runner.cache.layout, []
    params = build_sampling_params(models.model_config, Phase.CODES, GenerationConfig().semantic, SongRequest("", ""))
    keys, values = torch.randn(2, context_length, layout.kv_head_count, layout.head_dim, dtype=layout.dtype)
    with runner.cache.open_sequence() as sequence:
        runner.cache.reserve(sequence, context_length + TOKEN_COUNT)
        for layer_index in range(layout.layer_count):
            runner.cache.write(sequence, layer_index, keys, values)
        sequence.token_ids = [0] * context_length
        group = SequenceGroup([sequence], [0], params, Phase.CODES)
        for token_count in [1] + [TOKEN_COUNT] * REPETITION_COUNT:
            runner.cache.truncate(sequence, context_length)
            start_time = perf_counter()
            for _ in range(token_count):
                assert runner.decode([group], 1) == [None]
            speeds.append(token_count / (perf_counter() - start_time))
    return speeds[1:]


def count_bytes_per_token(models, context_length):
    """The weights, keys and values that one step reads."""
    model = YuE2Model.outline(Checkpoint(models.model_dir))
    weights = [*model.token_expert.parameters(), model.code_head.weight]
    weight_bytes = sum(weight.numel() for weight in weights) * (1 if models.preset.int8 else 2)
    return weight_bytes + models.runner.cache.layout.bytes_per_token * context_length


def measure_memory_bandwidth():
    """Bytes per second of the fastest sum over 2 GiB."""
    memory, durations = torch.ones(2**29), []
    for _ in range(10):
        start_time = perf_counter()
        memory.sum()
        durations.append(perf_counter() - start_time)
    return memory.nbytes / min(durations)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama", type=Path, required=True, help="the directory of llama-bench and llama-quantize")
    parser.add_argument("--contexts", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--flash-attention", default="0,1", help="llama.cpp's settings to try; the fastest counts")
    parser.add_argument("--layers", type=int, default=YuE2Config.num_hidden_layers)
    options = parser.parse_args()
    suffix = "" if options.layers == YuE2Config.num_hidden_layers else f"-{options.layers}-layers"
    directory = Path(f"checkpoints/synthetic{suffix}")
    in_fresh_process(synthetic.build, directory, options.layers)
    rows, bandwidth = [], measure_memory_bandwidth()
    print(f"preset  context  llama.cpp   ours  ratio  of {bandwidth / 1e9:.0f} GB/s")
    for preset, path in create_gguf_files(options.llama, directory).items():
        pipe = YuE2Pipeline(directory / "model", directory / "vae", device="cpu", preset=preset, progress=False)
        models = pipe._models
        for context_length in options.contexts:
            # Before and after llama.cpp, because the memory bandwidth varies.
            speeds = measure_our_speeds(models, context_length)
            llama_speeds = measure_llama_speeds(options, path, context_length)
            speed, llama_speed = median(speeds + measure_our_speeds(models, context_length)), max(llama_speeds)
            utilization = speed * count_bytes_per_token(models, context_length) / bandwidth
            figures = f"{llama_speed:10.1f} {speed:6.1f} {speed / llama_speed:6.2f}  {utilization:.0%}"
            print(f"{preset:6} {context_length:8} {figures}  {models.runner.execution_mode}", flush=True)
            rows.append({"preset": preset, "context": context_length, "llama.cpp": llama_speeds, "ours": speed})
    print(json.dumps({"tokens_per_second": rows, "memory_bandwidth": bandwidth}))


if __name__ == "__main__":
    main()
