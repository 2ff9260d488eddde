"""What every judge is."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from yue2_base.extras import install_command

if TYPE_CHECKING:
    from yue2_base.audio import Audio
    from yue2_eval.heard import Transcriber
    from yue2_eval.songs import Song


class Judge(ABC):
    name: ClassVar[str]
    rate: ClassVar[int]  # Of the mono audio that it hears.
    modules: ClassVar[tuple[str, ...]]  # What it imports,
    extra: ClassVar[str]  # and the extra that installs them.
    default_model: ClassVar[str | None]  # None if the user must give a file.
    fields: ClassVar[tuple[str, ...]] = ()  # What it reads of a Song.

    @classmethod  # noqa: B027
    def check(cls, model: str | None) -> None:
        """Refuse, without loading anything, a `model` that is known to be invalid."""

    @abstractmethod
    def __init__(self, model: str, device: str, transcriber: Transcriber) -> None:
        """Load `model`: a Hub repo, a folder or a file."""

    @abstractmethod
    def __call__(self, audio: Audio, song: Song) -> dict[str, Any]:
        """Score (samples,) at `rate`. Raises InputError for a song that it cannot judge."""

    @classmethod
    def install_command(cls) -> str:
        return install_command("yue2_eval", cls.extra)


def local_path(model: str) -> Path:
    return Path(os.path.expanduser(model))  # noqa: PTH111  Unlike pathlib, it leaves an unknown ~name alone.
