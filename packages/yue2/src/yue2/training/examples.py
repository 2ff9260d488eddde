"""Prepared songs → training sequences: a task for each song, dropped conditions, and whole songs packed into rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from yue2 import prompts
from yue2.protocol import SongRequest
from yue2.tokenizer import Tokenizer
from yue2.training.cues import IGNORED, Cues, cues
from yue2_base import InputError
from yue2_base.training.feed import Examples, Random
from yue2_base.training.shards import Song
from yue2_score import Score

OPEN_ROWS = 8  # A song goes into the first of these that has room.

logger = logging.getLogger(__name__)


@dataclass
class Mixture:
    """How often each task of the paper's Table 14 is drawn, and how often conditions are dropped.

    Args:
        full: The weight of score, codes and latents.
        no_planning: The weight of codes and latents.
        no_codes: The weight of score and latents.
        direct: The weight of latents alone.
        melody_only: The share of scores that come without chords, after the melody instruction.
        drop_style: The share of songs that lose their style alone.
        drop_lyrics: The share that lose their lyrics alone.
        drop_both: The share that get the prompt that guidance steers away from.
        time_mean: Of the logit of the flow's time, which is normal. At time 1 there is only noise.
        time_spread: Its standard deviation.
        phrase_bars: A score whose sections, an intro aside, are not multiples of this is performed, but not learned.
    """

    full: float = 1
    no_planning: float = 1
    no_codes: float = 1
    direct: float = 1
    melody_only: float = 0.25
    drop_style: float = 0.05
    drop_lyrics: float = 0.05
    drop_both: float = 0.1
    time_mean: float = 0
    time_spread: float = 1
    phrase_bars: int = 1

    def __post_init__(self) -> None:
        drops = self.drop_style, self.drop_lyrics, self.drop_both
        if min(self.full, self.no_planning, self.no_codes, self.direct, self.melody_only, *drops) < 0:
            raise InputError("the mixture's weights and shares cannot be negative")
        if max(self.melody_only, sum(drops)) > 1:
            raise InputError("melody_only, and the three shares of dropped conditions together, cannot exceed 1")
        if self.phrase_bars < 1:
            raise InputError("phrase_bars must be at least 1")

    def learns(self, abc: str) -> bool:
        if self.phrase_bars == 1:
            return True
        score = Score.from_abc(abc)
        sections = zip(score.sections, score.section_bars(), strict=False)
        lengths = [len(bars) for section, bars in sections if section.label != "intro"] or [len(score.meters)]
        return not any(length % self.phrase_bars for length in lengths)


class Draw(NamedTuple):
    """A song, with the parts that its task has."""

    song: Song
    score: bool
    codes: bool


class Example(NamedTuple):
    """One song as the network takes it. Without a flow to learn, it has no frames."""

    tokens: Tensor  # (length,)
    targets: Tensor  # (length,): the token after each, or IGNORED where that is part of the prompt.
    latents: Tensor  # (frames, latent_dim), clean
    noise: Tensor  # (frames, latent_dim)
    time: float
    score_start: int
    cues: Cues | None


def text_of(song: Song, field: str) -> str:
    """Texts are stored as bytes, so that they stay on disk."""
    return song.read(field).numpy().tobytes().decode()


class SongExamples(Examples):
    """One example is a row: whole songs in at most `context` positions, or without `pack` one song."""

    def __init__(
        self,
        songs: Sequence[Song],
        tokenizer: Tokenizer,
        mixture: Mixture,
        context: int,
        flow: bool,
        pack: bool = True,
        cued: bool = False,
    ) -> None:
        self.tokenizer, self.mixture, self.context = tokenizer, mixture, context
        self.flow, self.pack, self.cued = flow, pack, cued
        usable = [song for song in songs if self._tasks(song)]
        self.lengths = {song: self._text_lengths(song) for song in usable}
        needs = {song: max(map(self._length, self._tasks(song))) for song in usable}
        super().__init__([song for song in usable if needs[song] <= context])
        if not usable:
            raise InputError("the mixture has no task that these songs' scores and codes can train")
        if not self.songs:
            shortest = f"the shortest needs {min(needs.values()):,}"
            raise InputError(f"no song fits the context of {context:,}; {shortest}, so cut them into pieces")
        for cause, left_out in {
            "have neither score nor codes": [song for song in songs if song not in needs],
            f"do not fit the context of {context:,}": [song for song in usable if needs[song] > context],
        }.items():
            if left_out:
                logger.warning(f"warning: {len(left_out)} songs {cause} and are left out, such as {left_out[0].name}")

    def epoch(self, random: Random) -> list[list[Draw]]:
        rows: list[list[Draw]] = []
        room: list[int] = []
        for song in super().epoch(random):
            tasks = self._tasks(song)
            weights = np.array(list(tasks.values()))
            draw = list(tasks)[random.choice(len(tasks), p=weights / weights.sum())]
            open_rows = range(max(0, len(rows) - OPEN_ROWS), len(rows)) if self.pack else ()
            row = next((row for row in open_rows if room[row] >= self._length(draw)), len(rows))
            if row == len(rows):
                rows.append([])
                room.append(self.context)
            rows[row].append(draw)
            room[row] -= self._length(draw)
        return rows

    def make(self, item: list[Draw], random: Random) -> list[Example]:
        return [self.example(draw, random) for draw in item]

    def collate(self, examples: list[list[Example]]) -> list[Example]:
        """Sequences lie end to end, so rows need no padding."""
        return [example for row in examples for example in row]

    def example(self, draw: Draw, random: Random) -> Example:
        song, mixture, vocabulary = draw.song, self.mixture, self.tokenizer.vocabulary
        has_chords = "score" in song and random.random() >= mixture.melody_only
        cot = "off" if not draw.score else "full" if has_chords else "melody"
        abc = text_of(song, "score" if has_chords else "melody") if draw.score else ""
        score = self.tokenizer.encode(abc)
        codes = (song.read("codes").long() + vocabulary.codes.start).tolist() if draw.codes else []
        shares = np.cumsum([mixture.drop_style, mixture.drop_lyrics, mixture.drop_both])
        dropped = ("style", "lyrics", "both", None)[np.searchsorted(shares, random.random(), side="right")]
        style, lyrics = ("" if field == dropped else text_of(song, field) for field in ("style", "lyrics"))
        opening = prompts.build_negative_prefix if dropped == "both" else prompts.build_prefix
        prefix = opening(SongRequest(style, lyrics, cot), self.tokenizer, score)
        tokens = torch.tensor([*prefix, *codes, vocabulary.music_end])
        targets = torch.full_like(tokens, IGNORED)
        first = len(prefix) - len(score) - 2
        if draw.score and mixture.learns(abc):  # With ABC_END. MUSIC_START is always given.
            targets[first - 1 : len(prefix) - 2] = tokens[first : len(prefix) - 1]
        if draw.codes:
            targets[len(prefix) - 1 : -1] = tokens[len(prefix) :]
        latents = song.read("latents", 0, None if self.flow else 0).float()
        noise = torch.from_numpy(random.standard_normal(latents.shape, dtype=np.float32))
        time = float(1 / (1 + np.exp(-random.normal(mixture.time_mean, mixture.time_spread))))
        found = cues(abc, self.tokenizer.get_byte_lengths(score), song.length("latents")) if self.cued and abc else None
        return Example(tokens, targets, latents, noise, time, first, found)

    def _tasks(self, song: Song) -> dict[Draw, float]:
        """A song that lacks a part gives each task without it."""
        mixture, tasks = self.mixture, dict[Draw, float]()
        weights = {(1, 1): mixture.full, (0, 1): mixture.no_planning, (1, 0): mixture.no_codes, (0, 0): mixture.direct}
        for (score, codes), weight in weights.items():
            draw = Draw(song, bool(score and "melody" in song), bool(codes and "codes" in song))
            if weight and (draw.score or draw.codes or self.flow):
                tasks[draw] = tasks.get(draw, 0) + weight
        return tasks

    def _text_lengths(self, song: Song) -> tuple[int, int]:
        """Tokens in the longest form of its prompt with all markers, and of its score."""
        request = SongRequest(text_of(song, "style"), text_of(song, "lyrics"), "melody")
        scores = [len(self.tokenizer.encode(text_of(song, form))) for form in ("score", "melody") if form in song]
        return len(prompts.build_prefix(request, self.tokenizer, [])) + 1, max(scores, default=0)

    def _length(self, draw: Draw) -> int:
        (prompt, score), frames = self.lengths[draw.song], draw.song.length("latents")
        return prompt + score * draw.score + frames * draw.codes + (frames + 2) * self.flow
