"""Training SheetSage2-AR: next-token cross-entropy on a window's events (equation 17 of the paper)."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert2 import MERT2
from sheetsage2.config import SheetSage2Config
from sheetsage2.model import SheetSage2
from sheetsage2.training.alignment import Alignment
from sheetsage2.training.augmentation import Augmentation
from sheetsage2.training.frame_facts import FactHeads
from sheetsage2.training.prepare import AUDIO, RATE, labels_of, require_prepared
from sheetsage2.training.targets import possible_tasks
from sheetsage2.training.windows import Batch, Windows
from yue2_base import InputError, commands
from yue2_base.checkpoints import CONFIG
from yue2_base.files import read_json
from yue2_base.training.adapters import Adapters
from yue2_base.training.shards import Shards
from yue2_base.training.task import Optimisation, Sound, State, Task, part, rebuilt

ATTENTION = r"layers\.\d+\.attn\.\w+_proj"  # What the released model adapts.
SAMPLE_SECONDS = 30


class TranscriberTask(Task):
    """The autoregressive transcriber.

    Args:
        start: A MERT2 checkpoint, which gets a new decoder, or a SheetSage2 one to fine-tune.
        base_model: The parent of a `start` in the adapter form, if it is not the one that it names.
        sizes: Of a new decoder and its window, named as in config.json. A SheetSage2 checkpoint keeps its own.
        adapters: On the frozen encoder's attention. With null, the whole encoder is trained.
        alignment_weight: Of a loss that draws the decoder's attention to each event's frame. The paper has none.
        facts_weight: Of a loss that asks each frame for its number, beat, chord and note. Nor has it that.
        augmentation: Of the audio, in held-out songs too.
        embedding_std: Of a new decoder's tables. The default is BART's: the tokens' is also the output matrix.
        optimisation: The optimiser and its schedule.
    """

    def __init__(
        self,
        optimisation: Optimisation,
        start: str | None = None,
        base_model: str | None = None,
        sizes: dict[str, int | float] | None = None,
        adapters: Adapters | None = None,
        alignment_weight: float = 0.0,
        facts_weight: float = 0.0,
        augmentation: Augmentation | None = None,
        embedding_std: float = 0.02,
    ) -> None:
        super().__init__(optimisation)
        if not start:
            raise InputError("name a MERT2 checkpoint, or a SheetSage2 one to fine-tune, with --start")
        self.model, self.adapters = starting_model(start, base_model, sizes or {}, embedding_std), adapters
        self.alignment_weight, self.facts_weight, self.augmentation = alignment_weight, facts_weight, augmentation
        self.fact_heads = FactHeads(self.model.config) if facts_weight else None
        if adapters:
            adapters.add(self.model.encoder, ATTENTION)

    def examples(self, songs: Shards) -> Windows:
        require_prepared(songs, self.model.config.backbone_config)
        with_beats = songs.require("beats", "the transcriber needs beat.lab or a score")
        return Windows(with_beats, self.model.config, self.augmentation)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        vocabulary, targets = self.model.config.vocabulary, batch.tokens[:, 1:]
        alignment = Alignment(self.model.decoder.layers[-1].encoder_attn)  # type: ignore[arg-type]
        memory = self.model.encode(batch.audio)
        with alignment.watching():
            logits = self.model.logits(batch.tokens[:, :-1], memory)
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
        events = targets >= vocabulary.shift.start  # Not the prompt or the padding.
        loss = self._mean_of(losses, events | (targets == vocabulary.eos))
        measures = {"cross_entropy": loss}
        if self.alignment_weight:
            measures["alignment"] = self._mean_of(alignment.losses(batch.frames[:, :-1]), events)
            loss = loss + self.alignment_weight * measures["alignment"]
        if self.fact_heads:
            for name, (total, count) in self.fact_heads(memory, batch.facts).items():
                measures[f"frame_{name}"] = self.mean(total, count)
                loss = loss + self.facts_weight * measures[f"frame_{name}"]
        # Most tokens follow from those before. These are the ones that show whether the model listens.
        right = logits.argmax(-1) == targets
        for name in ("time", "chord", "pitch"):
            block = getattr(vocabulary, name)
            measures[f"{name}_accuracy"] = self._mean_of(right, (targets >= block.start) & (targets < block.stop))
        return {"loss": loss, **measures}

    def blocks(self) -> Iterable[nn.Module]:
        return (*self.model.encoder.layers, *self.model.decoder.layers)

    def export(self, state: State, folder: Path, final: bool) -> None:
        state, config = part(state, "model"), self.model.config
        if self.adapters:
            state = self.adapters.merged(state)
            config = replace(config, lora_rank=self.adapters.rank, lora_alpha=self.adapters.alpha)
        rebuilt(SheetSage2, config, state).save_pretrained(folder)

    def samples(self, folder: Path, songs: Shards) -> dict[str, Sound | str | Tensor]:
        song = self.examples(songs).songs[0]
        audio = song.read(AUDIO, 0, SAMPLE_SECONDS * RATE)
        prompts = ["timestamp", *(tasks[0] for tasks in possible_tasks(labels_of(song)))]
        model = SheetSage2.from_pretrained(folder, device=self.device, progress=False)
        heard = model.transcribe(audio, sampling_rate=RATE, prompts=prompts, progress=False)
        return {"recording": Sound(audio[None], RATE), "score": heard["abc"] or f"no score: {heard['abc_error']}"}

    def _mean_of(self, values: Tensor, chosen: Tensor) -> Tensor:
        return self.mean((values * chosen).sum(), chosen.sum())


def starting_model(start: str, base_model: str | None, sizes: dict[str, int | float], std: float) -> SheetSage2:
    checkpoint = SheetSage2.find(MERT2.short_names.get(start, start))
    if read_json(checkpoint.file(CONFIG)).get("model_type") == SheetSage2.model_type:
        return SheetSage2.from_pretrained(checkpoint.folder, base_model, progress=False)
    backbone = MERT2.read_config(checkpoint)
    try:
        config = SheetSage2Config(backbone, **sizes)  # type: ignore[arg-type]
        model = SheetSage2(config, MERT2.from_pretrained(checkpoint, progress=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"model.sizes is wrong: {commands.describe(error)}") from None
    with torch.no_grad():
        tokens, positions = model.token_embedding.weight.normal_(std=std), model.decoder.embed_positions.weight
        times = config.vocabulary.time
        tokens[times.start : times.stop] = std * waves(len(times), config.hidden_size)
        positions.copy_(std * waves(*positions.shape).roll(config.hidden_size // 4, 1))  # Unlike the times.
    return model


def waves(count: int, width: int) -> Tensor:
    """(count, width) sinusoids of unit power: near times start out alike, and a beat later is one rotation away."""
    periods = 4 * count ** torch.linspace(0, 1, (width + 1) // 2)
    angles = 2 * torch.pi * torch.arange(count)[:, None] / periods
    return 2**0.5 * torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width]
