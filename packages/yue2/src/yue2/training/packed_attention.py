"""Grouped-query attention, with gradients, over sequences that are packed end to end.

cuDNN has the fastest kernels on Hopper and later GPUs, but it builds a plan for each new shape, and song lengths
differ at every step. So each sequence is padded to a multiple of BUCKET_SIZE rows, which bounds the number of plans
at the cost of some wasted arithmetic. The padding does not change the result.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from yue2.config import YuE2Config
from yue2_base.attention import batch_attention, without_cudnn_attention

BUCKET_SIZE = 512
MIN_CUDNN_WIDTH = 1024  # Heads × dim. In a narrower model, the plans take longer to build than they save.
MAX_RELATIVE_ERROR = 0.03  # Between two bfloat16 attention kernels, in the Euclidean norm.
ATTENTION_VARIABLE = "YUE2_TRAINING_ATTENTION"

logger = logging.getLogger(__name__)


class PackedKeyValues(NamedTuple):
    """`keys` and `values` are (rows, kv_heads, dim), and `lengths` has each sequence's row count."""

    keys: Tensor
    values: Tensor
    lengths: Sequence[int]


def attend_separately(queries: Tensor, own: PackedKeyValues, prefix: PackedKeyValues | None) -> Tensor:
    """(rows, heads, dim) → (rows, heads · dim), on any device.

    Without `prefix`, attention is causal. With it, each row attends to all of its sequence's prefix and own rows.
    """
    outputs = []
    for rows, (keys, values) in zip(queries.split(list(own.lengths)), join_key_values(own, prefix), strict=True):
        # The heads of a group go on the batch axis, over which the keys broadcast without a copy.
        grouped = rearrange(rows, "n (kv group) dim -> group n kv dim", kv=keys.shape[1])
        keys, values = (x.expand(len(grouped), -1, -1, -1) for x in (keys, values))
        with without_cudnn_attention():
            output = batch_attention(grouped, keys, values, causal=prefix is None)
        outputs.append(rearrange(output, "group n (kv dim) -> n (kv group dim)", dim=rows.shape[-1]))
    return torch.cat(outputs)


def join_key_values(own: PackedKeyValues, prefix: PackedKeyValues | None) -> Iterator[tuple[Tensor, Tensor]]:
    """Each sequence's keys and values: those of its prefix, then its own."""
    sources = [own] if prefix is None else [prefix, own]
    keys = zip(*(source.keys.split(list(source.lengths)) for source in sources), strict=True)
    values = zip(*(source.values.split(list(source.lengths)) for source in sources), strict=True)
    for key_parts, value_parts in zip(keys, values, strict=True):
        yield (key_parts[0], value_parts[0]) if prefix is None else (torch.cat(key_parts), torch.cat(value_parts))


def attend_with_cudnn(
    queries: Tensor, own: PackedKeyValues, prefix: PackedKeyValues | None, result_cache: list[Any] | None = None
) -> Tensor:
    """As `attend_separately`.

    A call stores its result in an empty `result_cache`, and the next call with that list takes it out, so that
    activation checkpointing does not run the kernel again.
    """
    return _BucketedAttention.apply(result_cache, queries.contiguous(), *own, *prefix or (None,) * 3).flatten(1)


