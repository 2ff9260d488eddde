"""MuQ's Conformer layers, with hidden states and memory-efficient attention.

MuQ reads `hidden_states` from transformers' Conformer encoder, which does not return them. Its eager attention also
allocates a score for every pair of frames: 5 GB a copy for six minutes.
"""

from typing import Any

from torch import Tensor, nn

from yue2_eval.judges.head import attend


def adapt(muq: Any, layers: int | None = None) -> Any:
    """Change a `muq.MuQ` in place. With `layers`, its last hidden state is what was entry `layers` of them."""
    muq.model.conformer = Conformer(muq.model.conformer, layers)
    return muq


class Conformer(nn.Module):
    def __init__(self, original: Any, layers: int | None) -> None:
        super().__init__()
        self.positions, self.layers = original.embed_positions, original.layers[:layers]
        self.norm = original.layer_norm if len(self.layers) == len(original.layers) else nn.Identity()
        if original.config.position_embeddings_type != "rotary":
            raise ValueError("its positions are not rotary, as MuQ's are")
        for layer in self.layers:
            layer.self_attn = RotaryAttention(layer.self_attn)

    def forward(self, frames: Tensor, output_hidden_states: bool = True) -> dict[str, Any]:
        states, positions = [frames], self.positions(frames)
        for layer in self.layers:
            states.append(layer(states[-1], relative_position_embeddings=positions))
        states[-1] = self.norm(states[-1])
        return {"hidden_states": tuple(states), "last_hidden_state": states[-1]}


class RotaryAttention(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original

    def forward(self, hidden_states: Tensor, relative_position_embeddings: Tensor, **_: Any) -> tuple[Tensor, None]:
        parts = self.original
        rotated = parts._apply_rotary_embedding(hidden_states, relative_position_embeddings)
        mixed = attend(parts.linear_q(rotated), parts.linear_k(rotated), parts.linear_v(hidden_states), parts.num_heads)
        return parts.linear_out(mixed), None
