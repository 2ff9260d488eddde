"""SheetSage2's decoder (§3.2 of the paper). The released one is BART's: learned positions, and norms after each sum.

Its `AttentionContext` supplies the keys and values, so that whole sequences and cached steps share one forward pass.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sheetsage2.config import SheetSage2Config
from yue2_base.attention import batch_attention
from yue2_base.layers import FusableProjections, LayerNorm, Linear
from yue2_base.operators import AttentionContext, HeadLayout

POSITION_OFFSET = 2  # BART leaves the first rows of its table unused.


class Projections(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.layout = HeadLayout(head_count, head_count, width // head_count)
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (Linear(width, width) for _ in range(4))


class SelfAttention(Projections, FusableProjections):
    projection_names = ("q_proj", "k_proj", "v_proj")

    def forward(self, x: Tensor, layer_index: int, context: AttentionContext) -> Tensor:
        """x + attention(x)."""
        qkv = context.operators.linear(x, self.projections)
        attended = context.self_attend(layer_index, qkv, self.layout, causal=True)
        return context.operators.linear(attended, [self.out_proj], residual=x)


class CrossAttention(Projections):
    def forward(self, x: Tensor, layer_index: int, context: AttentionContext) -> Tensor:
        """x + attention(x, memory)."""
        queries = self.split_heads(context.operators.linear(x, [self.q_proj]))
        return context.operators.linear(context.cross_attend(layer_index, queries), [self.out_proj], residual=x)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.layout.head_count, -1))


class DecoderLayer(nn.Module):
    def __init__(self, config: SheetSage2Config, index: int) -> None:
        super().__init__()
        self.index, width, head_count = index, config.hidden_size, config.num_attention_heads
        self.self_attn, self.self_attn_layer_norm = SelfAttention(width, head_count), LayerNorm(width)
        self.encoder_attn, self.encoder_attn_layer_norm = CrossAttention(width, head_count), LayerNorm(width)
        self.fc1, self.fc2 = Linear(width, config.intermediate_size), Linear(config.intermediate_size, width)
        self.final_layer_norm = LayerNorm(width)

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        x = self.self_attn_layer_norm(self.self_attn(x, self.index, context))
        x = self.encoder_attn_layer_norm(self.encoder_attn(x, self.index, context))
        hidden = context.operators.linear(x, [self.fc1], activation="gelu")
        return self.final_layer_norm(context.operators.linear(hidden, [self.fc2], residual=x))


class Decoder(nn.Module):
    def __init__(self, config: SheetSage2Config) -> None:
        super().__init__()
        self.embed_positions = nn.Embedding(config.max_output_seq_len + POSITION_OFFSET, config.hidden_size)
        self.layernorm_embedding = LayerNorm(config.hidden_size)
        self.layers = nn.ModuleList(DecoderLayer(config, index) for index in range(config.decoder_layers))

    def forward(self, embedded: Tensor, positions: Tensor, context: AttentionContext) -> Tensor:
        """(…, hidden) embedded tokens at their positions → the states that predict each next token."""
        x = self.layernorm_embedding(embedded.float() + self.embed_positions(positions + POSITION_OFFSET))
        for layer in self.layers:
            x = layer(x, context)
        return x

    def project_memory(self, layer_index: int, memory: Tensor) -> tuple[Tensor, Tensor]:
        """(…, frames, hidden) → the (…, frames, heads, dim) keys and values of one layer's cross-attention."""
        attention = self.layers[layer_index].encoder_attn
        assert isinstance(attention, CrossAttention)
        return attention.split_heads(attention.k_proj(memory)), attention.split_heads(attention.v_proj(memory))


class FullSequenceContext(AttentionContext):
    """The context of (batch, length) tokens, padded at the end, and their (batch, frames, hidden) memory."""

    def __init__(self, decoder: Decoder, memory: Tensor) -> None:
        self.decoder, self.memory = decoder, memory

    def attend(self, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> Tensor:
        return batch_attention(queries, keys, values, causal=causal)

    def cross_attend(self, layer_index: int, queries: Tensor) -> Tensor:
        return batch_attention(queries, *self.decoder.project_memory(layer_index, self.memory))


def mixture(weights: Tensor, states: Iterable[Tensor]) -> Tensor:
    """The softmax-weighted sum of the encoder's layers, taken as they come so that only one is in memory."""
    total = weights.new_zeros(())
    for share, state in zip(weights.softmax(0), states, strict=True):
        total = torch.addcmul(total, state, share)
    return total
