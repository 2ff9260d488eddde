"""The two losses of §2.4 on packed songs: next-token cross-entropy (equation 5) and flow matching (equation 6)."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from yue2.model import YuE2Model
from yue2.training.cues import IGNORED
from yue2.training.examples import Example
from yue2.training.fused_operators import FusedOperators, sum_cross_entropy
from yue2.training.packed_attention import (
    PackedKeyValues,
    attend_separately,
    attend_with_cudnn,
    can_use_cudnn,
    join_key_values,
)
from yue2_base.layers import get_compute_dtype
from yue2_base.operators import AttentionContext

CHUNK_LOGITS = 2**26
TRAINED_HEAD_CHUNK_FACTOR = 4  # On a GPU. Each chunk writes a whole weight gradient, so there should be few.
HEAD_ALIGNMENT = 64  # cuBLAS's fastest kernels need aligned rows of logits.
MIN_FUSED_HIDDEN_SIZE = 1024  # A narrower model does not repay the compilation time.


class AttentionInputs(NamedTuple):
    """One song's (rows, heads, dim) queries and values in one layer, and all the keys that those queries attend to."""

    queries: Tensor
    keys: Tensor
    values: Tensor


class PackedContext(AttentionContext):
    """One expert's pass over songs that are packed end to end. Each attends separately, so no mask is built.

    Args:
        lengths: Each song's row count.
        recorded_layer: The index of the layer whose attention inputs are kept in `recorded_inputs`.
        prefix: For the acoustic expert, the context of the same songs' tokens.
        stores_key_values: Whether this context will be another's `prefix`.
    """

    def __init__(
        self,
        model: YuE2Model,
        lengths: Sequence[int],
        recorded_layer: int | None = None,
        prefix: PackedContext | None = None,
        stores_key_values: bool = False,
    ) -> None:
        self.lengths, self.recorded_layer, self.prefix = list(lengths), recorded_layer, prefix
        self.stores_key_values = stores_key_values
        self.key_values: dict[int, PackedKeyValues] = {}
        self.recorded_inputs: list[AttentionInputs] = []
        self.is_fused = can_fuse(model)
        self.uses_cudnn = self.is_fused and can_use_cudnn(model.device, model.config)
        if self.is_fused:
            self.operators = FusedOperators()
        # Adapters are trained where memory is scarce, so they recompute attention instead of storing its output.
        self.caches_results = model.norm.weight.requires_grad and torch.is_grad_enabled()
        self.result_caches: defaultdict[int, list[Any]] = defaultdict(list)

    def attend(self, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> Tensor:
        queries, own = queries.to(values.dtype), PackedKeyValues(keys.to(values.dtype), values, self.lengths)
        prefix = None if causal or self.prefix is None else self.prefix.key_values[layer_index]
        # Activation checkpointing calls this again, and the first call's tensors must remain.
        if self.stores_key_values:
            self.key_values.setdefault(layer_index, own)
        if layer_index == self.recorded_layer and not self.recorded_inputs:
            song_keys = (keys for keys, _ in join_key_values(own, prefix))
            songs = zip(queries.split(self.lengths), song_keys, values.split(self.lengths), strict=True)
            self.recorded_inputs = [AttentionInputs(*song) for song in songs]
        if not self.uses_cudnn:
            return attend_separately(queries, own, prefix)
        return attend_with_cudnn(queries, own, prefix, self.result_caches[layer_index] if self.caches_results else None)

    def run_expert(self, expert: nn.Module, x: Tensor, start_positions: Sequence[int]) -> Tensor:
        """With fused operators the residual stream is in bfloat16, as in inference."""
        spans = zip(start_positions, self.lengths, strict=True)
        positions = torch.cat([torch.arange(start, start + length, device=x.device) for start, length in spans])
        return expert(x.bfloat16() if self.is_fused else x, positions, self)


def can_fuse(model: YuE2Model) -> bool:
    return (
        model.device.type == "cuda"
        and get_compute_dtype(model.norm.weight) == torch.bfloat16
        and model.config.hidden_size >= MIN_FUSED_HIDDEN_SIZE
    )


def run_token_expert(
    model: YuE2Model, songs: Sequence[Example], recorded_layer: int | None = None, for_flow: bool = True
) -> tuple[Tensor, PackedContext]:
    """The (tokens, hidden) states that predict each next token, and their context, which `for_flow` makes a prefix."""
    context = PackedContext(model, [len(song.tokens) for song in songs], recorded_layer, stores_key_values=for_flow)
    embeddings = model.token_embedding(torch.cat([song.tokens for song in songs]))
    return model.norm(context.run_expert(model.token_expert, embeddings, [0] * len(songs))), context


def run_acoustic_expert(
    model: YuE2Model, songs: Sequence[Example], prefix: PackedContext
) -> tuple[Tensor, PackedContext]:
    """The (frames, latent_dim) velocities at z_t = (1 − t) z_0 + t ε for all songs' frames, and their context."""
    context = PackedContext(model, [len(song.latents) + 2 for song in songs], prefix.recorded_layer, prefix)
    slots = torch.cat(
        [model.embed_latents((1 - song.time) * song.latents + song.time * song.noise, song.time) for song in songs]
    )
    hidden = context.run_expert(model.acoustic_expert, slots, prefix.lengths)
    return model.velocity_head(model.norm(torch.cat([rows[1:-1] for rows in hidden.split(context.lengths)]))), context


def compute_flow_loss(songs: Sequence[Example], velocities: Tensor) -> tuple[Tensor, int]:
    """The sum of the squared errors, and their count."""
    expected = torch.cat([song.noise - song.latents for song in songs])
    return F.mse_loss(velocities.float(), expected, reduction="sum"), expected.numel()


def compute_token_losses(model: YuE2Model, songs: Sequence[Example], hidden: Tensor) -> dict[str, tuple[Tensor, int]]:
    """For score and codes, the sum of the cross-entropies and their count. As in sampling, each has its own head."""
    targets, first_code = torch.cat([song.targets for song in songs]), model.config.vocabulary.music_end
    is_code, is_fused = targets >= first_code, can_fuse(model)
    # Both synchronize with the host, so they come before the work of either head is queued.
    score_rows, code_rows = ((targets != IGNORED) & ~is_code).nonzero()[:, 0], is_code.nonzero()[:, 0]
    return {
        name: compute_cross_entropy(head, hidden.index_select(0, rows), targets[rows] - first_id, is_fused)
        for name, head, rows, first_id in [
            ("score", model.score_head, score_rows, 0),
            ("codes", model.code_head, code_rows, first_code),
        ]
    }


def compute_cross_entropy(head: nn.Linear, hidden: Tensor, targets: Tensor, is_fused: bool) -> tuple[Tensor, int]:
    """In chunks whose logits are recomputed in the backward pass: those of a full context would take 15 GB."""
    weight: Tensor = head.weight
    chunk_size = max(1, CHUNK_LOGITS // head.out_features)
    if is_fused:
        hidden, weight = hidden.bfloat16(), weight.bfloat16()
        if head.weight.requires_grad:  # A frozen head is not worth the memory of a padded copy.
            weight = F.pad(weight, (0, 0, 0, -len(weight) % HEAD_ALIGNMENT))
            chunk_size *= TRAINED_HEAD_CHUNK_FACTOR

    def sum_chunk(rows: Tensor, expected: Tensor) -> Tensor:
        if is_fused:  # A copy, because the compiler would specialize on the offset of a view.
            return sum_cross_entropy(F.linear(rows, weight), expected.clone(), head.out_features)
        return F.cross_entropy(head(rows).float(), expected, reduction="sum")

    if len(targets) <= chunk_size:
        return sum_chunk(hidden, targets), len(targets)
    chunks = zip(hidden.split(chunk_size), targets.split(chunk_size), strict=True)
    return torch.stack([checkpoint(sum_chunk, *chunk, use_reentrant=False) for chunk in chunks]).sum(), len(targets)
