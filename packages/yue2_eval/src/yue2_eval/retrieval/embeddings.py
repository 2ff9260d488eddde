"""Embeddings as CLEWS and Discogs-VINet save them: a torch tensor of segments, and a NumPy array of one row."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from yue2_base import InputError


def read_embedding(path: Path) -> Tensor:
    """(segments, dimensions) from a .npy, .safetensors or torch file. None of them can run code."""
    try:
        with warnings.catch_warnings(action="ignore"):
            stored = _load(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or 'it is damaged'}") from None
    except Exception:  # Unpickling a damaged file can fail in any way.
        raise InputError(f"{path} is not a .npy, .safetensors or torch file that holds only numbers") from None
    if isinstance(stored, dict) and len(stored) == 1:
        (stored,) = stored.values()
    return as_segments(stored, path)


def as_segments(embedding: Any, name: object) -> Tensor:
    """Float32 (segments, dimensions). A vector is one segment, and a batch of one is unpacked."""
    if not isinstance(embedding, Tensor):
        try:
            embedding = torch.from_numpy(np.array(embedding, dtype=np.float32))
        except TypeError, ValueError:
            raise InputError(f"{name} must hold one array, not a {type(embedding).__name__}") from None
    if embedding.ndim == 0 or not embedding.numel() or embedding.shape[:-2].numel() != 1:
        raise InputError(f"{name} must be a vector or (segments, dimensions), not {tuple(embedding.shape)}")
    segments = embedding.detach().reshape(-1, embedding.shape[-1]).float()
    if not 0 < segments.square().sum() < torch.inf:
        raise InputError(f"{name} is all zeros, or not finite")
    return segments


def _load(path: Path) -> Any:
    """By content, since some versions of CLEWS keep the recording's suffix."""
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return np.load(path, allow_pickle=False)
    return load_file(path) if start[8:] == b"{" else torch.load(path, map_location="cpu", weights_only=True)
