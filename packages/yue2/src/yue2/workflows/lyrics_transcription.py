"""Speech recognition for recordings without lyrics."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from yue2.lyrics import read_lyrics
from yue2_base import InputError
from yue2_base.extras import install_command
from yue2_base.files import write_text

if TYPE_CHECKING:
    from yue2_base.audio import Audio
    from yue2_eval import Recogniser

DEFAULT_RECOGNISER = "Qwen/Qwen3-ASR-1.7B-hf"  # The model that the paper uses.
PHRASE_PATTERN = re.compile(r"[^,.!?;，。！？；、]+")


class LyricsTranscriber:
    """Transcribes lyrics with the speech model `model_name`, which is loaded on first use."""

    def __init__(self, model_name: str, device: str, local_files_only: bool) -> None:
        self.model_name = model_name
        self.device = device
        self.local_files_only = local_files_only
        self._model: Recogniser | None = None

    def load_model(self) -> Recogniser:
        """Return the speech model, or raise InputError if the `lyrics` extra is not installed."""
        if self._model is None:
            try:
                from yue2_eval import Recogniser

                self._model = Recogniser(self.model_name, self.device, None, self.local_files_only)
            except ModuleNotFoundError:
                hint = install_command("yue2", "lyrics")
                raise InputError(f"pass the lyrics, or install the recogniser to transcribe them: {hint}") from None
        return self._model

    def transcribe(self, audio: Path | Audio, cache_path: Path | None, sample_rate: int = 0) -> str:
        """Transcribe `audio` (a path, or a mono array at `sample_rate`) and return one phrase per line.

        If `cache_path` exists, return its contents without running the model. Otherwise write the result to it.
        """
        if cache_path and cache_path.exists():
            return read_lyrics(cache_path)
        transcript = self.load_model()(audio, sample_rate)
        phrases = [phrase.strip() for phrase in PHRASE_PATTERN.findall(transcript)]
        lyrics = "".join(f"{phrase}\n" for phrase in phrases if phrase)
        if cache_path:
            write_text(cache_path, lyrics)
        return lyrics