def can_use_cudnn(device: torch.device, config: YuE2Config) -> bool:
    """Whether `attend_with_cudnn` is correct and worthwhile for this model in bfloat16."""
    return (
        device.type == "cuda"
        and os.environ.get(ATTENTION_VARIABLE) != "flash"
        and config.num_attention_heads * config.head_dim >= MIN_CUDNN_WIDTH
        and torch.version.cuda is not None
        and torch.cuda.get_device_capability(device)[0] >= 9
        and verify_cudnn(device, config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    )


@cache
def verify_cudnn(device: torch.device, head_count: int, kv_head_count: int, head_dim: int) -> bool:
    """Compare outputs and gradients with `attend_separately`. Logs a warning on a mismatch or an error."""
    generator, lengths = torch.Generator(device).manual_seed(0), [300, 400]
    queries, output_gradient, *key_values = (
        torch.randn(sum(lengths), count, head_dim, generator=generator, device=device).bfloat16().requires_grad_()
        for count in [head_count] * 2 + [kv_head_count] * 4
    )
    own, prefix = (PackedKeyValues(key_values[index], key_values[index + 1], lengths) for index in (0, 2))

    def compute_results(attend: Any) -> list[Tensor]:
        outputs = [attend(queries, own, None), attend(queries, own, prefix)]
        gradients = torch.autograd.grad(outputs, [queries, *key_values], [output_gradient.detach().flatten(1)] * 2)
        return [x.detach().float() for x in (*outputs, *gradients)]

    try:
        with torch.enable_grad():
            pairs = zip(compute_results(attend_with_cudnn), compute_results(attend_separately), strict=True)
        error = torch.stack([(actual - expected).norm() / expected.norm() for actual, expected in pairs]).max().item()
        if error < MAX_RELATIVE_ERROR:
            return True
        reason = f"its relative error is {error:.3g}"
    except (RuntimeError, TypeError, ValueError) as exception:
        reason = f"{exception!s:.300}"
    logger.warning(f"warning: training without cuDNN attention: {reason}")
    return False


def round_up_to_bucket(length: int) -> int:
    return length + -length % BUCKET_SIZE


def run_forward_kernel(queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> tuple[Tensor, Tensor, Any]:
    """Inputs are (1, heads, rows, dim). Returns the output, the scores' log-sum-exp and the backward kernel's state."""
    output, logsumexp, _, _, _, _, seed, offset, _ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        queries, keys, values, None, True, 0.0, causal
    )
    return output, logsumexp, (seed, offset)


def run_backward_kernel(tensors: Sequence[Tensor], logsumexp: Tensor, state: Any, causal: bool) -> Sequence[Tensor]:
    """`tensors` are the output's gradient, queries, keys, values and output. Returns the three inputs' gradients."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *tensors, logsumexp, *state, None, None, None, tensors[1].shape[2], tensors[2].shape[2], 0.0, causal
    )


class _BucketedAttention(torch.autograd.Function):
    """Saves only the packed tensors, and pads them again in the backward pass.

    Padded queries get a zero gradient, and a causal mask hides padded keys. Without a mask, padded keys and values
    are zero, so each adds exactly one to the softmax's denominator, which is then corrected. The real keys are
    centered, which changes no softmax and makes their mean score zero. Each thus adds at least one on average, and
    the correction is well conditioned whatever offset the scores had.
    """

    @staticmethod
    def forward(ctx: Any, result_cache: list[Any] | None, queries: Tensor, *arguments: Any) -> Tensor:
        own, prefix = _unpack_key_values(arguments)
        if result_cache:
            output, ctx.kernel_states = result_cache.pop()
        else:
            output, ctx.kernel_states = torch.empty_like(queries), []
            for rows, _, inputs, padding_count in _pad_sequences(queries, own, prefix):
                song_queries, keys, values = map(_to_kernel_layout, inputs)
                padded_output, logsumexp, state = run_forward_kernel(song_queries, keys, values, prefix is None)
                song_output = _from_kernel_layout(padded_output)[: rows.stop - rows.start]
                if prefix is None:
                    output[rows] = song_output
                else:
                    real_share = 1 - padding_count * (-logsumexp).exp()
                    logsumexp += real_share.log()
                    torch.div(song_output, real_share.flatten(2)[0].T[: len(song_output), :, None], out=output[rows])
                ctx.kernel_states.append((logsumexp, state))
            if result_cache is not None:
                result_cache.append((output.detach(), ctx.kernel_states))
        ctx.lengths = own.lengths, prefix and prefix.lengths
        ctx.save_for_backward(output, queries, own.keys, own.values, *arguments[3:5])
        return output

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        output, queries, *saved = ctx.saved_tensors
        own, prefix = _unpack_key_values((*saved[:2], ctx.lengths[0], *saved[2:], ctx.lengths[1]))
        query_gradient = torch.empty_like(queries)
        gradients = [None if x is None else x.new_empty(x.shape) for x in saved]
        sequences = zip(_pad_sequences(queries, own, prefix), ctx.kernel_states, strict=True)
        for (rows, prefix_rows, inputs, _), (logsumexp, state) in sequences:
            tensors = _concatenate_padded([output_gradient[rows]]), *inputs, _slice_padded(output, rows)
            results = run_backward_kernel([*map(_to_kernel_layout, tensors)], logsumexp, state, prefix is None)
            padded_query_gradient, *padded_gradients = map(_from_kernel_layout, results)
            length, prefix_length = rows.stop - rows.start, prefix_rows.stop - prefix_rows.start
            query_gradient[rows] = padded_query_gradient[:length]
            for padded, own_gradient, prefix_gradient in zip(padded_gradients, gradients, gradients[2:], strict=False):
                assert own_gradient is not None
                own_gradient[rows] = padded[prefix_length : prefix_length + length]
                if prefix_gradient is not None:
                    prefix_gradient[prefix_rows] = padded[:prefix_length]
        return None, query_gradient, *gradients[:2], None, *gradients[2:], None


def _unpack_key_values(arguments: Sequence[Any]) -> tuple[PackedKeyValues, PackedKeyValues | None]:
    return PackedKeyValues(*arguments[:3]), None if arguments[3] is None else PackedKeyValues(*arguments[3:])


def _pad_sequences(
    queries: Tensor, own: PackedKeyValues, prefix: PackedKeyValues | None
) -> Iterator[tuple[slice, slice, list[Tensor], int]]:
    """For each sequence: its rows, its prefix's rows, its padded queries, keys and values, and its zero keys' count."""
    prefix_lengths = prefix.lengths if prefix else [0] * len(own.lengths)
    for rows, prefix_rows in zip(_list_slices(own.lengths), _list_slices(prefix_lengths), strict=True):
        if prefix is None:
            yield rows, prefix_rows, [_slice_padded(x, rows) for x in (queries, own.keys, own.values)], 0
            continue
        keys = _concatenate_padded([prefix.keys[prefix_rows], own.keys[rows]])
        values = _concatenate_padded([prefix.values[prefix_rows], own.values[rows]])
        real_keys = keys[: prefix_rows.stop - prefix_rows.start + rows.stop - rows.start]
        real_keys -= real_keys.mean(0)
        yield rows, prefix_rows, [_slice_padded(queries, rows), keys, values], len(keys) - len(real_keys)


def _list_slices(lengths: Sequence[int]) -> list[slice]:
    return [slice(end - length, end) for length, end in zip(lengths, accumulate(lengths), strict=True)]


def _concatenate_padded(parts: list[Tensor]) -> Tensor:
    """Pads with zeros."""
    length = sum(map(len, parts))
    return torch.cat([*parts, parts[0].new_zeros(round_up_to_bucket(length) - length, *parts[0].shape[1:])])


def _slice_padded(packed: Tensor, rows: slice) -> Tensor:
    """Pads with the next sequence's rows where there are enough, which needs no copy."""
    stop = rows.start + round_up_to_bucket(rows.stop - rows.start)
    return packed[rows.start : stop].contiguous() if stop <= len(packed) else _concatenate_padded([packed[rows]])


def _to_kernel_layout(x: Tensor) -> Tensor:
    return x[None].transpose(1, 2)


def _from_kernel_layout(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)
