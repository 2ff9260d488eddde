"""The transcriber's examples: a random window of a recording, a random prompt, and the tokens that answer it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sheetsage2.annotations import Interval
from sheetsage2.config import SheetSage2Config
from sheetsage2.labels import Labels
from sheetsage2.training.alignment import token_frames
from sheetsage2.training.augmentation import Augmentation
from sheetsage2.training.frame_facts import frame_facts
from sheetsage2.training.prepare import AUDIO, RATE, labels_of
from sheetsage2.training.targets import possible_tasks, window_tokens
from sheetsage2.vocabulary import Vocabulary
from yue2_base.training.feed import Examples, Random
from yue2_base.training.shards import Song

# The paper gives neither.
OPENING_SHARE = 0.25  # Of the windows, that start with the recording, as each transcription's first does.
FULLEST_SHARE = 0.5  # Of the prompts, that ask for all that is annotated, as the default one does.

LENGTH_STEP = 16  # Each new shape costs a CPU new kernels.


class Batch(NamedTuple):
    audio: Tensor  # (batch, window samples)
    tokens: Tensor  # (batch, length): the prompt, the events, `eos` and padding
    frames: Tensor  # (batch, length): where in the audio each token's event is
    facts: Tensor  # (batch, window frames, facts): see `frame_facts`


class Windows(Examples):
    """Of songs that have beats."""

    def __init__(
        self, songs: Sequence[Song], config: SheetSage2Config, augmentation: Augmentation | None = None
    ) -> None:
        super().__init__(songs)
        self.config, self.augmentation = config, augmentation

    def make(self, song: Song, random: Random) -> Batch:
        """One row."""
        config, labels = self.config, labels_of(song)
        first = self._first_sample(labels, song.length(AUDIO), random)
        audio = song.read(AUDIO, first, first + config.window_samples)
        span = first / RATE, (first + len(audio)) / RATE
        tokens = window_tokens(config.vocabulary, labels, drawn_tasks(known_throughout(labels, *span), random), *span)
        # Tokens that do not fit are cut off without an `eos`: the next window takes over where they run out.
        tokens = tokens[: config.max_output_seq_len]
        if self.augmentation:
            audio = self.augmentation(audio, self.songs[int(random.integers(len(self.songs)))], random)
        audio = F.pad(audio, (0, config.window_samples - len(audio)))
        return Batch(audio, torch.tensor(tokens), token_frames(config, tokens), frame_facts(config, labels, span[0]))

    def collate(self, examples: list[Batch]) -> Batch:
        audio, tokens, frames, facts = (
            pad_sequence([*rows], True, Vocabulary.pad) for rows in zip(*examples, strict=True)
        )
        spare = 0, min(-tokens.shape[1] % LENGTH_STEP, self.config.max_output_seq_len - tokens.shape[1])
        return Batch(audio, F.pad(tokens, spare, value=Vocabulary.pad), F.pad(frames, spare), facts)

    def _first_sample(self, labels: Labels, samples: int, random: Random) -> int:
        """At least half a window before the end. The window holds a beat, since the grammar has no empty sequence."""
        length, beats = self.config.window_samples, [int(beat * RATE) for beat in labels.beats or ()]
        first = 0 if random.random() < OPENING_SHARE else int(random.integers(max(samples - length // 2, 0) + 1))
        if bisect_left(beats, first) < bisect_left(beats, min(first + length, samples)):
            return first
        return int(random.choice([beat for beat in beats if 0 <= beat < samples]))


def known_throughout(labels: Labels, start: float, end: float) -> Labels:
    """Without the attributes that have a gap among this span's beats: the tokens cannot say "not annotated"."""
    beats = [beat for beat in labels.beats or () if start <= beat < end]
    middles = [(beat + following) / 2 for beat, following in pairwise(beats)]

    def has_gap(intervals: Sequence[Interval]) -> bool:
        near = [each for each in intervals if each.start < end and start < each.end]
        return not all(any(each.start <= time < each.end for each in near) for time in middles)

    gapped: dict[str, Any] = {
        name: None for name in ("keys", "chords", "sections") if has_gap(vars(labels)[name] or ())
    }
    return replace(labels, **gapped)


def drawn_tasks(labels: Labels, random: Random) -> list[str]:
    """The fullest prompt that the labels can answer, or else each field by the toss of a coin."""
    fields = possible_tasks(labels)
    if random.random() < FULLEST_SHARE:
        return ["timestamp", *(tasks[0] for tasks in fields)]
    return ["timestamp", *(tasks[random.integers(len(tasks))] for tasks in fields if random.random() < 0.5)]
