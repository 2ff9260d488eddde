"""Help for a small model in finding its place in the score. This is ours, and not the paper's.

The paper's two losses say only indirectly which note is due, and a CPU affords few steps. So in one layer of
each expert, two heads are shown which note and which chord to attend to, and the values are made to spell out the facts
by which they can find them. The network gains no weights, and nothing changes in inference.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from yue2.config import YuE2Config
from yue2.training.cues import FACTS, IGNORED
from yue2.training.examples import Example
from yue2.training.objective import AttentionInputs, PackedContext
from yue2_base import InputError

FRAME_FACTS, POINTERS = ("bar", "place", "end"), ("to_note", "to_chord")
SHARPNESS = 3  # From values to logits.
STRIDE = 7  # Of the frames whose attention is checked. No usual sixteenth has so many.


@dataclass
class Guide:
    """Extra losses on songs that are played in strict tempo from time zero, as those of `yue2 corpus` are.

    Args:
        weight: Of each of them. With zero there are none.
        layer: The one that is guided, counted from zero.
    """

    weight: float = 0
    layer: int = 3

    def check(self, config: YuE2Config) -> None:
        is_wide = config.num_key_value_heads * config.head_dim >= sum(FACTS.values()) and config.num_attention_heads > 1
        if self.weight and not (is_wide and 0 <= self.layer < config.num_hidden_layers):
            raise InputError(
                f"the guide needs layer {self.layer}, with two heads and {sum(FACTS.values())} value channels"
            )


def errors(songs: Sequence[Example], context: PackedContext) -> dict[str, tuple[Tensor, int]]:
    """The sums and numbers of the cross-entropies of each fact and each head, in the expert that ran in `context`."""
    is_acoustic, nothing = context.prefix is not None, (context.recorded_inputs[0].values[:0].sum().float(), 0)
    side = "slot" if is_acoustic else "code"
    names = [
        *(f"{side}_{name}" for name in (*FRAME_FACTS, *POINTERS)),
        *(f"score_{x}" for x in FACTS if not is_acoustic),
    ]
    totals = dict.fromkeys(names, nothing)  # Every rank has them all, whatever its songs.
    for song, heads in zip(songs, context.recorded_inputs, strict=True):
        for name, logits, wanted in _questions(song, heads, side):
            total, count = totals[name]
            error = F.cross_entropy(logits.float(), wanted, reduction="sum")
            totals[name] = total + error, count + int((wanted != IGNORED).sum())
    return totals


def _questions(song: Example, heads: AttentionInputs, side: str) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each as its name, (rows, classes) logits and (rows,) answers."""
    if song.cues is None:
        return
    (token_facts, frame_facts, pointers), (queries, keys, values) = song.cues, heads
    spelled = SHARPNESS * values.flatten(1)[:, : sum(FACTS.values())]
    facts = dict(zip(FACTS, spelled.split(list(FACTS.values()), dim=1), strict=True))
    first = 1  # The row of frame 0: slot 0 is empty,
    if side == "code":  # and MUSIC_START predicts the first code.
        first = song.score_start + len(token_facts) + 1
        for (name, logits), wanted in zip(facts.items(), token_facts.T, strict=True):
            yield f"score_{name}", logits[song.score_start : first - 1], wanted
        if len(values) < first + len(frame_facts):  # A task without codes.
            return
    for (name, logits), wanted in zip(facts.items(), frame_facts.T, strict=True):
        if name in FRAME_FACTS:
            yield f"{side}_{name}", logits[first:][: len(wanted)], wanted
    frames = torch.arange(len(pointers) - 1, -1, -STRIDE, device=keys.device)
    for head, (name, tokens) in enumerate(zip(POINTERS, pointers[frames].T, strict=True)):
        kv_head = head * keys.shape[1] // queries.shape[1]
        scores = queries[first + frames, head] @ keys[:, kv_head].T / keys.shape[-1] ** 0.5
        if side == "code":
            scores = scores.masked_fill(
                torch.arange(len(keys), device=keys.device) > first + frames[:, None], -torch.inf
            )
        yield f"{side}_{name}", scores, torch.where(tokens == IGNORED, IGNORED, song.score_start + tokens)
