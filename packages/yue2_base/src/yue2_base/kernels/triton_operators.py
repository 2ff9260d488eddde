"""The Triton kernels as a back end for the networks and for the inference engine."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yue2_base.inference.batch_sampler import MAX_CANDIDATES, SamplerState
from yue2_base.inference.decode_operators import DecodeOperators, PagedKeys
from yue2_base.kernels import triton_sampling
from yue2_base.kernels.triton_attention import apply_paged_attention
from yue2_base.kernels.triton_elementwise import apply_rms_norm, apply_swiglu, encode_heads
from yue2_base.kernels.triton_linear import MAX_GEMV_ROWS, LinearWeights, apply_gemv, apply_int8_matmul
from yue2_base.layers import Int8Linear
from yue2_base.operators import Activation, HeadLayout, RMSNorm, RotaryEmbedding


class TritonOperators(DecodeOperators):
    """For (rows, width) inputs without gradients. `use_pdl` applies to the kernels of a decode step."""

    def __init__(self, use_pdl: bool) -> None:
        self.use_pdl = use_pdl
        self._rotary_tables: dict[tuple[int, float, int], Tensor] = {}

    def linear(
        self,
        x: Tensor,
        layers: Sequence[nn.Module],
        *,
        norm: RMSNorm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if len(layers) > 1:
            if activation or residual is not None:
                return super().linear(x, layers, norm=norm, activation=activation, residual=residual)
            return torch.cat([self.linear(x, [layer], norm=norm) for layer in layers], dim=-1)
        x, weights = x.contiguous(), get_linear_weights(layers[0])
        if len(x) <= MAX_GEMV_ROWS:
            return apply_gemv(x, weights, norm, activation, residual, self.use_pdl)

        x, (weight, scale, bias) = x if norm is None else apply_rms_norm(x, norm), weights
        if scale is not None:
            output = apply_int8_matmul(x, weight, scale)
            output = output if bias is None else output.add_(bias)
        elif residual is not None and residual.dtype == weight.dtype and bias is None and not activation:
            return residual.addmm_(x, weight.T)
        else:
            output = F.linear(x.to(weight.dtype), weight, bias)
        if activation:
            output = apply_swiglu(output) if activation == "swiglu" else F.gelu(output)
        return output if residual is None else residual + output

    def split_heads(self, qkv: Tensor, layout: HeadLayout) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = super().split_heads(qkv, layout._replace(encoding=None))
        if layout.encoding is None:
            return queries, keys, values
        query_norm, key_norm, rotary = layout.encoding
        table = self._get_rotary_table(rotary)
        return encode_heads(queries, query_norm, layout, table), encode_heads(keys, key_norm, layout, table), values

    def append_and_attend(self, qkv: Tensor, layout: HeadLayout, cached: PagedKeys) -> Tensor:
        table = self._get_rotary_table(layout.encoding.rotary) if layout.encoding else None
        return apply_paged_attention(qkv, layout, table, *cached, self.use_pdl)

    def attend_to_pages(self, queries: Tensor, cached: PagedKeys) -> Tensor:
        layout = HeadLayout(queries.shape[1], *cached.pages[0].shape[2:])
        return apply_paged_attention(queries.flatten(1), layout, None, *cached, self.use_pdl)

    def sample_tokens(
        self, logits: Tensor, column_ids: Tensor, transitions: Tensor, state: SamplerState, candidate_count: int
    ) -> None:
        if candidate_count > MAX_CANDIDATES:
            super().sample_tokens(logits, column_ids, transitions, state, candidate_count)
        else:
            triton_sampling.sample_tokens(logits, column_ids, transitions, state, self.use_pdl)

    def _get_rotary_table(self, rotary: RotaryEmbedding) -> Tensor:
        """Float32 (positions, 2 · dim): the factors of a channel, and then those of its partner."""
        key = rotary.head_dim, rotary.theta, rotary.max_positions
        if key not in self._rotary_tables:
            positions = torch.arange(rotary.max_positions, device=rotary.positions.device)
            factors = RotaryEmbedding(positions, *key, torch.float32).factors
            self._rotary_tables[key] = torch.cat(factors, dim=-1)[:, 0]
        return self._rotary_tables[key]


def get_linear_weights(layer: nn.Module) -> LinearWeights:
    if isinstance(layer, Int8Linear):
        return LinearWeights(layer.quantized_weight, layer.scale, layer.bias)
    if isinstance(layer, nn.Linear) and (weight := layer.weight).is_contiguous():  # Reading it may upload it.
        return LinearWeights(weight, None, layer.bias)
    raise TypeError(f"there is no Triton kernel for {type(layer).__name__}")
