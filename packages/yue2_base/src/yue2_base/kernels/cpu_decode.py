"""The operations of a decode step, in forms that `torch.compile` turns into loops at the memory bandwidth.

They are for CPUs on which oneDNN cannot multiply the weights' dtype. Without compilation they are correct but slow.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yue2_base.layers import STREAM_COUNT, Int8Linear, PackedLinear
from yue2_base.operators import Operators

BLOCK_POSITIONS = 32  # Attention reads a multiple of this length.
KEY_STREAM_COUNT = 16
BYTE_MASKS = (0xFF, 0xFF00, 0xFF0000, -0x1000000)  # Of an int32. Only the last byte keeps its sign.
SIGN_BITS = 0x808080  # Flipping them adds 128 to each of the other three.

COMPILER_OPTIONS: dict[str, Any] = {
    "cpp.enable_floating_point_contract_flag": "fast",  # Fused multiply-add.
    "cpp.extra_cflags": [
        "-mtune=skylake-avx512",  # Otherwise GCC 12 splits each int32 vector load, which is four times slower.
        "-fprefetch-loop-arrays",
        "--param=prefetch-latency=900",
        "--param=simultaneous-prefetches=64",
        "--param=min-insn-to-prefetch-ratio=1",
        "--param=prefetch-min-insn-to-mem-ratio=1",
    ],
    "size_asserts": False,  # They repeat the guards.
}


class CacheView(NamedTuple):
    """One layer of one sequence's `LayerKVCache`, during a step."""

    transposed_keys: Tensor  # (kv_heads, dim + 1, capacity)
    values: Tensor  # (kv_heads, capacity, dim)
    position: Tensor  # (1,): that of the new token.
    bias: Tensor  # (blocks, BLOCK_POSITIONS): zero up to `position`, and then -inf.


class GemvOperators(Operators):
    def linear(self, x: Tensor, layers: Sequence[nn.Module], **options: Any) -> Tensor:
        functions: list[Any] = [partial(apply_linear, layer) for layer in layers]
        return super().linear(x, functions, **options)


def apply_linear(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)` for (rows, in) `x`, accumulated in float32."""
    if isinstance(layer, Int8Linear) and layer.int32_view is not None:
        output = _multiply_int8(x.float(), layer.int32_view) * layer.scale
    elif isinstance(layer, PackedLinear) and not layer.packed_weight.is_mkldnn:
        rows = _materialize(x.float())
        streams = _split_streams(layer.packed_weight)
        output = torch.stack([torch.cat([(stream.float() * row).sum(-1) for stream in streams]) for row in rows])
    else:
        return layer(x)
    return (output if layer.bias is None else output + layer.bias).to(x.dtype)


def _multiply_int8(x: Tensor, weight: Tensor) -> Tensor:
    """Masks each of four weights out of an int32 `weight`: the compiler's own int8 conversion is ten times slower."""
    byte_inputs = x.unflatten(1, (-1, len(BYTE_MASKS))).mT
    offsets = 128 * byte_inputs[:, :-1].sum((1, 2))
    byte_inputs = _materialize(byte_inputs / 256.0 ** torch.arange(len(BYTE_MASKS))[:, None])
    streams = [stream ^ SIGN_BITS for stream in _split_streams(weight)]

    def multiply_stream(stream: Tensor, inputs: Tensor) -> Tensor:
        first, *others = ((stream & mask).float() * inputs[index] for index, mask in enumerate(BYTE_MASKS))
        return sum(others, first).sum(-1)

    outputs = [torch.cat([multiply_stream(stream, inputs) for stream in streams]) for inputs in byte_inputs]
    return torch.stack(outputs) - offsets[:, None]


def store_and_attend(query: Tensor, key: Tensor, value: Tensor, cache: CacheView) -> Tensor:
    """Store the (kv_heads, dim) `key` and `value`, and attend with the (heads, dim) `query`. Returns (heads · dim,).

    Each reduction over positions has two levels. The compiler would recompile a single one once it is long.
    """
    transposed_keys, values, position, bias = cache
    transposed_keys.index_copy_(2, position, F.pad(key, (0, 1), value=1)[..., None])
    values.index_copy_(1, position, value[:, None])
    kv_head_count, dim = key.shape
    keys = transposed_keys[:, :dim, : bias.numel()].unflatten(1, (-1, KEY_STREAM_COUNT)).float()
    values = values[:, : bias.numel()].unflatten(1, (STREAM_COUNT, len(bias), -1)).float()

    # Separate expressions for the heads of a group fuse into one pass over their keys, and one over their values.
    queries = _materialize(query.float() * dim**-0.5).view(kv_head_count, -1, *keys.shape[1:3], 1).unbind(1)
    scores = torch.stack([(keys * group_query).sum(2) for group_query in queries], 1).sum(2)
    scores = _materialize(scores.unflatten(2, bias.shape) + bias)
    weights = _materialize((scores - scores.amax((2, 3), keepdim=True)).exp())
    outputs = []
    for head_weights in weights.flatten(2).unflatten(2, (*values.shape[1:4], 1)).unbind(1):
        for channels in values.chunk(2, -1):
            first, *others = (channels[:, index] * head_weights[:, index] for index in range(STREAM_COUNT))
            outputs.append(sum(others, first).sum(2).sum(1))
    attended = torch.cat(outputs, 1).view(-1, dim) / weights.sum(2).sum(2).view(-1, 1)
    return attended.flatten().to(query.dtype)


def _split_streams(weight: Tensor) -> Sequence[Tensor]:
    """STREAM_COUNT parts of equal size, which the compiler fuses into one loop, and then any remaining rows."""
    return weight.split(max(1, len(weight) // STREAM_COUNT))


def _materialize(x: Tensor) -> Tensor:
    """Make the compiler store `x`, instead of recomputing it in each loop that reads it."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())
