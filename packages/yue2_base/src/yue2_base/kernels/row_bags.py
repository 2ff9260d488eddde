"""Vector-matrix products as `embedding_bag`, whose x86 kernel prefetches its rows and accumulates in float32."""

import torch
from torch import Tensor


class RowBags:
    """Fixed (bags, rows) indices into a table, in the form that the operator takes."""

    def __init__(self, indices: Tensor) -> None:
        self.indices = indices.int().flatten()
        self.offsets = torch.arange(0, indices.numel(), indices.shape[1], dtype=torch.int32)

    def sum_rows(self, table: Tensor, weights: Tensor) -> Tensor:
        """(bags, width) weighted sums of the rows of `table`, with one of `weights` for each index."""
        return torch.embedding_bag(table, self.indices, self.offsets, per_sample_weights=weights.reshape(-1))[0]
