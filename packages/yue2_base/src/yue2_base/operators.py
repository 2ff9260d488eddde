"""The operations that decoder layers are written in, in plain torch.

A network calls them through its attention context, so one definition runs on any back end. `Operators` is the
reference, and the only one that supports gradients; subclasses replace single operations with fused kernels.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

type Activation = Literal["swiglu", "gelu"]


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        # The released model rounds the reciprocal before the product; torch's own RMSNorm rounds after it.
        reciprocal = x.float().square().mean(-1, keepdim=True).add_(self.eps).rsqrt_()
        return x * reciprocal.to(x.dtype) * self.weight


class RotaryEmbedding:
    """Rotates channels i and i + dim/2 of each head by the angle position / θ^(2i/dim), for (rows,) `positions`."""

    def __init__(self, positions: Tensor, head_dim: int, theta: float, max_positions: int, dtype: torch.dtype) -> None:
        self.positions, self.max_positions = positions, max_positions
        self.head_dim, self.theta, self.dtype = head_dim, theta, dtype

    def __call__(self, x: Tensor) -> Tensor:
        """x: (rows, heads, dim)."""
        cos, sin = self.factors
        return x * cos + x.roll(self.head_dim // 2, dims=-1) * sin

    @cached_property
    def factors(self) -> tuple[Tensor, Tensor]:
        """(rows, 1, dim) each. Computed on first use, because fused kernels read a table instead."""
        angles = self.compute_angles(self.positions)[:, None]
        cos, sin = angles.cos().to(self.dtype), angles.sin().to(self.dtype)
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)

    def compute_angles(self, positions: Tensor) -> Tensor:
        """(rows,) → (rows, dim / 2) in radians."""
        exponents = torch.arange(0, self.head_dim, 2, device=positions.device, dtype=torch.float32) / self.head_dim
        return positions[:, None] * (1 / self.theta**exponents)


class HeadEncoding(NamedTuple):
    """Applied to each query and key head before attention: its norm, then the rotary embedding."""

    query_norm: RMSNorm
    key_norm: RMSNorm
    rotary: RotaryEmbedding


class HeadLayout(NamedTuple):
    """How to read a projection whose columns are the query heads, then the key heads, then the value heads."""

    head_count: int
    kv_head_count: int
    head_dim: int
    encoding: HeadEncoding | None = None


class Operators:
    def linear(
        self,
        x: Tensor,
        layers: Sequence[nn.Module],
        *,
        norm: RMSNorm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """residual + activation(layers(norm(x))), with the outputs of `layers` concatenated.

        For "swiglu", the first half of the outputs is the gate. A back end may overwrite `residual` with the result.
        """
        x = x if norm is None else norm(x)
        outputs = [layer(x) for layer in layers]
        if activation == "swiglu":
            gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, dim=-1)
            output = F.silu(gate) * up
        else:
            output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
            output = F.gelu(output) if activation == "gelu" else output
        return output if residual is None else residual + output

    def split_heads(self, qkv: Tensor, layout: HeadLayout) -> tuple[Tensor, Tensor, Tensor]:
        """(…, width) → queries, keys and values of shape (…, heads, dim). A back end may overwrite `qkv`."""
        head_counts = [layout.head_count, layout.kv_head_count, layout.kv_head_count]
        queries, keys, values = qkv.unflatten(-1, (-1, layout.head_dim)).split(head_counts, dim=-2)
        if layout.encoding is None:
            return queries, keys, values
        query_norm, key_norm, rotary = layout.encoding
        return rotary(query_norm(queries)), rotary(key_norm(keys)), values


class AttentionContext:
    """Decides which keys each row of a forward pass attends to. Subclasses own the keys and values."""

    operators = Operators()

    def run_layer(self, layer_index: int, layer: nn.Module, x: Tensor, rotary: RotaryEmbedding) -> Tensor:
        """A back end may run a compiled form of `layer`."""
        return layer(x, rotary, self)

    def self_attend(self, layer_index: int, qkv: Tensor, layout: HeadLayout, causal: bool) -> Tensor:
        """(…, query + key + value width) projections → (…, heads · dim)."""
        return self.attend(layer_index, *self.operators.split_heads(qkv, layout), causal)

    def attend(self, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> Tensor:
        """Attend to the cached keys and to these rows' own. Inputs are (…, heads, dim); returns (…, heads · dim)."""
        raise NotImplementedError

    def cross_attend(self, layer_index: int, queries: Tensor) -> Tensor:
        """Attend to the encoder's output: (…, heads, dim) → (…, heads · dim)."""
        raise NotImplementedError
