"""The mean and the spread of each channel in the training data."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from yue2_base.training.shards import Song

SONGS, FRAMES = 64, 750  # At most.


class Standardize(nn.Module):
    """Brings the channels to one scale, so that no target outweighs another."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return (x.float() - self.mean) / self.std


def excerpts(songs: Sequence[Song], field: str, rows_per_frame: int = 1) -> Iterator[Tensor]:
    """The middles of songs from all over the data. Every rank gets the same."""
    rows = FRAMES * rows_per_frame
    for song in songs[:: -(-len(songs) // SONGS)]:
        start = max(0, (song.length(field) - rows) // 2)
        yield song.read(field, start, start + rows)


def statistics(features: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """The (channels,) mean and deviation of (frames, channels) features. A nearly constant channel is not blown up."""
    std, mean = torch.std_mean(torch.cat(list(features)).float(), dim=0)
    return mean, std.clamp(min=max(float(std.mean()) / 2, 1e-3))
