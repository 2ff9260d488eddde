"""A loss that tells the decoder where to listen. It is not in the paper, and adds no weights.

The encoder's positions are only relative, and cross-attention has none. A model must therefore find out by itself how
to number its frames and look them up, and until then it learns little. A short run cannot wait for that.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from sheetsage2.config import SheetSage2Config
from sheetsage2.events import decode
from sheetsage2.network import Projections
from sheetsage2.notices import Notices
from sheetsage2.timing import Clock


def token_frames(config: SheetSage2Config, tokens: Sequence[int]) -> Tensor:
    """For each token, the encoder's frame at which its event happens. A shift belongs to the event that it leads to."""
    vocabulary, backbone = config.vocabulary, config.backbone_config
    clock = Clock(decode(vocabulary, tokens, Notices()), vocabulary.window_seconds)
    steps = accumulate(vocabulary.shift.index(token) if token in vocabulary.shift else 0 for token in tokens)
    frames = torch.tensor([round(clock(step) * backbone.frame_rate) for step in steps])
    return frames.clamp(max=config.window_frames - 1)


class Alignment:
    """Of the first head of one cross-attention layer."""

    def __init__(self, attention: Projections) -> None:
        self.attention, self.seen = attention, list[Tensor]()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Keep the queries and keys of one forward pass."""
        layers = self.attention.q_proj, self.attention.k_proj
        hooks = [layer.register_forward_hook(lambda _, __, output: self.seen.append(output)) for layer in layers]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def losses(self, frames: Tensor) -> Tensor:
        """(batch, length) cross-entropies of its attention, against the frames that it should attend to."""
        queries, keys = (x.chunk(self.attention.layout.head_count, dim=-1)[0] for x in self.seen)
        scores = (queries @ keys.mT).float() / queries.shape[-1] ** 0.5
        return F.cross_entropy(scores.flatten(0, 1), frames.flatten(), reduction="none").view_as(frames)
