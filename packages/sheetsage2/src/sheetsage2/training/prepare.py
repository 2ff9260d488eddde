"""Recordings and their annotations → shards, from which the transcriber and the Prober both train."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mert2 import MERT2Config, Recording
from sheetsage2.label_files import read_labels, tables_in
from sheetsage2.labels import Labels
from yue2_base import InputError
from yue2_base.files import SCORE_SUFFIXES
from yue2_base.training import shards
from yue2_base.training.shards import Shards, Song
from yue2_base.training.sources import Source, find_sources

AUDIO, RATE = "audio", MERT2Config().sampling_rate
SETTINGS = {"package": "sheetsage2", "sampling_rate": RATE}
FOLDER_COLUMN, SCORE_COLUMN = "annotations_path", "score_path"


def prepare(given: Path, folder: Path, annotations: Path | None = None, progress: bool = True) -> dict[str, Any]:
    """`given` is a folder of recordings or a manifest. `annotations` holds a folder of tables for each recording."""
    sources = find_sources(given)
    if annotations:
        if not annotations.is_dir():
            raise InputError(f"there is no folder {annotations}")
        sources = [_with_tables(source, annotations) for source in sources]
    return shards.prepare(sources, folder, SETTINGS, _fields, progress)


def labels_of(song: Song) -> Labels:
    return Labels.from_arrays({name: song.read(name) for name in song.shapes if name != AUDIO})


def require_prepared(songs: Shards, backbone: MERT2Config) -> None:
    """For this package, and at the rate that this encoder hears."""
    if songs.settings != SETTINGS:
        raise InputError(f"{songs.place} was prepared for another model; run `sheetsage2 prepare`")
    if backbone.sampling_rate != RATE:
        raise InputError(
            f"the encoder must hear {RATE:,} Hz, as the prepared songs are, not {backbone.sampling_rate:,}"
        )


def _with_tables(source: Source, annotations: Path) -> Source:
    """`transcribe` and `label` name a folder NAME, or NAME-flac where only the suffix tells two recordings apart."""
    name = Path(source.name)
    folder = annotations if name.is_absolute() else annotations / name.parent
    places = (folder / stem for stem in (f"{name.stem}-{name.suffix[1:]}", name.stem))
    found = next((place for place in places if place.is_dir()), None)
    return replace(source, files={FOLDER_COLUMN: found, **source.files}) if found else source


def _fields(source: Source) -> dict[str, Any]:
    path = _annotations(source)
    with Recording(source.audio, MERT2Config()) as recording:
        arrays = read_labels(path, recording.seconds).arrays()
        if not arrays:
            raise InputError(f"the tables in {path} are empty")
        audio = recording.read(0, recording.samples)  # In 16 bits, rounding noise would fill the empty mel bands.
    return {AUDIO: audio} | {name: torch.from_numpy(array) for name, array in arrays.items()}


def _annotations(source: Source) -> Path:
    """What a manifest names comes first, and then tables before a score."""
    named, beside = source.file(FOLDER_COLUMN, SCORE_COLUMN), source.file("")
    if named and not named.exists():
        raise InputError(f"there is no file or folder {named}")
    if path := named or (beside if beside and beside.is_dir() and tables_in(beside) else source.file(*SCORE_SUFFIXES)):
        return path
    stem = source.audio.stem
    raise InputError(f"it has no annotations, such as {stem}/beat.lab or {stem}.abc; see also --annotations")
