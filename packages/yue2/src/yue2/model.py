"""YuE2's Mixture-of-Transformers (§2.3 of the paper): two experts that meet only in attention.

The token expert predicts the score and the codes, one token after another. The acoustic expert predicts the flow's
velocity for all latent frames at once. Inputs have no batch axis: sequences lie end to end as rows, and an
`AttentionContext` knows which rows belong together.

The paper's hybrid mask (equation 4): a token sees the tokens up to itself; an acoustic slot sees every token and
every slot. No token sees a slot, so the tokens run first and the slots after them, in the same context.
"""

import math
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yue2 import tokenizer, weights
from yue2.config import YuE2Config
from yue2_base.attention import attention, causal_mask
from yue2_base.checkpoints import Pretrained
from yue2_base.layers import FusableProjections, apply_in_row_chunks
from yue2_base.operators import AttentionContext, HeadEncoding, HeadLayout, Operators, RMSNorm, RotaryEmbedding

TIME_FEATURES = 256


class Attention(FusableProjections):
    projection_names = ("q_proj", "k_proj", "v_proj")

    def __init__(self, config: YuE2Config, layer_index: int, causal: bool) -> None:
        super().__init__()
        self.layer_index, self.causal = layer_index, causal
        self.head_shape = heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, heads * dim, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, kv_heads * dim, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, kv_heads * dim, bias=False)
        self.o_proj = nn.Linear(heads * dim, config.hidden_size, bias=False)
        self.q_norm = RMSNorm(dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(dim, config.rms_norm_eps)

    def forward(self, x: Tensor, norm: RMSNorm, rotary: RotaryEmbedding, context: AttentionContext) -> Tensor:
        """x + attention(norm(x))."""
        qkv = context.operators.linear(x, self.projections, norm=norm)
        layout = HeadLayout(*self.head_shape, HeadEncoding(self.q_norm, self.k_norm, rotary))
        attended = context.self_attend(self.layer_index, qkv, layout, self.causal)
        return context.operators.linear(attended, [self.o_proj], residual=x)


class FeedForward(FusableProjections):
    projection_names = ("gate_proj", "up_proj")

    def __init__(self, config: YuE2Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor, norm: RMSNorm, operators: Operators) -> Tensor:
        """x + SwiGLU(norm(x))."""
        hidden = operators.linear(x, self.projections, norm=norm, activation="swiglu")
        return operators.linear(hidden, [self.down_proj], residual=x)


class Layer(nn.Module):
    def __init__(self, config: YuE2Config, index: int, causal: bool) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.attention = Attention(config, index, causal)
        self.mlp_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = FeedForward(config)

    def forward(self, x: Tensor, rotary: RotaryEmbedding, context: AttentionContext) -> Tensor:
        x = self.attention(x, self.attention_norm, rotary, context)
        return apply_in_row_chunks(self.mlp, x, self.mlp_norm, context.operators)


class Expert(nn.Module):
    def __init__(self, config: YuE2Config, causal: bool) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(Layer(config, index, causal) for index in range(config.num_hidden_layers))

    def forward(self, x: Tensor, positions: Tensor, context: AttentionContext) -> Tensor:
        """(rows, hidden) at (rows,) positions → (rows, hidden), before the final norm. It may overwrite `x`."""
        config = self.config
        rotary = RotaryEmbedding(positions, config.head_dim, config.rope_theta, config.max_position_embeddings, x.dtype)
        for layer_index, layer in enumerate(self.layers):
            x = context.run_layer(layer_index, layer, x, rotary)
        return x


class FullSequenceContext(AttentionContext):
    """One song run from its start. Nothing is changed in place, so gradients flow through it."""

    def __init__(self) -> None:
        self.layers: dict[int, Tensor] = {}  # (2, kv_heads, length, dim)

    def attend(self, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> Tensor:
        keys, values = self.append(layer_index, keys, values)
        mask = causal_mask(len(queries), keys.shape[1], keys.device) if causal else None
        return attention(queries, keys, values, mask)

    def append(self, layer_index: int, keys: Tensor, values: Tensor) -> Tensor:
        """Returns the layer's keys and values so far."""
        new = torch.stack([keys, values]).transpose(1, 2)
        self.layers[layer_index] = torch.cat([self.layers[layer_index], new], 2) if layer_index in self.layers else new
        return self.layers[layer_index]


class YuE2Model(Pretrained, library_name="yue2", pipeline_tag="text-to-audio"):
    model_type = "yue2"
    config_class = YuE2Config
    nano = Path(__file__).parent / "nano"
    extra_files = (tokenizer.FILE_NAME,)
    config: YuE2Config
    frame_embedding: Tensor

    def __init__(self, config: YuE2Config) -> None:
        super().__init__()
        self.config = config
        hidden = config.hidden_size
        self.token_embedding = nn.Embedding(config.vocab_size, hidden)
        self.token_expert = Expert(config, causal=True)
        self.acoustic_expert = Expert(config, causal=False)
        self.norm = RMSNorm(hidden, config.rms_norm_eps)
        # The vocabulary's head in two parts, since each phase reads only its own.
        self.score_head = nn.Linear(hidden, config.vocabulary.music_end, bias=False)
        self.code_head = nn.Linear(hidden, config.vocab_size - config.vocabulary.music_end, bias=False)
        self.latent_embedding = nn.Linear(config.latent_dim, hidden)
        self.time_embedding = nn.Sequential(nn.Linear(TIME_FEATURES, hidden), nn.SiLU(), nn.Linear(hidden, hidden))
        self.register_buffer("frame_embedding", torch.empty(config.max_latent_frames, hidden))
        self.velocity_head = nn.Linear(hidden, config.latent_dim)
        if not self.frame_embedding.is_meta:
            self._initialize()

    def forward(self, tokens: Tensor, latents: Tensor, time: float) -> tuple[Tensor, Tensor]:
        """One song's (length,) ids and noisy (frames, latent_dim) latents → its next-token logits and its velocity."""
        context = FullSequenceContext()
        hidden = self.compute_hidden_states(tokens, torch.arange(len(tokens), device=tokens.device), context)
        logits = torch.cat([self.score_head(hidden), self.code_head(hidden)], dim=-1)
        return logits, self.compute_velocity(latents, time, len(tokens), context)

    def compute_hidden_states(self, tokens: Tensor, positions: Tensor, context: AttentionContext) -> Tensor:
        """(rows,) ids → the (rows, hidden) states from which the heads predict each next token."""
        return self.norm(self.token_expert(self.token_embedding(tokens), positions, context))

    def compute_velocity(self, latents: Tensor, time: float, start: int, context: AttentionContext) -> Tensor:
        """dz/dt for (frames, latent_dim) latents at a time from 0 (clean) to 1 (noise), after `start` tokens."""
        x = self.embed_latents(latents, time)
        positions = start + torch.arange(len(x), device=x.device)
        return self.velocity_head(self.norm(self.acoustic_expert(x, positions, context)[1:-1]))

    def embed_latents(self, latents: Tensor, time: float) -> Tensor:
        """The (frames + 2, hidden) input of the acoustic expert: an empty slot opens and closes the frames."""
        slots = F.pad(latents, (0, 0, 1, 1))
        index = torch.arange(len(slots), device=slots.device)
        tau = float(compute_model_time(time, self.config.timestep_shift, slots.dtype))
        phases = tau * compute_frequencies(TIME_FEATURES // 2, slots.device)
        x = self.latent_embedding(slots) + self.time_embedding(torch.cat([phases.cos(), phases.sin()]).to(slots)[None])
        return x + self.frame_embedding[index.clamp(max=self.config.max_latent_frames - 1)]

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.weight.dtype

    def released_state(self) -> dict[str, Tensor]:
        return weights.to_released(self.state_dict())

    def from_released(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        return weights.from_released(name, read, self.config.vocabulary.music_end)

    def _initialize(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.01)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        frames, hidden = self.frame_embedding.shape
        phases = torch.arange(frames)[:, None] * compute_frequencies(hidden // 2, self.device)
        self.frame_embedding.copy_(torch.stack([phases.sin(), phases.cos()], dim=-1).flatten(1))


def compute_model_time(time: float, shift: float, dtype: torch.dtype) -> Tensor:
    """The network's time input. It passes through its logit, whose rounding the released songs depend on."""
    logit = torch.tensor(time, dtype=torch.float64).logit().clamp(-20, 20)
    unshifted = logit.to(dtype).sigmoid()
    return shift * unshifted / (1 + (shift - 1) * unshifted)


def compute_frequencies(count: int, device: torch.device) -> Tensor:
    """A sinusoidal embedding's frequencies, from 1 down towards 1/10000."""
    return torch.exp(-math.log(10_000) * torch.arange(count, device=device, dtype=torch.float32) / count)
