"""The layers' operations for bfloat16 training on a GPU: the work between two matrix products is one compiled function.

The compiled functions take tensors and no modules, so adapters, activation checkpointing and FSDP do not affect them.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yue2_base.layers import concatenate
from yue2_base.operators import Activation, HeadLayout, Operators, RMSNorm

logger = logging.getLogger(__name__)


class CompiledFunction:
    """`function`, compiled once for all row counts. Without Triton, or after a compiler error, it runs eagerly.

    The first `row_argument_count` arguments are tensors whose first axis is the rows. All other sizes are constants.
    """

    is_enabled: ClassVar[bool] = find_spec("triton") is not None

    def __init__(self, function: Callable[..., Any], row_argument_count: int) -> None:
        self.function, self.row_argument_count = function, row_argument_count

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        # Automatic dynamic sizes would add a graph that also accepts earlier inputs, and activation checkpointing
        # could then recompute them with another graph than the forward pass used.
        return torch.compile(self.function, dynamic=False)

    def __call__(self, *arguments: Any) -> Any:
        if not CompiledFunction.is_enabled or len(arguments[0]) < 2:  # The compiler specializes on sizes 0 and 1.
            return self.function(*arguments)
        compiled = self.compiled
        for tensor in arguments[: self.row_argument_count]:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            return compiled(*arguments)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.ShortenTraceback) as error:
            logger.warning(f"warning: training without torch.compile: {error!s:.300}")
            CompiledFunction.is_enabled = False
            return self.function(*arguments)


def _normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm, in float32."""
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def _apply_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalize(x, weight, eps).to(x.dtype)


def _apply_swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def _encode_heads(
    qkv: Tensor, cos: Tensor, sin: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float, head_counts: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    def encode(heads: Tensor, weight: Tensor) -> Tensor:
        x = _normalize(heads, weight, eps)
        return (x * cos + x.unflatten(-1, (2, -1)).flip(-2).flatten(-2) * sin).to(qkv.dtype)

    queries, keys, values = qkv.unflatten(-1, (sum(head_counts), -1)).split(head_counts, dim=-2)
    # The values outlive the layer, and a view would keep all of `qkv` in memory.
    return encode(queries, query_weight), encode(keys, key_weight), values.contiguous()


def _sum_cross_entropy(logits: Tensor, targets: Tensor, class_count: int) -> Tensor:
    """Columns from `class_count` on are padding. The target is selected by a mask, whose gradient needs no scatter."""
    classes = torch.arange(logits.shape[1], device=logits.device)
    logits = logits.float().masked_fill(classes >= class_count, -torch.inf)
    return (logits.logsumexp(-1) - logits.where(classes == targets[:, None], 0).sum(-1)).sum()


apply_rms_norm = CompiledFunction(_apply_rms_norm, 1)
apply_swiglu = CompiledFunction(_apply_swiglu, 1)
encode_heads = CompiledFunction(_encode_heads, 3)
sum_cross_entropy = CompiledFunction(_sum_cross_entropy, 2)


class FusedOperators(Operators):
    """Computes in the dtype of its input, to which it casts the weights."""

    def linear(
        self,
        x: Tensor,
        layers: Sequence[nn.Module],
        *,
        norm: RMSNorm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = x if norm is None else apply_rms_norm(x, norm.weight, norm.eps)
        weights: list[Any] = [layer.weight for layer in layers if type(layer) is nn.Linear and layer.bias is None]
        if len(weights) == len(layers):
            # Autocast would keep its copy of every weight until the end of the forward pass.
            output = F.linear(x, concatenate([weight.to(x.dtype) for weight in weights]))
        else:
            outputs = [layer(x) for layer in layers]
            output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
        if activation is not None:
            output = apply_swiglu(output) if activation == "swiglu" else F.gelu(output)
        return output if residual is None else residual + output

    def split_heads(self, qkv: Tensor, layout: HeadLayout) -> tuple[Tensor, Tensor, Tensor]:
        if layout.encoding is None:
            return super().split_heads(qkv, layout)
        query_norm, key_norm, rotary = layout.encoding
        head_counts = [layout.head_count, layout.kv_head_count, layout.kv_head_count]
        return encode_heads(qkv, *rotary.factors, query_norm.weight, key_norm.weight, query_norm.eps, head_counts)
