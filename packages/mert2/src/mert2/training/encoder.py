"""What the encoder's stages share: where they start, and the heads that travel beside the weights."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from mert2.config import RELEASED
from mert2.model import MERT2
from mert2.training.crops import Batch
from mert2.training.spectra import FRAME_SAMPLES, RATE
from yue2_base import NANO, InputError
from yue2_base.attention import frame_mask
from yue2_base.checkpoints import Checkpoint, write_tensors
from yue2_base.training.task import Optimisation, State, Task, part, rebuilt

HEADS = "heads.safetensors"

logger = logging.getLogger(__name__)


def load_start(start: str | None, stage_before: str) -> MERT2:
    if not start:
        raise InputError(f"name the encoder to go on from with --start, such as runs/{stage_before}/model")
    found = start if start == NANO else Checkpoint.find(RELEASED.get(start, start), [HEADS])
    return MERT2.from_pretrained(found, progress=False)


def adapted(before: MERT2, variant: str, context_seconds: float) -> MERT2:
    """The same weights as another variant."""
    if not context_seconds >= 1:
        raise InputError(f"max_seconds must be at least 1, not {context_seconds}")
    config = replace(before.config, variant=variant, context_seconds=float(context_seconds))
    model = rebuilt(MERT2, config, before.state_dict())
    model.checkpoint = before.checkpoint
    return model


def load_heads(heads: nn.Module, checkpoint: Checkpoint | None) -> None:
    """If the checkpoint lacks these heads, as do the released ones, they stay new."""
    if not checkpoint or not (path := checkpoint.folder / HEADS).exists():
        return
    try:
        stored, wanted = load_file(path), heads.state_dict()
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}); delete it to begin with new heads") from None
    if stored.keys() != wanted.keys():  # Those of another objective.
        return
    if any(stored[name].shape != wanted[name].shape for name in wanted):
        logger.warning(f"warning: the heads in {path} are for other targets, so training begins with new ones")
        return
    heads.load_state_dict(stored)


def own_frames(states: Tensor, batch: Batch) -> Tensor:
    """(batch, frames, …) → (all rows' frames, …), in the order of the batch's targets."""
    return states[frame_mask(batch.lengths, states.device)]


class EncoderTask(Task):
    def __init__(self, optimisation: Optimisation, model: MERT2, heads: nn.Module) -> None:
        super().__init__(optimisation)
        if (model.config.sampling_rate, model.config.frame_samples) != (RATE, FRAME_SAMPLES):
            raise InputError(f"prepared songs suit only an encoder of {RATE} Hz with a hop of {FRAME_SAMPLES // 4}")
        self.model, self.heads = model, heads

    def blocks(self) -> Iterable[nn.Module]:
        return [*(layer for stage in self.model.subsampler.stages for layer in stage.children()), *self.model.layers]

    def export(self, state: State, folder: Path, final: bool) -> None:
        rebuilt(type(self.model), self.model.config, part(state, "model")).save_pretrained(folder)
        write_tensors(folder / HEADS, part(state, "heads"), {})
