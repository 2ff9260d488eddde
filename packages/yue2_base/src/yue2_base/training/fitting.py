"""One run of one stage, by LightningCLI: recipes and overrides in, a folder with the model out."""

import inspect
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentError
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import distributed

from yue2_base import InputError, commands
from yue2_base.devices import choose_device
from yue2_base.files import PARTIAL_FILES, locked, require_writable
from yue2_base.kernels.onednn import supports_onednn_matmul
from yue2_base.training import callbacks, resuming
from yue2_base.training.feed import Feed
from yue2_base.training.task import Task

TRAINER = {
    "max_epochs": -1,
    "check_val_every_n_epoch": None,
    "num_sanity_val_steps": 0,
    "use_distributed_sampler": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "inference_mode": False,
}
# Lightning's advice on matters that are settled here.
SETTLED = (
    "LightningCLI's args parameter",
    "You're resuming from a checkpoint that ended",
    ".*does not have many workers",
    ".*to avoid having duplicate data",
    ".*LeafSpec",
    "It is recommended to use `self.log",
    r"(?s).*(instantiate_classes|JsonargparseDeprecationWarning)",
    "Found keys that are in the model state dict but not in the checkpoint",
)


class Run(LightningCLI):
    """The task, its data and the trainer, built from settings and not yet started.

    `prepare` is called once the settings are known to be well formed, and before the data is opened.
    """

    def __init__(
        self, task: type[Task], arguments: Sequence[str], output: Path, resume: bool, prepare: Callable[[], None]
    ) -> None:
        self.task_class, self.output, self.resume, self.prepare = task, output, resume, prepare
        with _plainly():
            super().__init__(
                task,
                Feed,
                save_config_callback=None,
                trainer_defaults=TRAINER,
                seed_everything_default=0,
                parser_kwargs={"exit_on_error": False, "allow_abbrev": False},
                args=list(arguments),
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--save_every", type=int, default=1000, help="Steps between checkpoints.")
        parser.add_argument("--keep_optimiser", type=bool, default=False, help="Take it over from the run of --start.")
        parser.link_arguments("seed_everything", "data.seed")
        if "songs" in inspect.signature(self.task_class).parameters:
            parser.link_arguments("data.songs", "model.songs", apply_on="instantiate")

    def before_instantiate_classes(self) -> None:
        resuming.check_output(self.output, self.resume)
        require_writable(self.output)
        self.prepare()

    def instantiate_trainer(self, **options: Any) -> Any:
        settings, every = self.config_init.trainer, self.config.save_every
        if min(settings.max_steps, every) < 1:
            raise InputError("trainer.max_steps and save_every must be at least 1")
        if settings.logger in (None, True):
            options["logger"] = TensorBoardLogger(self.output, "logs", version="", default_hp_metric=False)
        if settings.strategy == "fsdp":  # Lightning gives that name to the first FSDP, which torch has retired.
            options["strategy"] = ModelParallelStrategy()
        if settings.precision == "bf16-mixed" and _emulates_bfloat16(settings.accelerator, self.model):
            options["precision"] = "32-true"
        plugins = settings.plugins if isinstance(settings.plugins, list) else filter(None, [settings.plugins])
        options |= {
            "default_root_dir": self.output,
            "plugins": [*plugins, callbacks.WholeCheckpoints()],
            "val_check_interval": settings.val_check_interval or every * settings.accumulate_grad_batches,
            "limit_val_batches": settings.limit_val_batches if self.datamodule.held_out else 0,
        }
        try:
            return super().instantiate_trainer(**options)
        except (ValueError, ModuleNotFoundError) as error:
            raise MisconfigurationException(error) from None

    def fit(self, progress: bool = True) -> dict[str, Any]:
        """Train, from the folder's checkpoint if it has one."""
        refusal = f"another command is training in {self.output}; choose another --output"
        with locked(self.output / ".lock", refusal) if self.trainer.is_global_zero else nullcontext():
            resuming.check_output(self.output, self.resume)  # Another run may have ended since the first look.
            return self._fit(progress)

    def _fit(self, progress: bool) -> dict[str, Any]:
        trainer: Any = self.trainer
        task, feed = self.model.train(), self.datamodule
        feed.make_examples(task.examples)  # What is wrong with the data is said before any rank starts.
        record = resuming.Record(self.parser.dump(self.config), task, feed.songs.settings)
        checkpoint = record.own_checkpoint(self.output, announce=trainer.is_global_zero)
        if not checkpoint and self.config.keep_optimiser:
            checkpoint = record.earlier_checkpoint()
            trainer.callbacks.append(callbacks.KeepOnlyOptimiser())
        if progress:
            trainer.callbacks.append(callbacks.Progress(trainer.log_every_n_steps))
        trainer.callbacks.append(callbacks.Export(self.output, self.config.save_every, feed.held_out or feed.songs))
        if trainer.is_global_zero:
            record.save(self.output)
            for folder in (resuming.CHECKPOINTS, resuming.MODEL):
                for cut_short in (self.output / folder).glob(PARTIAL_FILES):  # By a kill. Each may be gigabytes.
                    cut_short.unlink()
        with _plainly():
            trainer.fit(task, datamodule=feed, ckpt_path=checkpoint, weights_only=True)
            measures = dict(trainer.callback_metrics)
            if feed.held_out and trainer.global_step % self.config.save_every:
                measures |= trainer.validate(task, datamodule=feed, verbose=False)[0]
        result = {"model": str(self.output / resuming.MODEL), "steps": trainer.global_step}
        return result | {name: float(f"{value:.6g}") for name, value in measures.items()}

    def leave(self) -> None:
        """End a process that is one of several ranks, once all have finished.

        Python's own exit is skipped: gloo's threads outlive it, and one that then frees a tensor aborts the process.
        """
        if distributed.is_initialized():
            self.trainer.strategy.barrier()
            distributed.destroy_process_group()
            sys.stdout.flush()
            os._exit(0)


def _emulates_bfloat16(accelerator: object, task: Task) -> bool:
    """That is tens of times slower than float32. Only weights that are stored in bfloat16 need it."""
    is_cpu = accelerator == "cpu" or (accelerator == "auto" and choose_device().type == "cpu")
    is_needed = any(weight.dtype == torch.bfloat16 for weight in task.parameters())
    return is_cpu and not (is_needed or supports_onednn_matmul(torch.bfloat16))


@contextmanager
def _plainly() -> Iterator[None]:
    """Lightning and its parser, without their chatter, and with a mistake in the settings as an `InputError`."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels, on_ctrl_c = [each.level for each in loggers], signal.getsignal(signal.SIGINT)
    try:
        with warnings.catch_warnings():
            for message in SETTLED:
                warnings.filterwarnings("ignore", message)
            for each in loggers:
                each.setLevel(logging.WARNING)
            yield
    except (ArgumentError, MisconfigurationException) as error:
        raise InputError(f"the settings are wrong: {commands.describe(error)}") from None
    except SIGTERMException:  # Its exit status would be that of success.
        sys.exit(128 + signal.SIGTERM)
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning makes it a failure, and ignores later ones.
            signal.signal(signal.SIGINT, on_ctrl_c)
            raise stop.__context__ from None
        raise
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)
