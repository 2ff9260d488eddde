"""The network that SongEval and SongBench put on MuQ's features. Its attributes have the released tensors' names."""

from pathlib import Path
from typing import Self

import torch
from einops import rearrange
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from yue2_base import InputError, commands

LAYERS, HEADS = 4, 8
BLOCK_FRAMES = 1024


class Head(nn.Module):
    def __init__(self, width: int, outputs: int, scale: tuple[float, float]) -> None:
        super().__init__()
        self.scale = scale
        self.ffd = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))
        self.attn = nn.Sequential(*(SelfAttention(width) for _ in range(LAYERS)))
        self.fc = nn.Linear(2 * width, outputs)

    @classmethod
    def from_file(cls, path: Path, outputs: int, scale: tuple[float, float]) -> Self:
        try:
            tensors = load_file(path)
        except SafetensorError as error:
            cause = "a Git LFS pointer; run `git lfs pull`" if _is_pointer(path) else f"not whole safetensors ({error})"
            raise InputError(f"{path} is {cause}") from None
        if "fc.weight" not in tensors or tensors["fc.weight"].ndim != 2:
            raise InputError(f"{path} is not a SongEval or SongBench head: it has no fc.weight")
        found, joined = tensors["fc.weight"].shape
        if found != outputs:
            raise InputError(f"{path} gives {found} scores, not {outputs}: it is another judge's file")
        head = cls(joined // 2, outputs, scale)
        try:
            head.load_state_dict(tensors)
        except RuntimeError as error:
            raise InputError(f"{path} does not fit the head: {commands.describe(error)}") from None
        return head.eval()

    def forward(self, features: Tensor) -> Tensor:
        """(batch, frames, width) → (batch, outputs), within `scale`."""
        features = self.ffd(features)
        pooled = torch.cat([self.attn(features).mean(1), features.amax(1)], dim=1)
        low, high = self.scale
        return (high - low) / 2 * self.fc(pooled).tanh() + (high + low) / 2


class SelfAttention(nn.MultiheadAttention):
    """The parent's weights, without its inference path, which holds a score for every pair of frames."""

    def __init__(self, width: int) -> None:
        super().__init__(width, HEADS)

    def forward(self, frames: Tensor) -> Tensor:  # type: ignore[override]
        queries, keys, values = F.linear(frames, self.in_proj_weight, self.in_proj_bias).chunk(3, dim=2)
        return self.out_proj(attend(queries, keys, values, HEADS))


def attend(queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    """Attention on (batch, frames, width), in memory that grows with the frames and not with their square."""
    queries, keys, values = (rearrange(x, "b t (h d) -> b h t d", h=heads) for x in (queries, keys, values))
    # In blocks, because not every device has a fused kernel for float32.
    blocks = [F.scaled_dot_product_attention(block, keys, values) for block in queries.split(BLOCK_FRAMES, dim=2)]
    return rearrange(torch.cat(blocks, dim=2), "b h t d -> b t (h d)")


def _is_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(13) == b"version https"
