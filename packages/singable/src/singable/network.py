"""The paper's model (figure 5): BART, with length prompts and note embeddings in, and three heads on its encoder.

The countdown and the pointer are ours. They tell the decoder what the paper's learns from seven million lines: how
many syllables are left, and which note comes next.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from singable.bart import Bart, KeysValues
from singable.melody import MAX_PHRASE
from singable.prompts import MAX_LINES, NOTE_SIZES

ADAPTED = r"(en|de)coder\.layers\.\d+\..*(_proj|fc1|fc2)"
HEADS = ("stress", "importance", "vowel_length")
NARROW = 32  # Note tables as wide as BART would take half of the adapter.


class Additions(nn.Module):
    """All that is not BART's. It starts out changing nothing but the length prompts."""

    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.lengths = nn.Embedding(MAX_PHRASE + 1, width, padding_idx=0)
        self.notes = nn.ModuleList(nn.Embedding(size, NARROW) for size in NOTE_SIZES.values())
        self.widen_notes = nn.Linear(NARROW, width)
        self.heads = nn.Linear(width, 3 * len(HEADS))
        self.syllables_left = nn.Embedding(MAX_PHRASE + 1, width)
        self.lines_left = nn.Embedding(MAX_LINES + 1, width)
        self.pointer = nn.Sequential(nn.Linear(width, NARROW), nn.Linear(NARROW, width, bias=False))
        self.token_bias = nn.Parameter(torch.zeros(vocabulary))
        with torch.no_grad():
            self.lengths.weight.mul_(0.03)
            for module in (self.notes, self.syllables_left, self.lines_left, self.pointer[1]):
                for weight in module.parameters():
                    weight.zero_()


class Encoded(NamedTuple):
    states: Tensor  # (batch, positions, width)
    memory: list[KeysValues]
    present: Tensor | None  # (batch, positions): false on padding.


class LyricsNetwork(nn.Module):
    def __init__(self, bart: Bart) -> None:
        super().__init__()
        self.bart, self.added = bart, Additions(bart.config.d_model, bart.config.vocab_size)

    def encode(self, sources: Tensor, present: Tensor | None = None) -> Encoded:
        """sources: (batch, positions, fields of a `Source`)."""
        tokens, lengths, *note = sources.unbind(-1)
        notes = self.added.widen_notes(sum(table(x) for table, x in zip(self.added.notes, note, strict=True)))
        is_note = (note[1] > 0)[..., None]
        states = self.bart.encode(self.bart.shared(tokens) + self.added.lengths(lengths) + notes * is_note, present)
        return Encoded(states, self.bart.memory(states), present)

    def decode(
        self, steps: Tensor, encoded: Encoded, past: Sequence[KeysValues] = ()
    ) -> tuple[Tensor, list[KeysValues]]:
        """(batch, steps, fields of a `Step`) → (batch, steps, width), and the `past` for the next call."""
        tokens, syllables_left, lines_left, next_note = steps.unbind(-1)
        notes = encoded.states.take_along_dim(next_note[..., None], dim=1)
        x = self.bart.shared(tokens) + self.added.syllables_left(syllables_left) + self.added.lines_left(lines_left)
        x = x + self.added.pointer(notes) * (next_note > 0)[..., None]
        return self.bart.decode(x, encoded.memory, encoded.present, past)

    def output_layer(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Its weight and bias for just these tokens. Lyrics need a fraction of BART's."""
        return self.bart.shared(tokens), self.added.token_bias[tokens]

    def attributes(self, states: Tensor) -> Tensor:
        """(…, width) of notes → (…, heads, 3) logits of their syllables' classes."""
        return self.added.heads(states).unflatten(-1, (len(HEADS), 3))
