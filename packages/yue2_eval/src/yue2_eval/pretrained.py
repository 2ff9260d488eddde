"""Loading other people's models through transformers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants

from yue2_base import InputError, commands
from yue2_base.checkpoints import Checkpoint

PROCESSOR_FILES = ("*.json", "*.txt", "*.jinja", "*.model")
UNUSED_IN_INFERENCE = ("masked_spec_embed",)


def fetch(model: str, local_files_only: bool = False) -> Path:
    """A folder, or a Hub repo without its pickles and code."""
    checkpoint = Checkpoint.find(model, PROCESSOR_FILES, local_files_only=local_files_only)
    checkpoint.file("config.json")
    checkpoint.weight_files()
    return checkpoint.folder


def load_network(kind: Any, folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    """transformers would fill in missing weights at random, and the scores would look plausible."""
    network, report = kind.from_pretrained(folder, dtype=dtype, use_safetensors=True, output_loading_info=True)
    if missing := sorted(name for name in report["missing_keys"] if not name.endswith(UNUSED_IN_INFERENCE)):
        raise InputError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    return network.to(device).eval()


@contextmanager
def offline(is_wanted: bool) -> Iterator[None]:
    """The makers' loaders fetch further repos by themselves, and pass no option on to those downloads."""
    before = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = before or is_wanted
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


@contextmanager
def loading(model: str) -> Iterator[None]:
    """Whatever a maker's loader raises becomes one line, and what it prints stays out of the results."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot load {model}: {commands.describe(error)}") from error
