from dataclasses import replace

import pytest

from sheetsage2 import Labels
from sheetsage2.label_files import read_labels
from sheetsage2.transcription import Transcription
from tests.sheetsage2.composing import labels_heard, song_of, stitched
from yue2_base import InputError
from yue2_score import Score

TUNE = Score.from_abc('X:1\nM:2/2\nL:1/4\nQ:1/4=120\nK:Gb\nP:Verse 1\n"Gb"GAB2|"Db7/Eb"d4|')


@pytest.fixture
def read(tmp_path):
    def read(**texts):
        for name, text in texts.items():
            (tmp_path / f"{name}.lab").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_labels(tmp_path, 10)

    return read


def test_a_score_gives_every_attribute_in_the_vocabularys_words():
    labels = Labels.from_score(TUNE, tempo=60, start=0.5)
    assert labels.beats == [0.5 + beat for beat in range(8)]
    assert labels.counts[3:5] == [(4, (4, 4)), (1, (4, 4))]
    assert (labels.keys, labels.sections) == ([(0.5, 8.5, "F#:major")], [(0.5, 8.5, "verse")])
    assert labels.chords == [(0.5, 4.5, "F#:maj"), (4.5, 8.5, "C#:7")]
    assert (labels.vocal[2], labels.instrumental) == ((2.5, 4.5, 70, 0), [])


def test_a_score_without_chords_or_known_sections_leaves_them_unannotated():
    labels = Labels.from_score(TUNE.melody_only().rename(1, "B"))
    assert (labels.chords, labels.sections) == (None, None)


@pytest.mark.parametrize("suffix", [".abc", ".mid", ".musicxml"])
def test_a_score_is_read_from_any_format_if_it_is_as_long_as_the_recording(tmp_path, suffix):
    TUNE.save(path := tmp_path / f"tune{suffix}")
    assert read_labels(path, 5) == Labels.from_score(TUNE)
    with pytest.raises(InputError, match=r"4\.0 s at its tempo, and the recording 60\.0 s"):
        read_labels(path, 60)


@pytest.mark.parametrize("missing", [(), ("counts", "keys", "instrumental"), ("beats", "counts", "chords", "vocal")])
def test_tables_and_arrays_keep_what_is_annotated_and_what_is_not(tmp_path, missing):
    labels = replace(Labels.from_score(TUNE), **dict.fromkeys(missing))
    labels.save(tmp_path)
    assert read_labels(tmp_path, 4) == labels == Labels.from_arrays(labels.arrays())


def test_a_transcriptions_folder_is_read_as_it_is(tmp_path):
    stitcher = stitched(song_of(8), 8)
    Transcription.from_windows(stitcher).save(tmp_path)
    expected = labels_heard(stitcher.events, 8)
    assert read_labels(tmp_path, 8) == expected
    for track in ("vocal", "instrumental"):
        (tmp_path / f"melody_{track}.lab").unlink()
    assert read_labels(tmp_path, 8) == expected


@pytest.mark.parametrize(
    "texts",
    [
        {"beat": "1 3\n2 1\n3 2\n4 3\n5 1\n6 2\n"},
        {"beat": "1\n2\n3\n4\n5\n6\n", "downbeat": "2.01\n4.98\n"},
        {"BEAT": "Beats\r\n\r\nTime;Beat\r\n6,0;2\r\n1,0;3\r\n2,0;1\r\n3,0;2\r\n4,0;3\r\n5,0;1\r\n".encode("utf-16")},
    ],
)
def test_bars_are_counted_between_downbeats(read, texts):
    labels = read(**texts)
    assert labels.beats == [1, 2, 3, 4, 5, 6]
    assert labels.counts == [(number, (3, 4)) for number in (3, 1, 2, 3, 1, 2)]


def test_labels_are_brought_into_the_vocabulary_and_unknown_spans_left_out(read):
    labels = read(
        chord="0 1 Bb:9\n1 2 X\n2 3 Db\n3 4 A:min(9)/b3\n4 5 N\n",
        key="0 1 Silence\n1 4 Key Gb\n4 6 D:dorian\n6 99 Ebm\n",
        structure="0 Intro\n4 PreChorus 2\n",
    )
    assert labels.chords == [(0, 1, "A#:7"), (2, 3, "C#:maj"), (3, 4, "A:min/b3"), (4, 5, "N")]
    assert labels.keys == [(1, 4, "F#:major"), (6, 10, "D#:minor")]
    assert labels.sections == [(0, 4, "intro"), (4, 10, "pre-chorus")]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ({"beats": "1\n2\n"}, "holds none of beat.lab"),
        ({"beat": "1 1 4 4\n2 5 4 4\n"}, "line 2: the transcriber cannot count beat 5 of 4/4"),
        ({"beat": "1 1 3 16\n2 2 3 16\n"}, "line 1: the transcriber cannot count beat 1 of 3/16"),
        ({"beat": "\t4\t4\t4\n2\t1\t4\t4\t\n"}, "line 1: start is empty"),
        ({"beat": "1\n2\n", "downbeat": "1\n1.5\n"}, "line 2: there is no beat at 1.5 s"),
        ({"chord": "0 1 Am7\n"}, "line 1: 'Am7' is not a chord"),
        ({"key": "0 1 H\n"}, "line 1: 'H' is not a key"),
        ({"structure": "0 1 A\n"}, "line 1: 'A' is not a section; choose from silence"),
        ({"melody_vocal": "0 1 440\n"}, "line 1: a note needs .* a MIDI pitch"),
        ({"melody_full": "0 1 60 2\n"}, "line 1: the track must be 0"),
    ],
)
def test_a_faulty_table_is_refused_with_its_line(read, texts, cause):
    with pytest.raises(InputError, match=cause):
        read(**texts)
