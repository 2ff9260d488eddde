"""The result of transcribing a recording, and its folder of files."""

import json
import logging
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from sheetsage2 import midi, records, tables
from sheetsage2.annotations import Annotations
from sheetsage2.notices import Notices
from sheetsage2.sheet import Sheet
from sheetsage2.windows import Stitcher
from yue2_base import InputError
from yue2_base.files import file_record, read_json, require_writable, whole_file, write_json
from yue2_score import Score

BULKY_KEYS = ("midi", "midis", "events", "labs", "playback", "tokens")  # They have files of their own.
# A transcription without a score may lack these, and must not leave an earlier one's behind.
SCORE_FILES = ("score.abc", "score.svg", "score.flac", "notation/song_*.txt", "notation/song_melody.mid")

logger = logging.getLogger(__name__)


class Transcription(dict[str, Any]):
    """The dictionary that the official code returns. `score` is None where its "abc" is, and "abc_error" says why."""

    def __init__(self, values: Mapping[str, Any], score: Score | None, files: Mapping[str, str | bytes]) -> None:
        super().__init__(values)
        self.score, self._files = score, files

    @staticmethod
    def from_windows(stitcher: Stitcher, melody_only: bool = False) -> Transcription:
        """`melody_only` leaves the chords out of the score and the MIDI, but not out of the events and tables."""
        vocabulary, duration, events = stitcher.vocabulary, stitcher.duration, stitcher.events
        warnings, diagnostics = Notices(), Notices()
        heard = Annotations.from_events(events, duration, warnings)
        sheet = Sheet.from_annotations(heard, stitcher.prompts, melody_only, warnings, diagnostics)
        vocal, instrumental = midi.melody_tracks(heard)
        chords = midi.chord_track([] if melody_only else heard.harmony(), [bar.start for bar in sheet.bars])
        together = [*(track.as_played() for track in (vocal, instrumental) if track.strokes), chords]
        midis = midi.parts(vocal, instrumental, chords) | {"transcription": midi.midi_file(together)}
        values: dict[str, Any] = {
            "abc": sheet.score.to_abc() if sheet.score else None,
            "abc_error": sheet.error,
            "midi": midis["transcription"],
            "midis": midis,
            "events": [records.timed_record(timed, vocabulary) for timed in events],
            "labs": tables.labs(heard, events),
            "playback": records.playback_record(together, sheet.bars, duration, warnings.lines()),
            "tokens": [decoded.tokens for decoded in stitcher.decoded],
            "windows": [records.window_record(decoded, vocabulary, duration) for decoded in stitcher.decoded],
            "warnings": stitcher.warnings.lines() + warnings.lines(),
            "diagnostics": diagnostics.lines(),
            "num_events": len(events),
            "melody_notes": len(heard.notes),
            "vocal_notes": len(vocal.strokes),
            "instrumental_notes": len(instrumental.strokes),
            "abc_measures": len(sheet.bars),
            "duration_seconds": duration,
            "prompts": stitcher.prompts,
            "melody_only": melody_only,
            "overlap_seconds": stitcher.overlap,
            "lookahead_seconds": stitcher.lookahead,
        }
        files: dict[str, str | bytes] = {
            "events.tsv": tables.event_table(events),
            "tokens.txt": tables.token_table(values["tokens"], vocabulary),
        }
        if sheet.source:
            files |= {f"notation/{name}": text for name, text in tables.notation_tables(sheet.source).items()}
            files["notation/song_melody.mid"] = midi.midi_file(midi.melody_tracks(sheet.source))
        return Transcription(values, sheet.score, files)

    def save(self, folder: str | Path, extra: Mapping[str, Any] | None = None) -> None:
        """Write every file. The last is result.json, with `extra` in it: a folder without one is unfinished."""
        folder = Path(folder)
        written = check_folder(folder).get("digests", {})
        contents = {name: data.encode() if isinstance(data, str) else data for name, data in self._contents().items()}
        digests = {name: sha256(data).hexdigest() for name, data in contents.items() if name.endswith((".abc", ".lab"))}
        for path in filter(Path.exists, (folder / name for name in {"score.abc", *digests})):
            if (digest := file_record(path)["sha256"]) not in (written.get(path.name), digests.get(path.name)):
                kept = path.replace(folder / f"edited-{digest[:8]}-{path.name}")
                logger.warning(f"warning: {path} may have been edited, and is kept as {kept.name}")
        for pattern in ("result.json", *SCORE_FILES):
            for stale in list(folder.glob(pattern)):
                stale.unlink()
        for name, content in contents.items():
            with whole_file(folder / name) as file:
                file.write(content)
        summary = {key: value for key, value in self.items() if key not in BULKY_KEYS}
        write_json(folder / "result.json", summary | {"digests": digests} | dict(extra or {}))

    def _contents(self) -> dict[str, str | bytes]:
        events = {"schema_version": "v1", "prompts": self["prompts"], "events": self["events"], "has_eos": True}
        windows = [window | {"tokens": tokens} for window, tokens in zip(self["windows"], self["tokens"], strict=True)]
        documents = {"events": events, "tokens": windows, "playback": self["playback"]}
        return {
            **({"score.abc": self["abc"]} if self["abc"] else {}),
            **{f"{name}.lab": text for name, text in self["labs"].items()},
            **{f"{name}.mid": data for name, data in self["midis"].items()},
            **{f"{name}.json": json.dumps(document) + "\n" for name, document in documents.items()},
            **self._files,
        }


def check_folder(folder: Path) -> dict[str, Any]:
    """Refuse a folder that holds another kind of result, such as a song. Returns an earlier transcription's summary."""
    require_writable(folder)
    earlier = read_json(folder / "result.json") if (folder / "result.json").exists() else {}
    if earlier and "num_events" not in earlier:
        raise InputError(f"{folder} holds a result that is not a transcription; choose another folder")
    return earlier
