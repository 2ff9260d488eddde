"""Training the approximate code head: from a window of frozen features, classify each frame's code."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mert2.code_head import CodeHead, CodeHeadConfig, digest
from mert2.model import MERT2
from mert2.training.head_songs import is_head
from yue2_base import InputError
from yue2_base.training.feed import Examples, Random
from yue2_base.training.shards import Shards, Song
from yue2_base.training.task import Optimisation, State, Task, part, rebuilt

NO_CODE = -100
REMEDY = "give the generator's song folders, or the output of `mert2 prepare-head`"


@dataclass
class Sizes:
    """Of a new head. One that is given as --start keeps its own."""

    hidden_size: int = CodeHeadConfig.hidden_size
    intermediate_size: int = CodeHeadConfig.intermediate_size
    num_hidden_layers: int = CodeHeadConfig.num_hidden_layers
    num_attention_heads: int = CodeHeadConfig.num_attention_heads
    window_frames: int = CodeHeadConfig.window_frames
    codebook_size: int = CodeHeadConfig.codebook_size


class Windows(Examples):
    """A short song is filled with zeros, as at inference."""

    def __init__(self, songs: Sequence[Song], frames: int) -> None:
        super().__init__([song for song in songs for _ in range(math.ceil(song.length("codes") / frames))])
        self.frames = frames

    def make(self, item: Song, random: Random) -> tuple[Tensor, Tensor]:
        start = int(random.integers(max(0, item.length("codes") - self.frames) + 1))
        features, codes = (item.read(field, start, start + self.frames) for field in ("features", "codes"))
        missing = self.frames - len(codes)
        return F.pad(features.float(), (0, 0, 0, missing)), F.pad(codes, (0, missing), value=NO_CODE)


class HeadTraining(Task):
    """The code head.

    Args:
        start: The frozen encoder, or a head to train further.
        dropout: Within the head's blocks.
    """

    def __init__(
        self, songs: Shards, optimisation: Optimisation, sizes: Sizes, start: str | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__(optimisation)
        first = songs.require("features", REMEDY)[0]
        heard = {"layer": songs.settings["layer"], "input_size": first.shapes["features"][1]}
        earlier = CodeHead.without_parent(start, progress=False) if start and is_head(start) else None
        config = earlier.config if earlier else CodeHeadConfig(**heard, **asdict(sizes))
        sha256 = config.base_model_sha256
        if start and not earlier:
            sha256 = digest(MERT2.find(start))
        if sha256 not in (None, songs.settings["encoder"]) or config != replace(config, **heard):
            raise InputError(f"{songs.place} holds features of another encoder or layer than {start} stands for")
        parent = {"base_model_name_or_path": first.facts["encoder"], "base_model_sha256": songs.settings["encoder"]}
        self.head = CodeHead(replace(config, dropout=dropout, **parent))
        if earlier:
            self.head.load_state_dict(earlier.state_dict())

    def examples(self, songs: Shards) -> Examples:
        usable, config = songs.require("features", REMEDY), self.head.config
        if (highest := max(song.facts["highest_code"] for song in usable)) >= config.codebook_size:
            cause = f"{songs.place} has the code {highest}, but the head has only {config.codebook_size}"
            raise InputError(f"{cause}; set --model.sizes.codebook_size to the generator's")
        return Windows(usable, config.window_frames)

    def forward(self, batch: Any) -> dict[str, Tensor]:
        features, codes = batch
        logits, codes = self.head(features).flatten(0, 1), codes.flatten()
        count = (codes != NO_CODE).sum()
        loss = F.cross_entropy(logits.float(), codes, ignore_index=NO_CODE, reduction="sum")
        return {"loss": self.mean(loss, count), "accuracy": self.mean((logits.argmax(1) == codes).sum(), count)}

    def blocks(self) -> Iterable[nn.Module]:
        return self.head.enc.layers

    def export(self, state: State, folder: Path, final: bool) -> None:
        rebuilt(CodeHead, self.head.config, part(state, "head")).save_pretrained(folder)
