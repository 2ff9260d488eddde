"""BART in plain torch, with its published tensor names.

transformers has it too, but takes longer to import than a verse takes to write, and copies the encoder's keys for each
beam at each step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from yue2_base import InputError
from yue2_base.checkpoints import CONFIG, Checkpoint
from yue2_base.files import read_json

FIRST_POSITION = 2
KeysValues = tuple[Tensor, Tensor]  # Each (batch, heads, positions, width of a head).


@dataclass(frozen=True)
class BartConfig:
    vocab_size: int
    d_model: int
    max_position_embeddings: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    decoder_layers: int
    decoder_attention_heads: int
    decoder_ffn_dim: int


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))

    def keys_values(self, x: Tensor) -> KeysValues:
        return self._split(self.k_proj(x)), self._split(self.v_proj(x))

    def forward(self, x: Tensor, seen: KeysValues, mask: Tensor | None) -> Tensor:
        """One row of `seen` may serve all the rows of x."""
        keys, values = (part.expand(len(x), -1, -1, -1) for part in seen)
        mixed = F.scaled_dot_product_attention(self._split(self.q_proj(x)), keys, values, mask)
        return self.out_proj(rearrange(mixed, "b h t d -> b t (h d)"))

    def _split(self, x: Tensor) -> Tensor:
        return rearrange(x, "b t (h d) -> b h t d", h=self.heads)


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, is_decoder: bool) -> None:
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = Attention(width, heads), nn.LayerNorm(width)
        if is_decoder:
            self.encoder_attn, self.encoder_attn_layer_norm = Attention(width, heads), nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, inner), nn.Linear(inner, width)
        self.final_layer_norm = nn.LayerNorm(width)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        past: KeysValues | None = None,
        memory: KeysValues | None = None,
        memory_mask: Tensor | None = None,
    ) -> tuple[Tensor, KeysValues]:
        keys, values = self.self_attn.keys_values(x)
        if past:
            keys, values = torch.cat([past[0], keys], 2), torch.cat([past[1], values], 2)
        x = self.self_attn_layer_norm(x + self.self_attn(x, (keys, values), mask))
        if memory:
            x = self.encoder_attn_layer_norm(x + self.encoder_attn(x, memory, memory_mask))
        return self.final_layer_norm(x + self.fc2(F.gelu(self.fc1(x)))), (keys, values)


class Stack(nn.Module):
    def __init__(self, config: BartConfig, layers: int, heads: int, inner: int, is_decoder: bool) -> None:
        super().__init__()
        self.embed_positions = _table(FIRST_POSITION + config.max_position_embeddings, config.d_model)
        self.layernorm_embedding = nn.LayerNorm(config.d_model)
        self.layers: Any = nn.ModuleList(Layer(config.d_model, heads, inner, is_decoder) for _ in range(layers))

    def placed(self, x: Tensor, start: int = 0) -> Tensor:
        positions = torch.arange(x.shape[1], device=x.device) + FIRST_POSITION + start
        return self.layernorm_embedding(x + self.embed_positions(positions))


class Bart(nn.Module):
    """It takes embeddings, (batch, positions, width), so that ours can be added. `present` is false on padding."""

    def __init__(self, config: BartConfig) -> None:
        super().__init__()
        self.config = c = config
        self.shared = _table(c.vocab_size, c.d_model)
        self.encoder = Stack(c, c.encoder_layers, c.encoder_attention_heads, c.encoder_ffn_dim, is_decoder=False)
        self.decoder = Stack(c, c.decoder_layers, c.decoder_attention_heads, c.decoder_ffn_dim, is_decoder=True)

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        """Frozen, and in float32."""
        settings = read_json(checkpoint.file(CONFIG))
        is_usual = settings.get("activation_function") == "gelu" and not settings.get("scale_embedding")
        if settings.get("model_type") != "bart" or not is_usual:
            raise InputError(f"{checkpoint.folder} is not a BART like facebook/bart-base")
        names = {name.removeprefix("model."): name for name in checkpoint.contents}
        try:
            with torch.device("meta"):
                bart = cls(BartConfig(*(settings[each.name] for each in fields(BartConfig))))
            state = {name: checkpoint.read(names[name]).to(torch.float32, copy=True) for name in bart.state_dict()}
        except KeyError as error:
            raise InputError(f"{checkpoint.folder} is not a whole BART: it has no {error}") from None
        bart.load_state_dict(state, assign=True)
        return bart.requires_grad_(False)

    def encode(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        x = self.encoder.placed(x)
        for layer in self.encoder.layers:
            x, _ = layer(x, _as_mask(present))
        return x

    def memory(self, encoded: Tensor) -> list[KeysValues]:
        """What each of the decoder's layers sees of the encoder."""
        return [layer.encoder_attn.keys_values(encoded) for layer in self.decoder.layers]

    def decode(
        self, x: Tensor, memory: Sequence[KeysValues], present: Tensor | None = None, past: Sequence[KeysValues] = ()
    ) -> tuple[Tensor, list[KeysValues]]:
        """The last layer's output, and the `past` for the next call."""
        start, steps = past[0][0].shape[2] if past else 0, x.shape[1]
        causal = torch.ones(steps, start + steps, dtype=torch.bool, device=x.device).tril(start)
        x, seen = self.decoder.placed(x, start), []
        for place, layer in enumerate(self.decoder.layers):
            x, keys_values = layer(x, causal, past[place] if past else None, memory[place], _as_mask(present))
            seen.append(keys_values)
        return x, seen


def _table(rows: int, width: int) -> nn.Embedding:
    """Not initialised, which on the meta device would import torch's compiler."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width))


def _as_mask(present: Tensor | None) -> Tensor | None:
    return None if present is None else present[:, None, None]
