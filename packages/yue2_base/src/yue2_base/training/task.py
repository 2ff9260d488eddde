"""What every stage's Lightning module does alike. A stage adds its network, its examples and its losses."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.optim import AdamW, Muon, Optimizer
from torch.utils.checkpoint import checkpoint

from yue2_base import InputError
from yue2_base.checkpoints import Pretrained
from yue2_base.training.feed import Examples
from yue2_base.training.optimisers import Together
from yue2_base.training.shards import Shards

State = dict[str, Tensor]


class Sound(NamedTuple):
    audio: Tensor  # (channels, samples)
    rate: int


@dataclass
class Optimisation:
    """AdamW, with a linear warm-up and then a cosine decay.

    Args:
        learning_rate: The peak.
        warmup_steps: Until the peak.
        final_learning_rate: The floor. Without one there is no decay.
        decay_steps: The step at which the floor is reached; by default the last.
        betas: Adam's.
        weight_decay: Of matrices; gains and biases have none.
        muon: Give the blocks' linear layers to Muon, with which small models learn in fewer steps.
        activation_checkpointing: Compute each block again in the backward pass, to save memory.
    """

    learning_rate: float = 1e-3
    warmup_steps: int = 0
    final_learning_rate: float | None = None
    decay_steps: int | None = None
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.0
    muon: bool = False
    activation_checkpointing: bool = False

    def __post_init__(self) -> None:
        if min(self.learning_rate, self.warmup_steps, self.final_learning_rate or 0, self.weight_decay) < 0:
            raise InputError("learning rates, warmup_steps and weight_decay cannot be negative")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"betas must be from 0 to below 1, not {list(self.betas)}")

    def rate(self, step: int, last_step: int) -> float:
        """For the update after `step` earlier ones."""
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / self.warmup_steps
        floor = self.learning_rate if self.final_learning_rate is None else self.final_learning_rate
        done = min(1, (step - self.warmup_steps) / max(1, (self.decay_steps or last_step) - self.warmup_steps))
        return floor + (self.learning_rate - floor) * (1 + math.cos(math.pi * done)) / 2


class Task(LightningModule):
    def __init__(self, optimisation: Optimisation) -> None:
        super().__init__()
        self.optimisation = optimisation
        self.strict_loading = False  # Frozen weights are not stored.
        self._counts: dict[Tensor, Tensor] = {}  # Of what each of this step's means is taken.
        self._held_out: list[tuple[list[str], Tensor, Tensor]] = []

    def examples(self, songs: Shards) -> Examples:
        raise NotImplementedError

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """The "loss", and other scalars to log."""
        raise NotImplementedError

    def export(self, state: State, folder: Path, final: bool) -> None:
        """Write what `from_pretrained` loads. `state` is this module's, whole even if the run is sharded."""
        raise NotImplementedError

    def samples(self, folder: Path, songs: Shards) -> dict[str, Sound | str | Tensor]:
        """Audio, text and (height, width) images that show how good the export in `folder` is."""
        return {}

    def blocks(self) -> Iterable[nn.Module]:
        """The repeated layers: the units that FSDP gathers, and that activation checkpointing computes again."""
        return ()

    def identity(self) -> dict[str, Any]:
        """What a resumed run must have unchanged, and the settings do not show. It replaces settings of that name."""
        return {}

    def unsaved(self) -> State:
        """The weights that checkpoints leave out."""
        return {name: weight for name, weight in self.named_parameters() if not weight.requires_grad}

    def mean(self, total: Tensor, count: Tensor | float) -> Tensor:
        """This rank's part of the mean over all ranks, which hold different numbers of tokens or frames."""
        if isinstance(count, Tensor):
            count = count.detach().to(total.device, torch.float32, copy=True)
        else:  # A copy from the host would wait for all queued kernels.
            count = torch.full((), count, dtype=torch.float32, device=total.device)
        if not self._trainer:
            return total / count.clamp(min=1e-6)
        count = self.trainer.strategy.reduce(count, reduce_op="mean")
        self._counts[result := total / count.clamp(min=1e-6)] = count
        return result

    def training_step(self, batch: Any) -> Tensor:
        measures = self(batch)
        means, counts = (x.tolist() for x in self._over_ranks(measures))
        known = {name: mean for name, mean, count in zip(measures, means, counts, strict=True) if count}
        if not math.isfinite(known.get("loss", 0)):
            raise InputError(f"the loss is not finite at step {self.global_step + 1}; lower the learning rate")
        self.log_dict(known, batch_size=1)
        return measures["loss"]

    def validation_step(self, batch: Any) -> None:
        measures = self(batch)
        self._held_out.append((list(measures), *self._over_ranks(measures)))

    def on_validation_epoch_end(self) -> None:
        """Each batch counts by what it holds, which for some measures is nothing."""
        if self._held_out:
            names, means, counts = zip(*self._held_out, strict=True)
            totals, sizes = (torch.stack(means) * torch.stack(counts)).sum(0), torch.stack(counts).sum(0)
            for name, total, size in zip(names[0], totals, sizes, strict=True):
                if size:
                    self.log(f"held_out/{name}", total / size)
        self._held_out.clear()

    def _over_ranks(self, measures: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The measures of all ranks together, and of how much each is the mean."""
        means = torch.stack([value.detach().float() for value in measures.values()])
        counts = torch.stack([self._counts.get(value, means.new_ones(())) for value in measures.values()])
        self._counts.clear()
        return self.trainer.strategy.reduce(means, reduce_op="mean"), counts

    def configure_optimizers(self) -> Any:
        layers = (layer for block in self.blocks() for layer in block.modules() if self.optimisation.muon)
        hidden = dict.fromkeys(x.weight for x in layers if isinstance(x, nn.Linear) and x.weight.requires_grad)
        others = [weight for weight in self.parameters() if weight.requires_grad and weight not in hidden]
        groups = [[weight for weight in others if is_matrix(weight) == wanted] for wanted in (True, False)]
        is_scaled = self.trainer.precision == "16-mixed"  # A fused step would unscale only after the clipping.
        adam = AdamW([{"params": group} for group in groups if group], fused=not is_scaled) if others else None
        muon = Muon(list(hidden), adjust_lr_fn="match_rms_adamw") if hidden else None
        return Together(adam, muon) if adam and muon else adam or muon

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's own refuses a fused optimiser under any mixed precision."""
        plugin = self.trainer.precision_plugin
        clip = plugin.clip_grad_by_value if gradient_clip_algorithm == "value" else plugin.clip_grad_by_norm
        if gradient_clip_val:
            clip(optimizer, gradient_clip_val)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """The settings follow from the recipe and the step, and never from a checkpoint."""
        settings = self.optimisation
        rate = settings.rate(self.global_step, self.trainer.max_steps)
        for group in optimizer.param_groups:
            decay = settings.weight_decay * is_matrix(group["params"][0])
            group.update(lr=rate, betas=tuple(settings.betas), weight_decay=decay)
        self.log("learning_rate", rate, batch_size=1)

    def configure_model(self) -> None:
        for block in self.blocks():
            if self.optimisation.activation_checkpointing and "forward" not in vars(block):
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if self.device_mesh is not None and not isinstance(self, FSDPModule):
            # The mesh is (machines, cards): weights are sharded within a machine, and only gradients leave it.
            for module in (*self.blocks(), self):
                fully_shard(module, mesh=self.device_mesh)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not isinstance(self, FSDPModule):
            frozen = self.unsaved()
            checkpoint["state_dict"] = {k: v for k, v in checkpoint["state_dict"].items() if k not in frozen}


def is_matrix(weight: Tensor) -> bool:
    return sum(size > 1 for size in weight.shape) > 1


def part(state: State, prefix: str) -> State:
    """The tensors of one submodule, under their names within it."""
    return {name.removeprefix(f"{prefix}."): tensor for name, tensor in state.items() if name.startswith(f"{prefix}.")}


def rebuilt[Network: Pretrained](kind: type[Network], config: Any, state: State) -> Network:
    """A plain network around these tensors, free of what training has wrapped around the original."""
    with torch.device("meta"):
        network = kind(config)
    network.load_state_dict(state, assign=True)
    return network
