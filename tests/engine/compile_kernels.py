"""Compile Triton kernels for a GPU that is not present, as their wrappers would launch them.

`python -m tests.engine.compile_kernels 90 bfloat16 [SHARD_INDEX SHARD_COUNT]` prints the resource usage of the released
models' kernels as JSON.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from oobleck_vae.triton_snake import apply_snake
from sheetsage2 import SheetSage2Config
from sheetsage2.network import Decoder
from yue2 import YuE2Config
from yue2.model import Layer
from yue2_base.inference.batch_sampler import MAX_CANDIDATES
from yue2_base.inference.decode_batch import DecodeBatch, PagedDecodeContext
from yue2_base.inference.decoder import CacheLayout
from yue2_base.inference.paged_kv_cache import PagedKVCache
from yue2_base.kernels.triton_operators import TritonOperators
from yue2_base.layers import FusableProjections, Int8Linear, Linear
from yue2_base.operators import HeadEncoding, HeadLayout, RMSNorm, RotaryEmbedding

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
ROW_COUNTS = (1, 2, 4, 8)  # Larger batches launch the variants of the last.


@contextmanager
def compile_instead_of_launching(capability, shard_index=0, shard_count=1):
    """Yields the list of compiled kernels, which grows with each launch.

    Every shard compiles the first variant of each kernel. The other variants are divided among the shards.
    """
    compiled_kernels, run = [], JITFunction.run
    variants, launch_indices = defaultdict(set), count()
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps one cache of kernels for each device.
        get_current_stream=lambda _: 0,
    )

    def compile_kernel(kernel, *args, **kwargs):
        variant = tuple(getattr(arg, "dtype", None) if isinstance(arg, torch.Tensor | tuple) else arg for arg in args)
        is_in_shard, known_variants = next(launch_indices) % shard_count == shard_index, variants[kernel.__name__]
        if not known_variants or (is_in_shard and variant not in known_variants):
            compiled_kernels.append(run(kernel, *args, **kwargs | {"warmup": True}))
        known_variants.add(variant)

    with patch.object(triton.runtime.driver, "_active", driver), patch.object(JITFunction, "run", compile_kernel):
        yield compiled_kernels


def get_resource_usage(kernel):
    """Registers for each thread, bytes of stack (which spills use), and bytes of shared memory."""
    with NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", cubin.name], text=True)
    registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return registers, stack_bytes, kernel.metadata.shared


def freeze_layers(module, dtype, int8=False):
    """Fuse and convert the linear layers as loading on CUDA does."""
    for part in list(module.modules()):
        if isinstance(part, FusableProjections):
            first, sizes = part.projections[0], [layer.out_features for layer in part.projections]
            part.fuse_projections(Linear(first.in_features, sum(sizes), first.bias is not None), sizes)
    for name, layer in list(module.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            module.set_submodule(name, Int8Linear(layer.weight) if int8 else layer.to(dtype))
    return module


def create_batch(row_count, max_length):
    with torch.device("cpu"):  # For its host buffer.
        return DecodeBatch(row_count, max_length, torch.device("meta"))


def create_context(operators, row_count, layout):
    batch = create_batch(row_count, layout.max_length)
    return PagedDecodeContext(batch, PagedKVCache(layout), operators, batch.block_tables.shape[1])


def launch_sampler(operators, logits, vocabulary_size):
    state = create_batch(len(logits), 1).state
    column_ids, transitions = torch.arange(logits.shape[1]), torch.empty(2, vocabulary_size, dtype=torch.int8)
    operators.sample_tokens(logits, column_ids, transitions, state, MAX_CANDIDATES)


def launch_yue2_kernels(operators, dtype):
    config = YuE2Config()
    head_shape = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    layout = CacheLayout(1, *head_shape[1:], config.max_position_embeddings, dtype, torch.device("meta"))
    head_sizes = config.vocabulary.music_end, config.vocab_size - config.vocabulary.music_end

    def create_rotary(positions):
        return RotaryEmbedding(positions, config.head_dim, config.rope_theta, layout.max_length, dtype)

    for int8 in (False, True):
        layer = freeze_layers(Layer(config, 0, causal=True).to(dtype), dtype, int8)
        heads = freeze_layers(
            torch.nn.ModuleList(Linear(config.hidden_size, n, False) for n in head_sizes), dtype, int8
        )
        for row_count in ROW_COUNTS:
            context, x = (
                create_context(operators, row_count, layout),
                torch.empty(row_count, config.hidden_size, dtype=dtype),
            )
            layer(x, create_rotary(context.batch.state.positions), context)
            for selected in (heads[:1], heads[1:], heads):
                logits = operators.linear(x, list(selected), norm=layer.mlp_norm)
                launch_sampler(operators, logits, config.vocab_size)
        x = torch.empty(1024, config.hidden_size, dtype=dtype)  # A prefill chunk.
        qkv = operators.linear(x, layer.attention.projections, norm=layer.attention_norm)
        norm = RMSNorm(config.head_dim, config.rms_norm_eps).to(dtype)
        operators.split_heads(
            qkv, HeadLayout(*head_shape, HeadEncoding(norm, norm, create_rotary(torch.arange(len(x)))))
        )
        layer.mlp(x, layer.mlp_norm, operators)


def launch_sheetsage2_kernels(operators, dtype):
    config = SheetSage2Config(decoder_layers=1)
    head_count, width, vocabulary_size = config.num_attention_heads, config.hidden_size, config.vocabulary.size
    layout = CacheLayout(1, head_count, width // head_count, config.window_frames + 1, dtype, torch.device("meta"))
    decoder, head = freeze_layers(Decoder(config), dtype), Linear(width, vocabulary_size, False, dtype=dtype)
    for row_count in ROW_COUNTS:
        context = create_context(operators, row_count, layout)
        hidden_states = decoder(torch.empty(row_count, width), context.batch.state.positions, context)
        launch_sampler(operators, operators.linear(hidden_states, [head]), vocabulary_size)


def report_released_kernels(capability, dtype, *shard):
    operators = TritonOperators(use_pdl=capability >= 90)
    with (
        compile_instead_of_launching(capability, *shard) as compiled_kernels,
        torch.device("meta"),
        torch.inference_mode(),
    ):
        launch_yue2_kernels(operators, dtype)
        launch_sheetsage2_kernels(operators, dtype)
        factors = torch.empty(64, 1, 1, dtype=dtype)
        apply_snake(torch.empty(1, 64, 1, 1920, dtype=dtype), factors, factors)
    fields = "name", "registers", "stack_bytes", "shared_bytes"
    records = [(kernel.name, *get_resource_usage(kernel)) for kernel in dict.fromkeys(compiled_kernels)]
    modules = [module for name, module in sys.modules.items() if re.match(r"(yue2_base|oobleck_vae).*triton", name)]
    functions = {name for module in modules for name, value in vars(module).items() if isinstance(value, JITFunction)}
    return {
        "compiled": [dict(zip(fields, record, strict=True)) for record in records],
        "defined": sorted(name for name in functions if name.endswith("_kernel") and name != "launch_next_kernel"),
    }


if __name__ == "__main__":
    capability, dtype_name, *shard = sys.argv[1:]
    print(json.dumps(report_released_kernels(int(capability), getattr(torch, dtype_name), *map(int, shard))))
