"""Options that several subcommands share. Each dataclass is a group whose fields become flags."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from yue2.cli.request_files import read_generation_config
from yue2.config import RELEASED
from yue2.inference.job import GenerationJob
from yue2.lyrics import read_lyrics
from yue2.protocol import MAX_CANDIDATES, GenerationConfig, get_preset
from yue2.workflows.output_directory import validate_song_directory
from yue2_base import InputError
from yue2_base.commands import Device, Dtype, Offline, Quiet, Revision
from yue2_base.files import require_writable

if TYPE_CHECKING:
    from yue2.inference.song_engine import SongEngine
    from yue2.pipeline import YuE2Pipeline

Cot = Annotated[
    Literal["full", "melody", "off"] | None,
    Option(case_sensitive=False, help="Plan melody and chords (full, the default), the melody alone, or nothing."),
]
Style = Annotated[str | None, Option(help="Language, genre, voice, instruments and mood.")]
AbcFile = Annotated[Path | None, Option(help="An ABC, MIDI or MusicXML score to perform.")]
Seed = Annotated[int | None, Option(help="The same seed gives the same song.  [default: 831001]")]
CfgScale = Annotated[float | None, Option(help="The guidance scale for the style and lyrics, from 0 to 20.")]
BaseModel = Annotated[str | None, Option(help="The transcriber's MERT2 base model.  [default: the one that it names]")]
Recogniser = Annotated[str, Option(help="The speech model that transcribes missing lyrics: a directory or a Hub repo.")]
Resume = Annotated[bool, Option("--resume", help="Continue from the last completed stage of the same song.")]
PresetName = Annotated[
    Literal["exact", "fast", "draft"], Option(case_sensitive=False, help="fast and draft approximate the model.")
]

CHECKPOINT_HELP = "nano, a directory or a Hub repo."
LORA_PATTERN = re.compile(r"(?P<path>.+?)(?::(?P<token>-?\d*\.?\d+)(?:,(?P<acoustic>-?\d*\.?\d+))?)?")
TEXT_FILE_PATTERN = re.compile(r".*\.(txt|lrc|md)", re.IGNORECASE)


@dataclass
class LyricsOptions:
    """The lyrics, as text or as a file."""

    lyrics: Annotated[str | None, Option(help=r"In sections such as [Verse] and [Chorus]. \n starts a line.")] = None
    lyrics_file: Annotated[Path | None, Option(help="A text file of lyrics, instead of --lyrics.")] = None

    def read_lyrics(self) -> str | None:
        """Return the lyrics, or None if neither flag was passed."""
        if self.lyrics_file:
            return read_lyrics(self.lyrics_file)
        if self.lyrics is None:
            return None
        if TEXT_FILE_PATTERN.fullmatch(self.lyrics):
            raise InputError(f"--lyrics takes the text itself, not a file such as {self.lyrics}; see --help")
        return self.lyrics.replace(r"\n", "\n")  # Shells pass this escape sequence as two characters.


@dataclass
class ControlOptions:
    """The fields of `ScoreControls`."""

    instrumental: Annotated[bool, Option("--instrumental", help="Move the melody to an instrument.")] = False
    key: Annotated[str | None, Option(help="Transpose to this key, such as D, Bb or F#m.")] = None
    bpm: Annotated[int | None, Option(help="The tempo, in quarter notes per minute.")] = None
    seconds: Annotated[float | None, Option(help="Fit the score to this duration.")] = None


@dataclass
class ModelOptions:
    """The checkpoints, device, precision and generation settings."""

    config: Annotated[Path | None, Option(help='JSON settings, such as {"semantic": {"max_tokens": 750}}.')] = None
    model: Annotated[str | None, Option(help=f"The generator: {CHECKPOINT_HELP}  [default: {RELEASED}]")] = None
    vae: Annotated[str | None, Option(help=f"standard, legacy, {CHECKPOINT_HELP}  [default: the model's]")] = None
    lora: Annotated[
        list[str] | None, Option(metavar="FILE", help="A LoRA adapter. FILE:0.8 or FILE:1,0.5 sets strengths.")
    ] = None
    revision: Revision = None
    vae_revision: Annotated[str | None, Option(help="Branch, tag or commit of the VAE's repo.")] = None
    offline: Offline = False
    device: Device = "auto"
    dtype: Dtype = "bfloat16"
    preset: PresetName = "exact"
    int8: Annotated[bool | None, Option("--int8/--no-int8", help="8-bit token expert.  [default: the preset's]")] = None
    half_vae: Annotated[
        bool | None, Option("--half-vae/--no-half-vae", help="16-bit VAE.  [default: the preset's]")
    ] = None
    budget: Annotated[float | None, Option(help="The device memory limit in GiB.  [default: the free memory]")] = None
    quiet: Quiet = False

    def load_generation_config(self) -> GenerationConfig:
        """Return the settings in `--config`, with the solver defaults of `--preset`."""
        return get_preset(self.preset).apply_solver_defaults(read_generation_config(self.config))

    def load_pipeline(self) -> YuE2Pipeline:
        adapters = [_parse_lora_argument(argument) for argument in self.lora or ()]
        from yue2.pipeline import YuE2Pipeline

        pipe = YuE2Pipeline.from_pretrained(
            self.model or RELEASED,
            vae=self.vae,
            revision=self.revision,
            vae_revision=self.vae_revision,
            local_files_only=self.offline,
            device=self.device,
            dtype=self.dtype,
            memory_budget_gib=self.budget,
            generation_config=self.load_generation_config(),
            progress=not self.quiet,
            preset=self.preset,
            int8=self.int8,
            half_vae=self.half_vae,
        )
        for path, token_strength, acoustic_strength in adapters:
            pipe.load_lora(path, token_strength, acoustic_strength)
        return pipe

    def load_engine(self) -> SongEngine:
        return self.load_pipeline()._engine


@dataclass
class OutputOptions:
    """The output directory of one song, its last stage, and its candidates."""

    stage: Annotated[Literal["plan", "audio"], Option(case_sensitive=False, help="The last stage to run.")] = "audio"
    output: Annotated[Path, Option(help="The song is written to OUTPUT/ID.")] = Path("runs/default")
    id: Annotated[str | None, Option(help="The name of the song's directory.  [default: the next unused one]")] = None
    resume: Resume = False
    best_of: Annotated[
        int, Option(min=1, max=MAX_CANDIDATES, help="Generate this many candidates, and select the best.")
    ] = 1
    judge: Annotated[list[str] | None, Option(metavar="NAME[=MODEL]", help="songbench, q3o, lyrics or agreement.")] = (
        None
    )

    @property
    def plan_only(self) -> bool:
        return self.stage == "plan"

    def validate_for_job(self, job: GenerationJob, has_explicit_id: bool) -> None:
        """Reject conflicting flags and an unusable output directory, before any model is downloaded."""
        if self.best_of > 1 and self.plan_only:
            raise InputError("--best-of judges audio, so it cannot be combined with --stage plan")
        if self.best_of > 1 and self.resume and not has_explicit_id:
            raise InputError("--best-of with --resume requires --id")
        if self.judge and self.best_of == 1:
            raise InputError("--judge selects among candidates, so it requires --best-of")
        source_directory = job.parent.song.directory if job.parent else None
        if source_directory and self.output.resolve().is_relative_to(source_directory):
            raise InputError(
                f"--output {self.output} is inside the source song's directory, which is never changed; choose another"
            )
        require_writable(self.output)
        if has_explicit_id and not self.resume:
            validate_song_directory(self.output / job.request.id, resume_key=None)


def _parse_lora_argument(argument: str) -> tuple[Path, float, float]:
    """Parse FILE[:STRENGTH[,ACOUSTIC_STRENGTH]] into a path and the strengths of the two experts."""
    match = LORA_PATTERN.fullmatch(argument)
    path = Path(match["path"] if match else argument).expanduser()
    if not match or not path.is_file():
        raise InputError(f"there is no adapter file {path}")
    token_strength = float(match["token"] or 1)
    return path, token_strength, float(match["acoustic"] or token_strength)
