"""The community's code head is one safetensors file, with no `config.json`. Here it is read as a checkpoint."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yue2_base import InputError
from yue2_base.checkpoints import CONFIG, WEIGHTS, Checkpoint
from yue2_base.files import file_record

PICKLES = (".pt", ".pth", ".ckpt", ".bin", ".pkl")


@dataclass(frozen=True)
class HeadFile(Checkpoint):
    name: str

    def file(self, name: str) -> Path:
        """It stands for both the weights and the configuration."""
        return self.folder / self.name

    def weight_files(self) -> list[Path]:
        return [self.file(WEIGHTS)]

    def fingerprint(self, verify: bool = True, progress: bool = False) -> dict[str, Any]:
        return {"files": {self.name: file_record(self.file(WEIGHTS))}}


def names_a_file(name: str | Path) -> bool:
    """A checkpoint's own weights do not count: without their `config.json`, they would get the wrong parent."""
    path = _local(name)
    if path.name == WEIGHTS:
        return path.is_file() and not path.with_name(CONFIG).exists()
    return path.suffix.lower() in (".safetensors", *PICKLES) and not path.is_dir()


def find(name: str | Path, **hub: Any) -> HeadFile:
    """A local file, or owner/repo/FILE on the Hub."""
    path = _local(name)
    if path.suffix.lower() in PICKLES:
        raise InputError(f"{name} is a pickle, which can run code when it is loaded; use the head's .safetensors file")
    if not path.is_file():
        parts = str(name).split("/", 2)
        if isinstance(name, Path) or path.is_absolute() or name.startswith(".") or len(parts) < 3:
            raise FileNotFoundError(f"there is no file {name} (one on the Hub is named owner/repo/FILE.safetensors)")
        repo, inside = "/".join(parts[:2]), parts[2]
        path = Checkpoint.find(repo, [inside], **hub).folder / inside
        if not path.is_file():
            raise FileNotFoundError(f"{repo} has no file {inside}")
    return HeadFile(path.parent.absolute(), path.name)


def sizes(checkpoint: Checkpoint) -> dict[str, Any]:
    """All that the shapes tell. They do not tell the parent, its layer or the number of attention heads."""
    shapes = {name: entry.shape for name, entry in checkpoint.contents.items()}
    try:
        (width, inputs), (_, window, _) = shapes["inp.weight"], shapes["pos"]
        (inner, _), (codes, _) = shapes["enc.layers.0.linear1.weight"], shapes["head.weight"]
    except KeyError, ValueError:
        cause = "it needs the tensors inp, pos, enc, norm and head"
        raise InputError(f"{checkpoint.file(WEIGHTS)} is not a code head: {cause}") from None
    return {
        "input_size": inputs,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": sum(name.endswith(".linear1.weight") for name in shapes),
        "window_frames": window,
        "codebook_size": codes,
    }


def _local(name: str | Path) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  Unlike pathlib, it leaves an unknown ~name alone.
