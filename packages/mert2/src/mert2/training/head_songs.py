"""A generator's own songs → the frozen encoder's features beside the codes that the songs were made from."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mert2.code_head import CodeHead, CodeHeadConfig, Parent
from mert2.config import RELEASED, MERT2Config
from mert2.head_file import names_a_file
from mert2.model import MERT2, download_options
from yue2_base import InputError, commands
from yue2_base.checkpoints import CONFIG
from yue2_base.devices import rank_device
from yue2_base.files import read_array, read_json, require_writable
from yue2_base.training import shards
from yue2_base.training.sources import Source

AUDIO, CODES, RESULT = "audio.flac", "semantic.npy", "result.json"


def prepare(
    songs: Path, folder: Path, encoder: str, layer: int | None = None, device: str = "auto", **options: Any
) -> dict[str, Any]:
    """By default the layer is the community's, or in a smaller encoder the one as far up."""
    sources, progress = find_songs(songs), options.get("progress", True)
    require_writable(folder)
    checkpoint = MERT2.find(encoder, **download_options(options))
    depth = MERT2.read_config(checkpoint).num_hidden_layers
    layer = layer or math.ceil(CodeHeadConfig.layer * depth / MERT2Config.num_hidden_layers)
    is_local = os.path.isdir(os.path.expanduser(encoder))  # noqa: PTH111, PTH112
    name = str(checkpoint.folder) if is_local else RELEASED.get(encoder, encoder)
    parent = Parent(name, layer, device=rank_device(device, commands.torchrun_rank()[1]), **options)
    settings = {"encoder": parent.sha256, "layer": layer}
    return shards.prepare(sources, folder, settings, partial(_fields, parent, name), progress)


def prepare_for_training(songs: Path, folder: Path, start: str | Path | None) -> None:
    """`start` is the encoder, or a head that names it."""
    if start and is_head(start):
        config = CodeHead.without_parent(start, progress=False).config
        prepare(songs, folder, config.base_model_name_or_path, config.layer)
    else:
        prepare(songs, folder, str(start or "full-song"))


def is_head(name: str | Path) -> bool:
    return names_a_file(name) or read_json(MERT2.find(name).file(CONFIG)).get("model_type") == CodeHead.model_type


def find_songs(given: Path) -> list[Source]:
    """The finished songs below a folder."""
    folders = [path.parent for path in sorted(given.rglob(CODES)) if path.with_name(RESULT).exists()]
    if not folders:
        cause = f"the head learns from folders of `yue2 generate` or `yue2 batch`, with {AUDIO}, {CODES} and {RESULT}"
        raise InputError(f"{given} holds no generated songs: {cause}")
    return [Source(path.relative_to(given).as_posix(), path / AUDIO, {"codes": path / CODES}) for path in folders]


def _fields(parent: Parent, name: str, song: Source) -> dict[str, Any]:
    codes, features = _read_codes(song.files["codes"]), parent.features(song.audio)
    if abs(len(features) - len(codes)) > 1:
        raise InputError(f"{song.audio} lasts {len(features)} frames, but has {len(codes)} codes: it was edited")
    frames = min(len(features), len(codes))
    facts = {"encoder": name, "highest_code": int(codes.max())}
    return {"features": features[:frames].half().contiguous(), "codes": codes[:frames], **facts}


def _read_codes(path: Path) -> Tensor:
    codes = read_array(path)
    if codes.ndim != 1 or codes.dtype.kind not in "iu" or not len(codes) or codes.min() < 0:
        raise InputError(f"{path} must hold one whole number from 0 for each frame")
    return torch.from_numpy(codes.astype(np.int64))
