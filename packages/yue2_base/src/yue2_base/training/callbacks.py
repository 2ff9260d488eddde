"""What a run leaves behind as it goes: the model, a checkpoint to resume from, samples and progress."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.utils import get_total_norm

from yue2_base import InputError, commands
from yue2_base.devices import release_memory
from yue2_base.files import whole_file
from yue2_base.training.resuming import CHECKPOINTS, MODEL
from yue2_base.training.shards import Shards
from yue2_base.training.task import Sound, Task

logger = logging.getLogger(__name__)


class WholeCheckpoints(TorchCheckpointIO):
    """Lightning's own writer holds a second copy in memory, and may move it between disks, which a kill can cut."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with whole_file(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # On a full disk it goes on to close the archive, and fails at that.
                raise error.__context__ or error from None


class Export(Callback):
    """Every so many steps and at the end: a checkpoint, then the model, then samples of these songs."""

    def __init__(self, run: Path, every: int, songs: Shards) -> None:
        self.run, self.every, self.songs, self.saved = run, every, songs, 0

    def on_load_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        if checkpoint["global_step"] >= trainer.max_steps:  # No step is left, so no other hook will come.
            self._export(trainer, task, final=True)

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self.saved = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        if trainer.global_step // self.every > self.saved // self.every and trainer.global_step < trainer.max_steps:
            self._save(trainer, task, final=False)

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        self._save(trainer, task, final=True)

    def on_exception(self, trainer: Trainer, task: Any, exception: BaseException) -> None:
        if trainer.is_global_zero and self.saved and not isinstance(exception, Exception):
            logger.warning(f"interrupted; --resume goes on from the last checkpoint in {self.run}")

    def _save(self, trainer: Trainer, task: Task, final: bool) -> None:
        self.saved = trainer.global_step
        if not get_total_norm([weight for weight in task.parameters() if weight.requires_grad]).isfinite():
            raise InputError(f"the weights are not finite at step {self.saved}; lower the learning rate")
        newest = self.run / CHECKPOINTS / f"step-{self.saved:09}.ckpt"
        trainer.save_checkpoint(newest, weights_only=False)
        for older in set(newest.parent.glob("*.ckpt")) - {newest} if trainer.is_global_zero else ():
            trainer.strategy.checkpoint_io.remove_checkpoint(older)
        self._export(trainer, task, final)
        if trainer.is_global_zero and isinstance(trainer.logger, TensorBoardLogger):
            self._show(task, trainer.logger.experiment)

    def _export(self, trainer: Trainer, task: Task, final: bool) -> None:
        state: Any = task.state_dict()
        if task.device_mesh is not None:
            state = get_model_state_dict(task, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if trainer.is_global_zero:
            task.export(state, self.run / MODEL, final)

    def _show(self, task: Task, board: Any) -> None:
        try:
            with torch.no_grad(), _without_warnings():
                samples = task.samples(self.run / MODEL, self.songs)
        except (InputError, OSError, RuntimeError) as error:  # Neither a young model nor a full card may end the run.
            logger.warning(f"warning: no sample at step {self.saved}: {commands.describe(error):.300}")
            samples = {}
        if task.device.type != "cpu":
            release_memory(task.device)
        for name, sample in samples.items():
            if isinstance(sample, Sound):
                board.add_audio(name, sample.audio.float().mean(0).clamp(-1, 1), self.saved, sample.rate)
            elif isinstance(sample, str):  # Indented, or it would be read as Markdown.
                board.add_text(name, "".join(f"    {line}\n" for line in sample.splitlines()), self.saved)
            else:
                shades = (sample - sample.min()) / (sample.max() - sample.min()).clamp(min=1e-9)
                board.add_image(name, shades.float(), self.saved, dataformats="HW")


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Those about a sample, such as that it is cut short, would be taken to be about the run."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


class KeepOnlyOptimiser(Callback):
    """Makes an earlier phase's checkpoint the start of a new one, whose steps count from zero."""

    def on_load_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        del checkpoint["loops"]
        checkpoint.update(global_step=0, epoch=0)


class Progress(Callback):
    """On stderr, as in every other command."""

    def __init__(self, every: int) -> None:
        self.every, self.bar, self.step = max(1, every), ExitStack(), 0
        self.advance: Callable[[float], None] = lambda _: None

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self.step = trainer.global_step
        bar = commands.progress("train", trainer.max_steps - self.step, "steps", trainer.is_global_zero)
        self.advance = self.bar.enter_context(bar)

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        if trainer.global_step // self.every > self.step // self.every:
            self._report(trainer, held_out=False)
        self.advance(trainer.global_step - self.step)
        self.step = trainer.global_step

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        self._report(trainer, held_out=True)

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        self.bar.close()

    def _report(self, trainer: Trainer, held_out: bool) -> None:
        measures = {k: v for k, v in trainer.callback_metrics.items() if k.startswith("held_out/") == held_out}
        if trainer.is_global_zero:
            logger.info(f"step {trainer.global_step}: " + ", ".join(f"{k} {v:.4g}" for k, v in measures.items()))
