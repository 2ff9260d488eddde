"""Which checkpoint a run goes on from. It may go on for longer, or on other machines, but not become another run."""

import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from yue2_base import InputError
from yue2_base.files import read_json, read_text, write_json, write_text
from yue2_base.training.task import Task

MODEL, CHECKPOINTS, SETTINGS, IDENTITY = "model", "checkpoints", "settings.yaml", "identity.json"
OF_THE_OPTIMISER = ("stage", "model.optimisation.muon", "use of fsdp")  # These decide the form of its state.
SAMPLED_VALUES = 64  # Of each frozen tensor.

logger = logging.getLogger(__name__)


def checkpoints(run: Path) -> list[Path]:
    """The whole ones, oldest first. A sharded one is a folder whose `meta.pt` is written last."""
    return [path for path in sorted(run.glob(f"{CHECKPOINTS}/*.ckpt")) if path.is_file() or any(path.glob("meta.pt"))]


def check_output(run: Path, resume: bool) -> None:
    if checkpoints(run) and not resume:
        raise InputError(f"{run} holds a run already; pass --resume, or choose another --output")
    if (run / MODEL).exists() and not checkpoints(run):
        raise InputError(f"{run / MODEL} would be overwritten; give it as --start, with another --output")


class Record:
    """A run's settings, as YAML, and what must stay the same while it lasts."""

    def __init__(self, settings: str, task: Task, preparation: dict[str, Any]) -> None:
        self.text, self.settings = settings, dict(_flat(yaml.safe_load(settings)))
        fixed = {
            key: value
            for key, value in self.settings.items()
            if key.startswith("model.") and "optimisation." not in key
        }
        self.identity = {
            "stage": type(task).__name__,
            "model.optimisation.muon": task.optimisation.muon,
            "use of fsdp": self.settings["trainer.strategy"] == "fsdp",
            "preparation of the data": preparation,
            **fixed,
            "model.start": self.settings.get("model.start") and _digest_of_unsaved(task),
            **task.identity(),
        }

    def save(self, run: Path) -> None:
        write_text(run / SETTINGS, self.text)
        write_json(run / IDENTITY, self.identity)

    def own_checkpoint(self, run: Path, announce: bool) -> Path | None:
        if not (found := checkpoints(run)):
            return None
        if other := self._differences(run):
            raise InputError(f"{run} was begun with another {other[0]}; resume it with the same, or start a new run")
        before = dict(_flat(yaml.safe_load(read_text(run / SETTINGS))))
        for key in before | self.settings if announce else ():
            if before.get(key) != self.settings.get(key):
                logger.warning(f"warning: {key} was {before.get(key)} and is now {self.settings.get(key)}")
        return found[-1]

    def earlier_checkpoint(self) -> Path:
        """That of the run whose model is this one's start."""
        start, remedy = Path(self.settings.get("model.start") or "").resolve(), "or pass --keep_optimiser false"
        if start.name != MODEL or not (found := checkpoints(start.parent)):
            raise InputError(f"this recipe keeps an earlier run's optimiser; give RUN/{MODEL} as --start, {remedy}")
        if other := [key for key in self._differences(start.parent) if key in OF_THE_OPTIMISER]:
            raise InputError(
                f"{start.parent} had another {other[0]}, so its optimiser does not fit; match it, {remedy}"
            )
        return found[-1]

    def _differences(self, run: Path) -> list[str]:
        before, now = read_json(run / IDENTITY), json.loads(json.dumps(self.identity))
        return [key for key in now | before if before.get(key) != now.get(key)]


def _digest_of_unsaved(task: Task) -> str:
    """Frozen weights come from the start each time, so that must not have changed."""
    digest = hashlib.sha256()
    for weight in task.unsaved().values():
        digest.update(weight.flatten()[:: 1 + weight.numel() // SAMPLED_VALUES].float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
