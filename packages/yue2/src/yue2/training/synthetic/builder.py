"""Writing the corpus. A song depends only on the seed and its number, so any rank can make it, at any time."""

import logging
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

from yue2.controls.duration import fit_to_duration
from yue2.training.synthetic import band, excerpts, tunes
from yue2.training.synthetic.sounds import SAMPLE_RATE
from yue2_base import InputError, commands
from yue2_base.audio import write_audio
from yue2_base.files import SCORE_SUFFIXES, locked, read_json, write_json, write_text
from yue2_score import Score, ScoreError, load

TRAIN, HELD_OUT = "train", "held_out"
HELD_OUT_EVERY, EXCERPT_EVERY = 20, 4
ANY_SECONDS = 6, 38

logger = logging.getLogger(__name__)


def build(
    output: Path,
    songs: int,
    seed: int,
    tune_folder: Path | None = None,
    any_length: bool = False,
    progress: bool = True,
) -> dict[str, int]:
    """Make this rank's share of the songs that `output` lacks. Returns how many of its share each split holds."""
    files = _score_files(tune_folder) if tune_folder else []
    settings = {"seed": seed, "tunes": [path.relative_to(tune_folder or "").as_posix() for path in files]}
    (rank, ranks), unusable = commands.torchrun_rank(), set[Path]()
    with locked(output / f".lock-{rank}", f"another command is writing a corpus to {output}"):
        _claim(output, settings | {"any_length": True} if any_length else settings)
        splits = {number: _split_holding(output, number) for number in range(rank, songs, ranks)}
        missing = [number for number, split in splits.items() if split is None]
        with commands.progress("corpus", len(missing), "songs", progress) as advance:
            for number in missing:
                random = Random(f"{seed} {number}")
                score, identity = _borrowed(files, number, seed, unusable) or (tunes.compose(random), number)
                splits[number] = split = HELD_OUT if identity % HELD_OUT_EVERY == 1 else TRAIN
                write_song(_audio_path(output, split, number), recut(score, random) if any_length else score, random)
                advance(1)
    counts = Counter(splits.values())
    return {split: counts[split] for split in (TRAIN, HELD_OUT)}


def recut(score: Score, random: Random) -> Score:
    """With any number of bars, as `--seconds` makes it. A model that hears only whole phrases ends only after those."""
    bar = score.seconds / len(score.meters)
    with suppress(InputError):
        return fit_to_duration(score, "", bar * round(random.uniform(*ANY_SECONDS) / bar), allow_tempo_change=False)[0]
    return score


def _borrowed(files: list[Path], number: int, seed: int, unusable: set[Path]) -> tuple[Score, int] | None:
    """An excerpt and its tune's identity, if it is the turn of a file that gives one."""
    turn, place = divmod(number, EXCERPT_EVERY)
    if not files or place or (path := files[turn % len(files)]) in unusable:
        return None
    try:
        score = load(path)
        return excerpts.excerpt(score, Random(f"{seed} {number} excerpt")), excerpts.identity(score)
    except ScoreError as error:
        logger.warning(f"warning: {path} is left out: {error.cause}")
        unusable.add(path)
        return None


def write_song(audio: Path, score: Score, random: Random) -> None:
    style = random.choice(list(band.STYLES))
    tags = "\n\n".join(f"[{section.label.title()}]" for section in score.sections)
    write_text(audio.with_suffix(".abc"), score.to_abc())
    write_text(audio.with_suffix(".style.txt"), band.describe(style, score, random) + "\n")
    write_text(audio.with_suffix(".lyrics.txt"), tags + "\n")
    write_audio(audio, band.perform(score, style), SAMPLE_RATE)  # Last, since it marks the song as finished.


def _audio_path(output: Path, split: str, number: int) -> Path:
    return output / split / f"{number:06}.flac"


def _split_holding(output: Path, number: int) -> str | None:
    return next((split for split in (TRAIN, HELD_OUT) if _audio_path(output, split, number).exists()), None)


def _score_files(folder: Path) -> list[Path]:
    found = [path for path in folder.rglob("[!.]*") if path.suffix[1:].lower() in SCORE_SUFFIXES and path.is_file()]
    if not found:
        raise InputError(f"{folder} holds no ABC, MIDI or MusicXML files")
    return sorted(found, key=Path.as_posix)


def _claim(output: Path, settings: dict[str, object]) -> None:
    """Songs of other settings would mix with these, and might put one tune in both splits."""
    record = output / "corpus.json"
    is_used = any((output / split).exists() for split in (TRAIN, HELD_OUT))
    if is_used and (not record.exists() or read_json(record) != settings):
        raise InputError(f"{output} holds songs from another seed, other tunes or other lengths; choose another folder")
    write_json(record, settings)
