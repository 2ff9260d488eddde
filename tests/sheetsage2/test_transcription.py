import hashlib
from io import BytesIO
from itertools import accumulate

import pytest
from mido import MidiFile

from sheetsage2.transcription import Transcription
from tests.sheetsage2.composing import SONGS, replayed, song_of, stitched
from tests.support import read_json

SCORED = [name for name, song in SONGS.items() if song["abc"]]


def result_of(name, melody_only=False):
    return Transcription.from_windows(replayed(name), melody_only)


def notes_of(data):
    tracks = {}
    for track in MidiFile(file=BytesIO(data)).tracks[1:]:
        timed = zip(accumulate(message.time for message in track), track, strict=True)
        tracks[track.name] = [[tick, note.note, note.velocity] for tick, note in timed if note.type == "note_on"]
    return tracks


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", SONGS)
def test_tables_events_and_counts_are_the_official_ones(name, tmp_path):
    song, result = SONGS[name], result_of(name)
    result.save(tmp_path)
    assert {file: (tmp_path / file).read_bytes().decode() for file in song["files"]} == song["files"]
    assert read_json(tmp_path / "events.json")["events"] == result["events"] == song.get("events", result["events"])
    counts = song["counts"] | ({} if song["abc"] else {"abc_measures": result["abc_measures"]})
    assert {key: result["num_events" if key == "events" else key] for key in counts} == counts
    assert read_json(tmp_path / "tokens.json") == song["windows"]


@pytest.mark.parametrize("name", [name for name in SCORED if "measures" in SONGS[name]])
def test_bars_and_midi_files_are_the_official_ones(name):
    song, result = SONGS[name], result_of(name)
    assert result["playback"]["measures"] == song["measures"]
    assert notes_of(result["midi"]) == song["transcription_midi"]
    assert {stem: hashlib.sha256(data).hexdigest() for stem, data in result["midis"].items()} == song["midi_sha256"]


def test_melody_only_silences_the_chords_but_keeps_their_table():
    full, melody = result_of("song"), result_of("song", melody_only=True)
    assert notes_of(melody["midi"]) == notes_of(full["midi"]) | {"Chords": []}
    assert (melody["labs"], melody["events"], melody.score) == (full["labs"], full["events"], full.score.melody_only())


def test_a_saved_folder_has_every_file_and_a_summary(tmp_path):
    result = result_of("song")
    result.save(tmp_path / "new", {"source": "song.wav"})
    assert names_in(tmp_path / "new") == {
        *SONGS["song"]["files"],
        *(f"{stem}.mid" for stem in [*SONGS["song"]["midi_sha256"], "notation/song_melody"]),
        *("score.abc", "events.json", "playback.json", "tokens.json", "tokens.txt", "result.json"),
    }
    summary = read_json(tmp_path / "new/result.json")
    assert (summary["source"], summary["abc_measures"], "events" in summary) == ("song.wav", 4, False)
    assert (tmp_path / "new/score.abc").read_bytes().decode() == result["abc"]
    assert (tmp_path / "new/tokens.txt").read_text().startswith("0\t1\t<|sos|>\n1\t4\t<|timestamp|>\n")


def test_saving_without_a_score_removes_an_earlier_one_and_nothing_else(tmp_path):
    result_of("song").save(tmp_path / "used")
    (tmp_path / "used/mine.abc").touch()
    for folder in ("used", "fresh"):
        result_of("fail_one_beat").save(tmp_path / folder)
    assert names_in(tmp_path / "used") == names_in(tmp_path / "fresh") | {"mine.abc"}
    assert "score.abc" not in names_in(tmp_path / "used")


def test_a_save_that_fails_leaves_the_folder_marked_unfinished(tmp_path):
    result_of("song").save(tmp_path)
    (tmp_path / "events.tsv").unlink()
    (tmp_path / "events.tsv").mkdir()
    with pytest.raises(OSError, match=r"events\.tsv"):
        result_of("long_notes").save(tmp_path)
    assert not (tmp_path / "result.json").exists()


def test_an_hour_is_one_unbroken_score():
    result = Transcription.from_windows(stitched(song_of(3600), 3600.0))
    assert (result["abc_measures"], len(result.score.vocal), result.score.tempo) == (1800, 7200, 120)
    assert (result["warnings"], len(result["windows"])) == ([], 34)
