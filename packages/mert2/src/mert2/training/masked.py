"""Stages 1, 2-FS and 2 (§3.1 and §3.3 of the paper): predict the cached target codes where the audio is masked."""

import re
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert2.config import MERT2Config
from mert2.model import MERT2
from mert2.training.crops import FRAME_RATE, Batch, Crops, Masking
from mert2.training.encoder import EncoderTask, adapted, load_heads, load_start, own_frames
from mert2.training.hearing import Hearing
from mert2.training.spectra import FRAME_SAMPLES
from mert2.training.statistics import excerpts, statistics
from yue2_base import InputError
from yue2_base.layers import Linear
from yue2_base.training.shards import Shards
from yue2_base.training.task import Optimisation

REMEDY = "run `mert2 prepare` with --targets"
BRANCH_ENDS = re.compile(r".*\.(down|w_2|out_proj|out)\.(weight|bias)")


class MaskedPrediction(EncoderTask):
    """One head for each level of the codes."""

    heads: nn.ModuleList

    def __init__(
        self, songs: Shards, optimisation: Optimisation, masking: Masking, model: MERT2, min_seconds: float = 0
    ) -> None:
        super().__init__(optimisation, model, nn.ModuleList())
        self.masking, self.min_seconds = masking, min_seconds
        self.examples(songs)
        targets = songs.settings["targets"]
        self.heads.extend(Linear(model.config.hidden_size, targets["codebook_size"]) for _ in range(targets["levels"]))
        load_heads(self.heads, model.checkpoint)

    def examples(self, songs: Shards) -> Crops:
        suited = [
            song for song in songs.require("codes", REMEDY) if song.length("codes") >= self.min_seconds * FRAME_RATE
        ]
        if not suited:
            raise InputError(f"no song in {songs.place} lasts {self.min_seconds:g} s; lower --model.min_seconds")
        return Crops(suited, ["audio", "codes"], self.model.config.context_seconds, self.masking)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        *_, states = self.model.states(batch.waveforms)
        masked = batch.frames["masked"]
        states, codes = own_frames(states, batch)[masked], batch.frames["codes"][masked].long()
        losses, accuracies = [], {}
        for level, (head, wanted) in enumerate(zip(self.heads, codes.T, strict=True), 1):
            logits = head(states).float()
            losses.append(F.cross_entropy(logits, wanted, reduction="sum"))
            accuracies[f"accuracy_{level}"] = self.mean((logits.argmax(-1) == wanted).sum(), len(wanted))
        return {"loss": self.mean(torch.stack(losses).mean(), len(codes)), **accuracies}


class Pretraining(MaskedPrediction):
    """A new encoder takes the mean and the deviation of each mel band from the songs.

    Args:
        optimisation: The optimiser and its schedule.
        masking: What is hidden from the encoder.
        config: The sizes of a new encoder.
        hearing: The band and the floor of a new encoder, if not the released ones.
        start: An encoder to go on from, whose sizes then hold.
        max_seconds: Of a crop. This becomes the encoder's context.
    """

    def __init__(
        self,
        songs: Shards,
        optimisation: Optimisation,
        masking: Masking,
        config: MERT2Config,
        hearing: Hearing | None = None,
        start: str | None = None,
        max_seconds: float = 30,
    ) -> None:
        before = load_start(start, "pretrain") if start else _new_encoder(config, hearing)
        super().__init__(songs, optimisation, masking, adapted(before, "30s", max_seconds))
        if not start:
            front = self.model.log_mel
            front.mean, front.std = statistics(map(front, excerpts(songs, "audio", FRAME_SAMPLES)))


class Adaptation(MaskedPrediction):
    """The same objective, with another reach of attention.

    Args:
        optimisation: The optimiser and its schedule.
        masking: What is hidden from the encoder.
        start: The encoder to go on from.
        min_seconds: Shorter songs are left out.
        max_seconds: Longer songs are cropped. This becomes the encoder's context.
    """

    variant: ClassVar[str]

    def __init__(
        self,
        songs: Shards,
        optimisation: Optimisation,
        masking: Masking,
        start: str | None = None,
        min_seconds: float = 0,
        max_seconds: float = 360,
    ) -> None:
        model = adapted(load_start(start, "pretrain"), self.variant, max_seconds)
        super().__init__(songs, optimisation, masking, model, min_seconds)


class FullSongAdaptation(Adaptation):
    variant = "fs"


class CausalAdaptation(Adaptation):
    variant = "causal"


def _new_encoder(config: MERT2Config, hearing: Hearing | None) -> MERT2:
    """Every residual branch begins at zero. Blocks that end in a norm then bear a higher learning rate."""
    model = MERT2(config)
    if hearing:
        model.log_mel.filters = hearing.filters(config)
    for name, weight in model.named_parameters():
        if BRANCH_ENDS.fullmatch(name):
            nn.init.zeros_(weight)
    return model
