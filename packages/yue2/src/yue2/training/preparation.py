"""Recordings → the three views of equation 8: a score, codes and latents, beside the style and the lyrics."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import oobleck_vae
import yue2_score
from yue2.config import DEFAULT_TRANSCRIBER
from yue2.protocol import SongRequest
from yue2.workflows.lyrics_transcription import DEFAULT_RECOGNISER, LyricsTranscriber
from yue2_base import NANO, InputError, commands
from yue2_base.audio import read_blocks
from yue2_base.devices import rank_device
from yue2_base.files import SCORE_SUFFIXES
from yue2_base.training import shards
from yue2_base.training.sources import Source, find_sources

SCORE_FILES = ("abc_path", "score_path", *SCORE_SUFFIXES)
MAX_MINUTES = 20
FRAME_SLACK = 2  # The VAE and the tokenizer round a recording's end differently.

logger = logging.getLogger(__name__)


def prepare(
    recordings: str | Path,
    output: str | Path,
    *,
    tokenizer: str | Path | None = None,
    vae: str | Path = oobleck_vae.RELEASED["standard"],
    transcriber: str | Path = DEFAULT_TRANSCRIBER,
    base_model: str | Path | None = None,
    recogniser: str = DEFAULT_RECOGNISER,
    style: str | None = None,
    lyrics: str | None = None,
    device: str = "auto",
    local_files_only: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Prepare a folder or manifest of recordings, or under torchrun this rank's share of it.

    Without a `tokenizer` there are no codes. `style` and `lyrics` are for recordings that have none. The
    transcriber and the recogniser are loaded only if a score or lyrics are still missing.
    """
    output, sources = Path(output), [_filled_in(source, style, lyrics) for source in find_sources(Path(recordings))]
    rank, ranks = commands.torchrun_rank()
    options = {"device": rank_device(device, ranks), "local_files_only": local_files_only, "progress": progress}
    analysis = Analysis(vae, tokenizer, base_model, options)
    shards.check_folder(output, analysis.settings)
    if not all(map(_has_score, sources[rank::ranks])):
        heard_by = {"transcriber": analysis.load_transcriber(transcriber, base_model, options)}  # For their stamps.
        sources = [each if _has_score(each) else replace(each, cells={**each.cells, **heard_by}) for each in sources]
    lyrics_transcriber = LyricsTranscriber(recogniser, str(options["device"]), local_files_only)
    sources[rank::ranks] = _with_lyrics(sources[rank::ranks], lyrics_transcriber, output / "lyrics", progress)
    del lyrics_transcriber
    return shards.prepare(sources, output, analysis.settings, analysis, progress)


class Analysis:
    """The frozen models that hear a recording."""

    def __init__(
        self, vae: str | Path, tokenizer: str | Path | None, base_model: str | Path | None, options: dict[str, Any]
    ) -> None:
        self.vae = oobleck_vae.OobleckVAE.from_pretrained(vae, **options)
        self.vae_name = str(Path(vae).absolute() if vae != NANO and Path(vae).is_dir() else vae)
        self.tokenizer: Any = None
        self.transcriber: Any = None
        if tokenizer is not None:
            from mert2 import load_tokenizer

            self.tokenizer = load_tokenizer(tokenizer, base_model, **options)
        assert self.vae.checkpoint
        self.settings = {
            "vae": self.vae.checkpoint.fingerprint(),
            "tokenizer": self.tokenizer and self.tokenizer.fingerprint(),
            "latent_dim": self.vae.config.latent_dim,
            "codebook_size": self.tokenizer and self.tokenizer.config.codebook_size,
        }

    def load_transcriber(self, name: str | Path, base_model: str | Path | None, options: dict[str, Any]) -> object:
        """Returns what identifies it."""
        from sheetsage2 import SheetSage2

        self.transcriber = SheetSage2.from_pretrained(name, base_model, **options)
        return self.transcriber.checkpoint.fingerprint(verify=False)

    def __call__(self, source: Source) -> dict[str, Any]:
        latents = self.vae.encode(self._blocks(source.audio))[0].T
        request = SongRequest.from_dict({field: source.text(field) for field in ("style", "lyrics")})
        texts = {"style": request.style.strip(), "lyrics": request.lyrics}
        if score := self._score(source):
            texts |= {"melody": score.melody_only().to_abc()} | ({"score": score.to_abc()} if score.chords else {})
        song: dict[str, Any] = {
            name: torch.tensor(list(text.encode()), dtype=torch.uint8) for name, text in texts.items()
        }
        if self.tokenizer:
            codes = self.tokenizer.tokenize(source.audio)
            if abs(len(codes) - len(latents)) > FRAME_SLACK:
                raise InputError(f"the tokenizer gives {len(codes)} frames and the VAE {len(latents)}; both need 25 Hz")
            song["codes"], latents = codes[: len(latents)].int(), latents[: len(codes)]
        return song | {"latents": latents.half().contiguous(), "vae": self.vae_name}

    def _score(self, source: Source) -> yue2_score.Score | None:
        if "abc" in source.cells:
            return yue2_score.Score.from_abc(str(source.cells["abc"]))
        if path := source.file(*SCORE_FILES):
            return yue2_score.load(path)
        heard = self.transcriber.transcribe(source.audio, progress=False)
        if heard.score is None:
            logger.warning(f"warning: {source.name} is kept without a score: {heard['abc_error']}")
        return heard.score

    def _blocks(self, path: Path) -> Iterator[Tensor]:
        samples, rate = 0, self.vae.config.sample_rate
        for block in read_blocks(path, rate):
            if (samples := samples + block.shape[1]) > MAX_MINUTES * 60 * rate:
                raise InputError(f"it is longer than {MAX_MINUTES} minutes; cut it into songs")
            yield torch.from_numpy(block)[None]


def _has_score(source: Source) -> bool:
    return "abc" in source.cells or source.file(*SCORE_FILES) is not None


def _filled_in(source: Source, style: str | None, lyrics: str | None) -> Source:
    defaults = {"style": source.cells.get("tags", style), "lyrics": lyrics}
    added = {kind: text for kind, text in defaults.items() if text is not None and not source.has(kind)}
    if not (source := replace(source, cells={**source.cells, **added})).has("style"):
        raise InputError(f"{source.name} has no style; write one in {source.audio.stem}.style.txt, or pass --style")
    return source


def _with_lyrics(
    sources: list[Source], lyrics_transcriber: LyricsTranscriber, folder: Path, progress: bool
) -> list[Source]:
    """Those without lyrics get a file in `folder`. It is written once, so that corrections stay."""
    files = {
        source.name: folder
        / f"{source.audio.stem:.60}-{hashlib.sha256(ascii(source.name).encode()).hexdigest()[:8]}.txt"
        for source in sources
        if not source.has("lyrics")
    }
    if unheard := [source for source in sources if source.name in files and not files[source.name].exists()]:
        missing = f"{len(unheard)} recordings have no lyrics, such as {unheard[0].audio.stem}.lyrics.txt"
        logger.warning(f'warning: {missing}; what is heard goes to {folder} to correct. --lyrics "" gives them none')
        lyrics_transcriber.load_model()
        with commands.progress("lyrics", len(unheard), "songs", progress) as advance:
            for source in unheard:
                with suppress(InputError):  # A bad recording is listed when it is analysed.
                    lyrics_transcriber.transcribe(source.audio, files[source.name])
                advance(1)
    return [
        replace(source, files={**source.files, "lyrics.txt": files[source.name]}) if source.name in files else source
        for source in sources
    ]
