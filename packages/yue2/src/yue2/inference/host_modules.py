"""Replacements for modules whose weights stay in host memory. They compute the same values."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MemoryMappedEmbedding(nn.Module):
    """Reads its rows from the checkpoint file, and so from the host's page cache."""

    def __init__(self, read_weight: Callable[[], Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self.read_weight, self.dtype = read_weight, dtype

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.read_weight()[token_ids.cpu()].to(token_ids.device, self.dtype)


class PinnedEmbedding(nn.Module):
    """The GPU reads its rows directly from pinned host memory, which a CUDA graph can capture."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.pinned_weight = torch.empty(weight.shape, dtype=dtype, pin_memory=True).copy_(weight)
        raw = self.pinned_weight.view(torch.uint8)
        interface = {"shape": tuple(raw.shape), "typestr": "|u1", "data": (raw.data_ptr(), False), "version": 2}
        self.device_view = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface)).view(dtype)

    def forward(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self.device_view)


class StreamedLinear(nn.Linear):
    """Copies its weight from pinned host memory to the GPU for each use."""

    def __init__(self, layer: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.device, self.bias = layer.weight.device, layer.bias
        self.pinned_weight = torch.empty_like(layer.weight, device="cpu", pin_memory=True).copy_(layer.weight)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.pinned_weight.to(self.device, non_blocking=True)
