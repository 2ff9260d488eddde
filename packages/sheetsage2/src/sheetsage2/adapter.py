"""The released checkpoint holds only low-rank changes to its parent, MERT2. Here it is read as if it were merged."""

from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from mert2 import MERT2
from sheetsage2.config import SheetSage2Config
from yue2_base import InputError
from yue2_base.checkpoints import CONFIG, WEIGHTS, Checkpoint, Entry
from yue2_base.files import read_json

ENCODER = "encoder."


@dataclass(frozen=True)
class Adapted(Checkpoint):
    parent: Checkpoint
    config: SheetSage2Config

    @cached_property
    def contents(self) -> dict[str, Entry]:
        for name, entry in self.parent.contents.items():
            rank = self.config.lora_rank
            for factor, shape in zip(_factors(name), [(rank, entry.shape[-1]), (entry.shape[0], rank)], strict=False):
                if factor not in self._own.contents or self._own.contents[factor].shape != shape:
                    raise InputError(f"the adapter in {self.folder} lacks {factor} of shape {shape}")
        factors = {factor for name in self.parent.contents for factor in _factors(name)}
        own = {name: entry for name, entry in self._own.contents.items() if name not in factors}
        return own | {ENCODER + name: entry for name, entry in self.parent.contents.items()}

    def read(self, name: str) -> Tensor:
        if not name.startswith(ENCODER):
            return self._own.read(name)
        name = name.removeprefix(ENCODER)
        if not _factors(name):
            return self.parent.read(name)
        down, up = (self._own.read(factor).float() for factor in _factors(name))
        return self.parent.read(name).float().addmm(up, down, alpha=self.config.lora_alpha / self.config.lora_rank)

    @cached_property
    def _own(self) -> Checkpoint:
        return Checkpoint(self.folder)


def is_adapter(checkpoint: Checkpoint) -> bool:
    return read_json(checkpoint.file(CONFIG)).get("weights_format") == "adapter"


def joined(
    checkpoint: Checkpoint,
    config: SheetSage2Config,
    parent_name: str | Path | None,
    verify: bool,
    progress: bool,
    hub: dict[str, Any],
) -> Adapted:
    """An adapter with its parent, which by default is the one that it names."""
    settings = read_json(checkpoint.file(CONFIG))
    named = str(settings.get("base_model_name_or_path"))
    revision = None if parent_name else settings.get("base_model_revision")
    parent = Checkpoint.find(parent_name or named, (), progress, **hub | {"revision": revision})
    wrong = f"{parent_name or named} is not the parent of {checkpoint.folder}, which was trained on {named}"
    found = MERT2.outline(parent).config
    for name in (each.name for each in fields(found)):
        if (theirs := getattr(found, name)) != (ours := getattr(config.backbone_config, name)):
            raise InputError(f"{wrong}: its {name} is {theirs!r}, not {ours!r}")
    if verify:
        digest = parent.fingerprint(progress=progress)["files"].get(WEIGHTS, {}).get("sha256")
        if digest != settings.get("base_model_sha256"):
            raise InputError(f"{wrong}: its weights have another SHA-256")
    return Adapted(checkpoint.folder, parent, config)


def _factors(name: str) -> tuple[str, ...]:
    """The adapter's names for A and B of one of the parent's tensors, if it adapts that one."""
    if not name.endswith("_proj.weight"):
        return ()
    return tuple(f"adapter.{name.removesuffix('.weight')}.lora_{factor}.weight" for factor in "AB")
