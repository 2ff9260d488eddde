"""Training SheetSage2-Prober: a loss for each head, taken only where its attribute is annotated."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mert2 import MERT2
from sheetsage2.prober.config import ProberConfig
from sheetsage2.prober.model import Prober
from sheetsage2.training.prepare import AUDIO, RATE, labels_of, require_prepared
from sheetsage2.training.prober_targets import UNKNOWN, frame_targets, step_targets
from sheetsage2.training.transcriber import ATTENTION, SAMPLE_SECONDS
from yue2_base import InputError, commands
from yue2_base.checkpoints import CONFIG
from yue2_base.files import read_json
from yue2_base.training.adapters import Adapters
from yue2_base.training.feed import Examples, Random
from yue2_base.training.shards import Shards, Song
from yue2_base.training.task import Optimisation, Sound, State, Task, part, rebuilt

# Rare events count for more, so that their logits pass zero where they are likely.
EVENT_WEIGHTS = {"beat": 5.0, "downbeat": 5.0, "boundary": 5.0}


class Batch(NamedTuple):
    waveforms: list[Tensor]  # (samples,) each
    grids: list[Tensor]  # (steps + 1,) seconds each
    targets: dict[str, Tensor]  # For each head, padded with UNKNOWN.


class Crops(Examples):
    """A random window of each song, or all of a shorter one."""

    def __init__(self, songs: Sequence[Song], config: ProberConfig) -> None:
        super().__init__(songs)
        self.config = config

    def make(self, song: Song, random: Random) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        labels, frame = labels_of(song), self.config.backbone_config.frame_samples
        length = min(self.config.window_frames * frame, song.length(AUDIO))
        first = int(random.integers(song.length(AUDIO) - length + 1))
        grid, targets = step_targets(labels, first / RATE, (first + length) / RATE)
        targets |= frame_targets(labels, first / RATE, length // frame, self.config.frame_rate)
        audio = song.read(AUDIO, first, first + length).float()
        return audio, torch.from_numpy(grid).float(), {name: torch.from_numpy(row) for name, row in targets.items()}

    def collate(self, examples: list[tuple[Tensor, Tensor, dict[str, Tensor]]]) -> Batch:
        waveforms, grids, targets = zip(*examples, strict=True)
        padded = {name: pad_sequence([each[name] for each in targets], True, UNKNOWN) for name in targets[0]}
        return Batch([*waveforms], [*grids], padded)


class ProberTask(Task):
    """The Prober, which learns from recordings with any of their attributes annotated.

    Args:
        start: A MERT2 checkpoint, which gets new heads, or a Prober to fine-tune.
        sizes: Of new heads and their window, named as in config.json. A Prober keeps its own.
        adapters: On the frozen encoder's attention. With null, the whole encoder is trained.
        optimisation: The optimiser and its schedule.
    """

    def __init__(
        self,
        optimisation: Optimisation,
        start: str | None = None,
        sizes: dict[str, int | float] | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        super().__init__(optimisation)
        if not start:
            raise InputError("name a MERT2 checkpoint, or a Prober to fine-tune, with --start")
        self.model, self.adapters = starting_model(start, sizes or {}), adapters
        if adapters:
            adapters.add(self.model.encoder, ATTENTION)

    def examples(self, songs: Shards) -> Crops:
        require_prepared(songs, self.model.config.backbone_config)
        return Crops(songs, self.model.config)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        losses = {}
        for name, logits in self.model(batch.waveforms, batch.grids).items():
            known = batch.targets[name] != UNKNOWN
            # With nothing known the sum is empty: its gradient is zero, but it has one, as every rank expects.
            losses[name] = self.mean(_summed_loss(name, logits[known], batch.targets[name][known]), known.sum())
        return {"loss": torch.stack([*losses.values()]).sum(), **losses}

    def blocks(self) -> Iterable[nn.Module]:
        return self.model.encoder.layers

    def export(self, state: State, folder: Path, final: bool) -> None:
        state = part(state, "model")
        state = self.adapters.merged(state) if self.adapters else state
        rebuilt(Prober, self.model.config, state).save_pretrained(folder)

    def samples(self, folder: Path, songs: Shards) -> dict[str, Sound | str | Tensor]:
        """The start of a recording, with a click on each beat that was found."""
        audio = songs[0].read(AUDIO, 0, SAMPLE_SECONDS * RATE).float()
        try:
            labels = Prober.from_pretrained(folder, device=self.device, progress=False).label(audio, RATE)
        except InputError as error:
            return {"chords": str(error)}
        click = torch.arange(RATE // 50).mul(2 * torch.pi * 2000 / RATE).sin()
        for beat in labels.beats or ():
            heard = audio[round(beat * RATE) :][: len(click)]
            heard += 0.3 * click[: len(heard)]
        chords = "\n".join(f"{start:6.2f} {chord}" for start, _, chord in labels.chords or ())
        return {"beats": Sound(audio[None], RATE), "chords": chords}


def starting_model(start: str, sizes: dict[str, int | float]) -> Prober:
    checkpoint = MERT2.find(start)
    if read_json(checkpoint.file(CONFIG)).get("model_type") == Prober.model_type:
        return Prober.from_pretrained(checkpoint, progress=False)
    backbone = MERT2.read_config(checkpoint)
    try:
        config = ProberConfig(backbone, **sizes)  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise InputError(f"model.sizes is wrong: {commands.describe(error)}") from None
    return Prober(config, MERT2.from_pretrained(checkpoint, progress=False))


def _summed_loss(name: str, logits: Tensor, targets: Tensor) -> Tensor:
    """(rows, classes) logits for indices, or (rows,) for events."""
    if logits.ndim == 2:
        return F.cross_entropy(logits, targets, reduction="sum")
    weight = logits.new_tensor(EVENT_WEIGHTS.get(name, 1.0))
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum", pos_weight=weight)
