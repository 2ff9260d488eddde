"""What keeps a codebook in use, and alike on every rank (B.1 of the paper, after Zheng and Vedaldi's CVQ-VAE)."""

from typing import Any

import torch
import torch.distributed as distributed
import torch.nn.functional as F
from torch import Tensor

from yue2_base.training.task import Task

DECAY = 0.99  # ρ


def summed(x: Tensor) -> Tensor:
    """Over all ranks, in place."""
    if distributed.is_initialized():
        distributed.all_reduce(x)
    return x


def pooled(features: Tensor, tickets: Tensor, size: int) -> Tensor:
    """Of all ranks' (frames, dim) features, those with the lowest tickets: the same however the batch is split."""
    rows = torch.cat([tickets[:, None], features.detach()], dim=1)[tickets.argsort(stable=True)[:size]]
    if distributed.is_initialized():
        parts = [rows.new_empty(size, rows.shape[1]) for _ in range(distributed.get_world_size())]
        distributed.all_gather(parts, F.pad(rows, (0, 0, 0, size - len(rows)), value=torch.inf))
        rows = torch.cat(parts)
        rows = rows[rows[:, 0].argsort(stable=True)[:size]]
    return rows[rows[:, 0].isfinite(), 1:]


def revived(codebook: Tensor, usage: Tensor, anchors: Tensor) -> Tensor:
    """Equation 16: an entry that is rarely chosen moves to its anchor. `usage` averages each one's share of frames."""
    rate = torch.exp(-10 * len(codebook) * usage / (1 - DECAY) - 1e-3)
    return torch.lerp(codebook, anchors, rate[:, None])


class CodebookTask(Task):
    """Updates its codebooks after each optimiser step, and logs the share of their entries that is in use."""

    counts: Tensor | None = None  # How often each entry was chosen on this rank, in this step or held-out pass.

    def update_codebooks(self, counts: Tensor) -> None:
        """counts: (codebooks, entries), over all ranks in this step."""
        raise NotImplementedError

    def count(self, codes: Tensor, size: int) -> None:
        """codes: (frames, codebooks)."""
        counts = torch.stack([torch.bincount(column, minlength=size) for column in codes.T])
        self.counts = counts if self.counts is None else self.counts + counts

    def optimizer_step(self, *args: Any, **options: Any) -> None:
        super().optimizer_step(*args, **options)
        with torch.no_grad():
            self.update_codebooks(self._take_counts("utilisation"))

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        self._take_counts("held_out/utilisation")

    def _take_counts(self, name: str) -> Tensor:
        assert self.counts is not None
        counts, self.counts = summed(self.counts).float(), None
        self.log(name, counts.bool().float().mean(), batch_size=1, sync_dist=not self.training)
        return counts
