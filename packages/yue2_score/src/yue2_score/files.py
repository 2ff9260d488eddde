"""Reading and writing scores in each format. The libraries behind MIDI and MusicXML load only when they are used."""

from pathlib import Path
from typing import TYPE_CHECKING

from yue2_base import InputError
from yue2_base.files import read_text, whole_file, write_text
from yue2_score.errors import MAX_BYTES, ScoreError

if TYPE_CHECKING:
    from yue2_score.score import Score

MIDI = (".mid", ".midi", ".kar")
MUSICXML = (".musicxml", ".xml", ".mxl")
AUDIO = (".flac", ".wav", ".mp3")
WRITABLE = (".abc", *MIDI[:2], *MUSICXML, ".svg", ".txt", *AUDIO)


def load(path: str | Path, *, tune: int | str | None = None, melody: int | str | None = None) -> Score:
    """Read MIDI, MusicXML or, under any other suffix, ABC. The score's `report` says what was changed or dropped.

    `tune` picks from an ABC collection, and `melody` picks the voice, part or track: by number from 1, or by name.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ScoreError(f"the file is too large: the limit is {MAX_BYTES >> 20} MiB")
        if suffix in MIDI:
            from yue2_score.midi import reader as midi_reader

            return midi_reader.read(path.read_bytes(), melody)
        if suffix in MUSICXML:
            from yue2_score.musicxml import reader as musicxml_reader

            return musicxml_reader.read(path.read_bytes(), melody)
        return from_abc(read_text(path), tune, melody)
    except ScoreError as error:
        raise ScoreError(error.cause, error.line, error.bar, path) from None
    except InputError:
        raise ScoreError("it is not ABC text, nor named as MIDI or MusicXML", source=path) from None


def native_text(source: str | Path) -> tuple[str, Score]:
    """What to give YuE2 for a score's text or file, and that score. Legal native text comes back as it is."""
    score = load(source) if isinstance(source, Path) else from_abc(source, None, None)
    if score.report or (isinstance(source, Path) and source.suffix.lower() in (*MIDI, *MUSICXML)):
        return score.to_abc(), score
    return read_text(source) if isinstance(source, Path) else source, score


def from_abc(text: str, tune: int | str | None, melody: int | str | None) -> Score:
    from yue2_score.abc import reader as abc_reader

    return abc_reader.read(text, tune, melody)


def check_name(path: Path) -> None:
    if path.suffix.lower() not in WRITABLE:
        raise ScoreError(f"the name must end in {', '.join(WRITABLE)}", source=path)


def save(score: Score, path: Path) -> None:
    check_name(path)
    suffix = path.suffix.lower()
    if suffix == ".abc":
        write_text(path, score.to_abc())
    elif suffix == ".txt":
        if not score.lyrics:
            raise ScoreError("the score has no lyrics to write", source=path)
        write_text(path, score.lyrics + "\n")
    elif suffix == ".svg":
        write_text(path, score.to_svg())
    elif suffix in AUDIO:
        from yue2_base.audio import write_audio
        from yue2_score import preview

        write_audio(path, preview.blocks(score), preview.SAMPLE_RATE)
    else:
        with whole_file(path) as file:
            file.write(_encoded(score, suffix))


def _encoded(score: Score, suffix: str) -> bytes:
    if suffix in MIDI:
        from yue2_score.midi import writer as midi_writer

        return midi_writer.write(score)
    from yue2_score.musicxml import writer as musicxml_writer

    return musicxml_writer.write(score, zipped=suffix == ".mxl")
