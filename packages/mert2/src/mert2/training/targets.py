"""Training the target synthesizer on the teachers' stored features."""

from pathlib import Path

import torch
from torch import Tensor

from mert2.training.codebooks import DECAY, CodebookTask, pooled, revived, summed
from mert2.training.crops import Batch, Crops
from mert2.training.statistics import excerpts, statistics
from mert2.training.synthesizer import Synthesis, TargetConfig, TargetSynthesizer
from yue2_base import InputError
from yue2_base.training.shards import Shards
from yue2_base.training.task import Optimisation, State, part, rebuilt

REMEDY = "run `mert2 prepare` with teachers, and without --targets"
POOL = 2048  # Frames at which dead entries can come back in one step.


class TargetSynthesis(CodebookTask):
    """Each entry follows the mean of what it quantizes, and a dead one comes back at a random frame.

    Args:
        optimisation: The optimiser and its schedule.
        start: An earlier synthesizer, whose sizes then hold.
        intermediate_size: Inside the fusion network and the decoders.
        hidden_size: Of the fused state and the entries.
        levels: Of the residual quantizer.
        codebook_size: Entries in each level.
        commitment: The weight of the distance from the fused state to its entries.
        max_seconds: Of a crop.
    """

    usage: Tensor

    def __init__(
        self,
        songs: Shards,
        optimisation: Optimisation,
        start: str | None = None,
        intermediate_size: int = 2048,
        hidden_size: int = 1024,
        levels: int = 4,
        codebook_size: int = 16_384,
        commitment: float = 0.25,
        max_seconds: float = 30,
    ) -> None:
        super().__init__(optimisation)
        self.commitment, self.max_seconds = commitment, max_seconds
        songs.require("views", REMEDY)
        teachers, widths = songs.settings["teachers"], songs.settings["widths"]
        if start:
            self.model = TargetSynthesizer.from_pretrained(start, progress=False)
            if (known := list(self.model.config.teachers)) != teachers:
                raise InputError(f"{start} has the teachers {known}, but {songs.place} has {teachers}")
        elif min(sizes := (intermediate_size, hidden_size, levels, codebook_size)) < 1:
            raise InputError("intermediate_size, hidden_size, levels and codebook_size must be at least 1")
        else:
            self.model = TargetSynthesizer(TargetConfig(teachers, widths, *sizes))
            views = torch.cat(list(excerpts(songs, "views"))).split(widths, dim=1)
            means, stds = zip(*(statistics([view]) for view in views), strict=True)
            self.model.standardize.load_state_dict({"mean": torch.cat(means), "std": torch.cat(stds)})
        config = self.model.config
        # New entries count as dead, so that they begin at frames of the data.
        self.register_buffer(
            "usage", torch.full((config.levels, config.codebook_size), bool(start) / config.codebook_size)
        )
        self.seen: list[tuple[Tensor, Tensor, Tensor]] = []  # This step's codes, levels' inputs and tickets.

    def examples(self, songs: Shards) -> Crops:
        return Crops(songs.require("views", REMEDY), ["views"], self.max_seconds)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        views, config = batch.frames["views"], self.model.config
        synthesis: Synthesis = self.model(views)
        self.count(synthesis.codes, config.codebook_size)
        if self.training:
            self.seen.append((synthesis.codes, synthesis.residuals[:, :-1].detach(), batch.frames["ticket"]))
        errors = (self.model.rebuild(synthesis) - self.model.standardize(views)).square().split(config.widths, dim=1)
        losses = {f"teacher_{n}": self.mean(error.mean(1).sum(), len(views)) for n, error in enumerate(errors, 1)}
        commitment = self.mean(synthesis.residuals[:, 1:].square().mean((1, 2)).sum(), len(views))
        return {"loss": sum(losses.values()) + self.commitment * commitment, **losses, "commitment": commitment}

    def update_codebooks(self, counts: Tensor) -> None:
        codes, inputs, tickets = map(torch.cat, zip(*self.seen, strict=True))
        self.seen.clear()
        for level, (codebook, usage) in enumerate(zip(self.model.quantizer.codebooks, self.usage, strict=True)):
            frames = counts[level].sum()
            offsets = inputs[:, level] - codebook[codes[:, level]]
            pull = summed(torch.zeros_like(codebook).index_add_(0, codes[:, level], offsets)) / frames
            usage.lerp_(counts[level] / frames, 1 - DECAY)
            codebook += (1 - DECAY) * pull / usage[:, None].clamp(min=1e-20)  # The moving average of its inputs.
            pool = pooled(inputs[:, level], tickets, POOL)
            anchors = pool[usage.argsort(stable=True).argsort() % len(pool)]  # The least used get different ones.
            codebook.copy_(revived(codebook, usage, anchors))

    def export(self, state: State, folder: Path, final: bool) -> None:
        rebuilt(TargetSynthesizer, self.model.config, part(state, "model")).save_pretrained(folder)
