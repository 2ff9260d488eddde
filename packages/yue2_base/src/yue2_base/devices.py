"""Choosing the device and the precision."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from yue2_base import InputError
from yue2_base.kernels.onednn import supports_onednn_matmul

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
# In versions 2 and 1: the file of the limit, and the count of what cannot be dropped as the page cache can.
CONTROL_GROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """The named device, if this machine has it. "auto" takes CUDA, else MPS, else the CPU."""
    counts = {"cuda": usable_cards(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    kind, _, index = (present[0] if name == "auto" else str(name).lower()).partition(":")
    if (index and not index.isdecimal()) or int(index or 0) >= counts.get(kind, 0):
        raise InputError(f"there is no device {str(name)!r} here; choose auto, {' or '.join(present)}")
    return torch.device(kind, int(index)) if index else torch.device(kind)


def rank_device(name: str, ranks: int) -> str:
    """As `choose_device`, but each of several ranks takes a card of its own."""
    device = choose_device(name)
    is_shared = ranks > 1 and device.type == "cuda" and device.index is None
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if is_shared else str(device)


def usable_cards() -> int:
    """Torch also counts cards whose driver is too old for it."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def free_bytes(device: torch.device) -> int:
    """What can still be allocated there. MPS shares the system's memory."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return min([psutil.virtual_memory().available, *room_in_control_groups()])


def room_in_control_groups(root: Path = Path("/")) -> Iterator[int]:
    """Docker and Slurm cap a process's memory through these, and the system's own figures ignore that."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in CONTROL_GROUP_FILES:
            limit, used = CONTROL_GROUP_FILES[controller]
            for group in (Path(name), *Path(name).parents):
                folder = root / "sys/fs/cgroup" / controller / group.relative_to("/")
                with suppress(OSError, ValueError):  # It is hidden from the container, or its limit is "max".
                    usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield int((folder / limit).read_text()) - int(usage[used])


def release_memory(device: torch.device) -> None:
    """Hand what has been freed back to the system. Torch would keep a card's, and glibc the gaps in its heap."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def choose_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    dtype = DTYPES.get(SHORT_NAMES.get(str(name), dtype_name(name)))
    if dtype is None:
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {name!r}")
    if dtype == torch.bfloat16 and device.type == "cuda":
        with torch.cuda.device(device):
            if not torch.cuda.is_bf16_supported(including_emulation=False):
                raise InputError(f"{torch.cuda.get_device_name()} has no bfloat16; choose dtype float16 or float32")
    return dtype


def fast_dtype(device: torch.device) -> torch.dtype:
    """The most accurate half precision that the device multiplies natively, or float32 if it has none."""
    if device.type != "cpu":
        return torch.float16
    return next(filter(supports_onednn_matmul, (torch.float16, torch.bfloat16)), torch.float32)


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@contextmanager
def exact_inference(device: torch.device) -> Iterator[None]:
    """No gradients, no autocast and no TF32 (which torch turns on for convolutions), for this block only."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv] if device.type == "cuda" else []  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        # Triton and graph capture use the current device, and not that of their tensors.
        current_device = torch.cuda.device(device if device.type == "cuda" else -1)
        with torch.inference_mode(), torch.autocast(device.type, enabled=False), current_device:
            yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision
