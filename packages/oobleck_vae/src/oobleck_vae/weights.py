"""Weight normalisation: checkpoints store a convolution as a length g and a direction v, the network as g·v/‖v‖."""

from collections.abc import Callable

import torch
from torch import Tensor


def fold(name: str, read: Callable[[str], Tensor]) -> Tensor:
    """One of the network's tensors, from the released ones."""
    if not name.endswith(".weight"):
        return read(name)
    length, direction = read(f"{name}_g").float(), read(f"{name}_v").float()
    weight = torch.empty(direction[:, :, None].shape, dtype=torch.float32, memory_format=torch.channels_last)
    return torch.mul(direction[:, :, None], (length / _norm(direction))[..., None], out=weight)


def unfold(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The network's tensors → released ones, which fold back to the same bits."""
    released = {}
    for name, tensor in state.items():
        if not name.endswith(".weight"):
            released[name] = tensor
            continue
        weight = tensor.squeeze(2).contiguous()
        if weight.is_meta:  # Only shapes are wanted, and arithmetic on this device is slow to import.
            released[f"{name}_g"], released[f"{name}_v"] = weight[:, :1, :1], weight
        else:
            length = _norm(weight)
            released[f"{name}_g"], released[f"{name}_v"] = length, weight.masked_fill(length == 0, 1)
    return released


def _norm(weight: Tensor) -> Tensor:
    """One norm for each index of axis 0, which in a transposed convolution is the input channel."""
    return torch.linalg.vector_norm(weight, dim=(1, 2), keepdim=True)
