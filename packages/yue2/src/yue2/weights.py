"""The released names of the network's tensors."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

RELEASED_NAMES = {
    r"token_expert\.(layers\.\d+)\.attention_norm": r"model.\1.input_layernorm",
    r"token_expert\.(layers\.\d+)\.attention": r"model.\1.self_attn",
    r"token_expert\.(layers\.\d+)\.mlp_norm": r"model.\1.post_attention_layernorm",
    r"token_expert\.(layers\.\d+)\.mlp": r"model.\1.mlp",
    r"acoustic_expert\.(layers\.\d+)\.attention_norm": r"model.\1.nar_input_layernorm",
    r"acoustic_expert\.(layers\.\d+)\.attention": r"model.\1.nar_self_attn",
    r"acoustic_expert\.(layers\.\d+)\.mlp_norm": r"model.\1.nar_pre_mlp_layernorm",
    r"acoustic_expert\.(layers\.\d+)\.mlp": r"model.\1.nar_mlp",
    "token_embedding": "model.embed_tokens",
    "norm": "model.norm",
    "latent_embedding": "vae2llm",
    "time_embedding": "time_embedder.mlp",
    "frame_embedding": "latent_pos_embed.pe",
    "velocity_head": "llm2vae",
}
RELEASED_HEAD, HEAD_PARTS = "lm_head.weight", ("score_head.weight", "code_head.weight")


def released_name(name: str) -> str:
    pattern = next(pattern for pattern in RELEASED_NAMES if re.match(pattern, name))
    return re.sub(pattern, RELEASED_NAMES[pattern], name, count=1)


def to_released(state: dict[str, Tensor]) -> dict[str, Tensor]:
    score, code = (state.pop(name) for name in HEAD_PARTS)
    # Of an outline only the shape is wanted, and `cat` on the meta device is slow to import.
    head = score.new_empty(len(score) + len(code), score.shape[1]) if score.is_meta else torch.cat([score, code])
    return {released_name(name): tensor for name, tensor in state.items()} | {RELEASED_HEAD: head}


def from_released(name: str, read: Callable[[str], Tensor], score_rows: int) -> Tensor:
    if name in HEAD_PARTS:
        return read(RELEASED_HEAD).tensor_split([score_rows])[HEAD_PARTS.index(name)]
    return read(released_name(name))
