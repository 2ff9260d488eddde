"""Stage 4 (§3.3 and B.1 of the paper): stage 3's objectives, through the clustered vector quantizer."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from mert2.config import TokenizerConfig
from mert2.tokenizer import Quantized, Quantizer, SemanticTokenizer
from mert2.training.clusters import fit_clusters
from mert2.training.codebooks import DECAY, CodebookTask, pooled, revived
from mert2.training.crops import FRAME_RATE, Batch
from mert2.training.encoder import adapted, load_start, own_frames
from mert2.training.spectra import FRAME_SAMPLES
from mert2.training.statistics import excerpts
from mert2.training.supervised import Supervised, Weights
from yue2_base import InputError
from yue2_base.training.optimisers import primed
from yue2_base.training.shards import Shards
from yue2_base.training.task import Optimisation, Sound, State, part, rebuilt

COMMITMENT, TEMPERATURE = 0.5, 0.07
WHOLE = "whole"  # The subfolder that keeps the upper layers and the heads.


class Quantization(Supervised, CodebookTask):
    """The layers above the quantizer pass from the continuous states to the quantized ones.

    Args:
        optimisation: The optimiser and its schedule.
        weights: Of the supervised losses.
        start: The encoder to go on from.
        quantizer_layer: The number of blocks below the quantizer.
        codebook_size: The number of codes.
        codebook_dim: The width of an entry.
        gate_steps: Until the quantized states have taken over.
        frozen_steps: Until all that lies below the quantizer learns too.
        anchors: The most features, of all ranks, that a step draws anchors from and contrasts the entries with.
        max_seconds: Longer songs are cropped, and then have no lyrics. This becomes the tokenizer's context.
        clustered_start: Begin with k-means clusters of what the heads read. The quantizer must follow the last block.
    """

    model: SemanticTokenizer
    usage: Tensor

    def __init__(
        self,
        songs: Shards,
        optimisation: Optimisation,
        weights: Weights,
        start: str | None = None,
        quantizer_layer: int = 14,
        codebook_size: int = 32_768,
        codebook_dim: int = 32,
        gate_steps: int = 5000,
        frozen_steps: int = 20_000,
        anchors: int = 2048,
        max_seconds: float = 360,
        clustered_start: bool = False,
    ) -> None:
        if anchors < 2:
            raise InputError(f"anchors must be at least 2, not {anchors}")
        before = adapted(load_start(start, "finetune"), "causal", max_seconds)
        config = TokenizerConfig(
            **asdict(before.config),
            quantizer_layer=quantizer_layer,
            codebook_size=codebook_size,
            codebook_dim=codebook_dim,
        )
        model = rebuilt(
            SemanticTokenizer, config, before.state_dict() | Quantizer(config).state_dict(prefix="quantizer.")
        )
        model.checkpoint = before.checkpoint
        super().__init__(songs, optimisation, weights, model)
        self.gate_steps, self.frozen_steps, self.anchors = gate_steps, frozen_steps, anchors
        self.register_buffer("usage", torch.zeros(codebook_size))
        self.pool = torch.empty(0)
        if clustered_start:
            self._cluster(songs)

    @property
    def gate(self) -> float:
        """Held-out songs are measured as deployed: fully quantized."""
        return self.global_step / self.gate_steps if self.training and self.global_step < self.gate_steps else 1.0

    @property
    def is_frozen(self) -> bool:
        return self.global_step < self.frozen_steps

    def encode(self, batch: Batch) -> tuple[Quantized, Tensor]:
        """What the quantizer gives, and the last layer's states."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.is_frozen):
            continuous = self.model.below(batch.waveforms)
        quantized: Quantized = self.model.quantizer(continuous)
        mixed = torch.lerp(continuous, quantized.restored, self.gate)
        return quantized, [mixed, *self.model.above(mixed, batch.lengths)][-1]

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        quantized, states = self.encode(batch)
        codes, features, entries = (
            own_frames(x, batch) for x in (quantized.codes, quantized.features, quantized.entries)
        )
        self.count(codes[:, None], len(self.usage))
        self.pool = pooled(features, batch.frames["ticket"], self.anchors)
        losses = self.supervision(states, batch) | {
            "codebook": self.mean((entries - features.detach()).square().mean(1).sum(), len(codes)),
            "commitment": self.mean((features - entries.detach()).square().mean(1).sum(), len(codes)),
            "contrastive": contrastive_loss(quantized.codebook, self.pool),
        }
        loss = losses["loss"] + losses["codebook"] + COMMITMENT * losses["commitment"] + losses["contrastive"]
        if self.is_frozen and self.device_mesh is None:  # DDP waits for a gradient of every weight.
            loss = loss + sum(weight.flatten()[:0].sum() for weight in self._lower_weights())
        return losses | {"loss": loss} | ({"gate": loss.new_tensor(self.gate)} if self.training else {})

    def update_codebooks(self, counts: Tensor) -> None:
        self.usage.lerp_(counts[0] / counts.sum(), 1 - DECAY)
        weight: Tensor = self.model.quantizer.codebook
        codebook = F.normalize(weight.full_tensor() if isinstance(weight, DTensor) else weight)
        random = torch.Generator(codebook.device).manual_seed(self.global_step)
        drawn = torch.multinomial((codebook @ self.pool.T).softmax(1), 1, generator=random)[:, 0]
        codebook = revived(codebook, self.usage, self.pool[drawn])
        if distributed.is_initialized():
            distributed.broadcast(codebook, 0)
        weight.copy_(
            distribute_tensor(codebook, weight.device_mesh, weight.placements)
            if isinstance(weight, DTensor)
            else codebook
        )

    def configure_optimizers(self) -> Any:
        return primed(super().configure_optimizers())

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        super().on_before_optimizer_step(optimizer)
        for weight in self._lower_weights() if self.is_frozen else ():
            weight.grad = None  # With a gradient of zero, it would still decay.

    def export(self, state: State, folder: Path, final: bool) -> None:
        super().export(state, folder / WHOLE, final)
        rebuilt(SemanticTokenizer, self.model.config, part(state, "model")).deployed().save_pretrained(folder)

    def samples(self, folder: Path, songs: Shards) -> dict[str, Sound | str | Tensor]:
        return super().samples(folder / WHOLE, songs)

    @torch.no_grad()
    def _cluster(self, songs: Shards) -> None:
        config, heads = self.model.config, self.heads.spectra
        readout = torch.cat([x.weight * (getattr(self.weights, n) / x.out_features) ** 0.5 for n, x in heads.items()])
        if config.quantizer_layer != config.num_hidden_layers or config.codebook_dim > len(readout):
            wanted = f"quantizer_layer {config.num_hidden_layers}, and a codebook_dim of at most {len(readout)}"
            raise InputError(f"clustered_start needs {wanted}")
        context = int(config.context_seconds * FRAME_RATE) * FRAME_SAMPLES
        pieces = (piece for audio in excerpts(songs, "audio", FRAME_SAMPLES) for piece in audio.split(context))
        states = [self.model.below([piece])[0] for piece in pieces if len(piece) >= config.min_samples]
        fit_clusters(self.model.quantizer, torch.cat(states), readout)
        self.usage.fill_(1 / config.codebook_size)  # Or they would count as dead, and be replaced.

    def _lower_weights(self) -> Iterator[nn.Parameter]:
        for module in (self.model.subsampler, *self.model.layers[: self.model.config.quantizer_layer]):
            yield from module.parameters()


def contrastive_loss(codebook: Tensor, features: Tensor) -> Tensor:
    """Draws each entry to its share of the nearest features, and away from the farther half."""
    with torch.autocast(codebook.device.type, enabled=False):
        scores = codebook @ features.T / TEMPERATURE
        near = scores.topk(max(1, len(features) // len(codebook)), sorted=False).values.mean(1, keepdim=True)
        far = scores.topk(len(features) // 2, largest=False, sorted=False).values
        return -torch.cat([near, far], dim=1).log_softmax(1)[:, 0].mean()
