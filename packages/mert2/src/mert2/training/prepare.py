"""Recordings → the tensors that the stages train on, so that they need no decoder, teacher or nnAudio."""

import re
import unicodedata
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mert2.config import MERT2Config
from mert2.recording import Recording
from mert2.training import spectra
from mert2.training.synthesizer import TargetSynthesizer
from mert2.training.teachers import Teacher, load_teacher, portable_name
from yue2_base import InputError, commands
from yue2_base.devices import choose_device, exact_inference, rank_device
from yue2_base.files import require_writable
from yue2_base.training import shards
from yue2_base.training.sources import Source, find_sources

MIN_SECONDS, MAX_SECONDS = 1, 3600


def prepare(
    recordings: str | Path,
    output: str | Path,
    teachers: Sequence[str] = (),
    targets: str | Path | None = None,
    device: str = "auto",
    progress: bool = True,
    local_files_only: bool = False,
) -> dict[str, Any]:
    """Store each recording's audio, mel, chroma and lyrics.

    With `teachers`, their features are stored too. With `targets`, a trained synthesizer, its own teachers run, and
    only its codes are kept of them.
    """
    sources, place = find_sources(Path(recordings)), choose_device(rank_device(device, commands.torchrun_rank()[1]))
    require_writable(Path(output))  # Before gigabytes of teachers are fetched.
    hub: dict[str, Any] = {"progress": progress, "local_files_only": local_files_only}
    synthesizer = TargetSynthesizer.from_pretrained(targets, device=place, **hub) if targets else None
    names = list(synthesizer.config.teachers if synthesizer else map(portable_name, teachers))
    loaded = [load_teacher(name, place, **hub) for name in names]
    with exact_inference(place):
        widths = [teacher(torch.zeros(spectra.RATE, device=place)).shape[1] for teacher in loaded]
    settings: dict[str, Any] = {"teachers": names, "widths": widths, "targets": None}
    if synthesizer:
        config, files = synthesizer.config, synthesizer.checkpoint and synthesizer.checkpoint.fingerprint()
        if widths != list(config.widths):
            raise InputError(f"the teachers of {targets} have changed: their widths are now {widths}")
        settings["targets"] = {"levels": config.levels, "codebook_size": config.codebook_size, "model": files}
    return shards.prepare(sources, Path(output), settings, partial(_song, loaded, synthesizer, place), progress)


def _song(
    teachers: list[Teacher], synthesizer: TargetSynthesizer | None, device: torch.device, source: Source
) -> dict[str, Any]:
    text = source.text("lyrics")
    with Recording(source.audio, MERT2Config(), max_seconds=MAX_SECONDS + 1) as recording:
        if not MIN_SECONDS <= recording.seconds <= MAX_SECONDS:
            raise InputError(f"a recording to train on must last from {MIN_SECONDS} to {MAX_SECONDS} s")
        # In float32: the front end would hear rounding noise in the bands that a recording leaves empty.
        audio = recording.read(0, recording.samples).to(device)
    with exact_inference(device):
        song = {"audio": audio, "mel": spectra.mel(audio).half(), "chroma": spectra.chroma(audio).half()}
        if teachers:
            song["views"] = torch.cat([teacher(audio) for teacher in teachers], dim=1).half()
        if not all(tensor.isfinite().all() for tensor in song.values()):
            raise InputError("its features are not finite: it is far too loud")
        if synthesizer:
            song["codes"] = torch.cat([synthesizer(block).codes.int() for block in song.pop("views").split(4096)])
    return song if text is None else song | {"lyrics": spelled(text)}


def spelled(lyrics: str) -> Tensor:
    """The UTF-8 bytes of what is sung: words in lower case, without [section tags] and punctuation."""
    sung = re.sub(r"\[[^\[\]\n]*\]|【[^【】\n]*】", " ", unicodedata.normalize("NFKC", lyrics).casefold())
    kept = (each if unicodedata.category(each)[0] in "LMN" else " " for each in re.sub("['’]", "", sung))
    return torch.tensor(list(" ".join("".join(kept).split()).encode()), dtype=torch.uint8)
