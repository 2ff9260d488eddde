import re
from dataclasses import replace

import pytest

from sheetsage2.events import Event, Onset, decode
from sheetsage2.midi import voicing
from sheetsage2.notices import Notices
from sheetsage2.transcription import Transcription
from sheetsage2.vocabulary import CHORDS, KEY_NAMES, ROOTS
from tests.sheetsage2.composing import QUARTER, SONGS, VOCABULARY, pulse, replayed, transcribed
from tests.support import SHEETSAGE2
from yue2_score import ChordLabel, Meter, Score

SPELLING = SHEETSAGE2.facts["spelling"]
FALSE_KEY_CHANGE = ["song", "pickup_and_key_change", "meter_changes", "three_windows", "two_windows_no_lookahead"]
FAILURES = [name for name in SONGS if name.startswith("fail_") and name != "fail_one_beat"]


def vocal(result):
    """The bars of the voice, without their groups."""
    return "".join(re.findall(r"V: Vocal\n(?:[MK]:.*\n)*(.*)", result["abc"]))


def assert_warned(result, cause):
    (warning,) = result["warnings"]
    assert cause in warning


def test_chords_are_spelled_and_voiced_as_officially():
    for key, qualities in SPELLING["chord_roots"].items():
        for quality, roots in qualities.items():
            assert [ChordLabel(root, quality).spelled_in(KEY_NAMES[key]).root for root in ROOTS] == roots.split()
    for key, symbols in SPELLING["chord_symbols"].items():
        assert [ChordLabel.parse(label).spelled_in(KEY_NAMES[key]).symbol for label in CHORDS[1:]] == symbols.split()
    for label, pitches in SPELLING["chord_pitches"].items():
        assert label == "N" or voicing(ChordLabel.parse(label)) == pitches


@pytest.mark.parametrize(
    ("name", "key"), [(name, key) for name, song in SONGS.items() for key in ("abc", "abc_melody_only") if song[key]]
)
def test_the_score_is_the_official_text_without_its_false_key_change(name, key):
    result, official = Transcription.from_windows(replayed(name), key == "abc_melody_only"), SONGS[name][key]
    assert (result["abc_error"], result["warnings"], result.score.to_abc()) == (None, [], result["abc"])
    if name not in FALSE_KEY_CHANGE:
        assert result["abc"] == official
        return
    score = Score.from_abc(official)
    assert score.keys[-1].onset > score.barlines[-2]
    assert replace(result.score, chords=()) == replace(score, keys=score.keys[:-1], chords=())
    ours, theirs = result["abc"].splitlines(), official.splitlines()
    differing = [(one, two) for one, two in zip(ours, theirs, strict=True) if one != two]
    assert len(differing) == 2
    assert ours[-1] == differing[1][0]
    for one, two in differing:
        assert unfolded(one)[:-1] == unfolded(two)[:-1]


def unfolded(line):
    return re.sub(r"Z(\d)\|", lambda match: "Z|" * int(match[1]), line).split("|")[:-1]


@pytest.mark.parametrize("with_notes", [False, True])
@pytest.mark.parametrize("name", FAILURES)
def test_what_officially_fails_gives_a_score_and_a_warning(name, with_notes):
    events = decode(VOCABULARY, SONGS[name]["windows"][0]["tokens"], Notices())
    if with_notes:
        events = [replace(event, melody=event.melody or (Onset(69, 0, QUARTER),)) for event in events]
    result = transcribed(events, SONGS[name]["duration"])
    assert Score.from_abc(result["abc"]) == result.score
    assert len(result.score.vocal) == result["vocal_notes"]
    assert [warning for warning in result["warnings"] if "no melody" not in warning]


def test_one_beat_gives_the_notes_but_no_score():
    result = Transcription.from_windows(replayed("fail_one_beat"))
    assert (result["abc"], result.score, result["melody_notes"]) == (None, None, 2)
    assert "two beats" in result["abc_error"]


@pytest.mark.parametrize(
    ("numbers", "cause"),
    [
        ([1, 2, 2, 4, 1, 2, 3, 4], "repeated or skipped"),
        ([1, 2, 3, 4, 4, 2, 3, 4], "repeated or skipped"),
        ([1, 4, 3, 4, 1, 2, 3, 4], "repeated or skipped"),
        ([1, 2, 3, 4, 7, 2, 3, 4], "did not fit its meter"),
    ],
)
def test_one_wrong_beat_number_leaves_the_score_as_it_should_be(numbers, cause):
    result = transcribed(pulse(numbers), 4.0)
    assert vocal(result) == "C4D4E4C4|D4E4C4D4|"
    assert_warned(result, cause)


@pytest.mark.parametrize("missed", [2, 4])
def test_a_missed_beat_is_filled_in(missed):
    events = pulse([1, 2, 3, 4] * 2)
    events[missed] = replace(events[missed], timestamp=None, position=None)
    result = transcribed(events, 4.0)
    assert vocal(result) == "C4D4E4C4|D4E4C4D4|"
    assert_warned(result, f"missed a beat; filled it in (at {missed / 2:.2f} s)")


def test_a_beat_given_twice_counts_once():
    events = pulse([1, 2, 3, 4])
    result = transcribed([*events[:2], Event(4, 0.5, position=2), *events[2:]], 2.0)
    assert vocal(result) == "C4D4E4C4|"
    assert_warned(result, "same time")


def test_beats_without_any_meter_are_in_common_time():
    result = transcribed([replace(event, meter=None) for event in pulse([1, 2, 3, 4])], 2.0)
    assert result.score.meters == (Meter(4, 4),)
    assert_warned(result, "no meter")


def test_a_note_too_short_for_the_grid_gets_a_cell_if_one_is_free():
    result = transcribed(pulse([1, 2, 3, 4]), 1.52)
    assert vocal(result) == "C4D4E4Cz3|"
    assert_warned(result, "lengthened")


def test_a_note_before_the_first_beat_is_left_out_of_the_score_only():
    late = [replace(event, step=event.step + 8, timestamp=event.timestamp + 1) for event in pulse([1, 2, 3, 4])]
    result = transcribed([Event(0, melody=(Onset(72, 1),)), *late], 3.0)
    assert (vocal(result), result.score.instrumental, result["instrumental_notes"]) == ("C4D4E4C4|", (), 1)
    assert_warned(result, "left it out")


def test_a_missing_key_is_estimated_and_spells_the_chords():
    tune = [63, 67, 70, 68, 67, 65, 62, 63]
    events = [
        replace(event, key=None, melody=(Onset(pitch, 0, QUARTER),), chord=None if event.position else "D#:maj")
        for event, pitch in zip(pulse([1, 2, 3, 4] * 2), tune, strict=True)
    ]
    result = transcribed(events, 4.0)
    assert (vocal(result), result["labs"]["key"]) == ('"Eb"E4G4B4A4|"Eb"G4F4D4E4|', "")
    assert_warned(result, "estimated Eb")


def test_two_beats_a_moment_apart_do_not_set_the_pace_of_the_rest():
    assert transcribed(pulse([1, 2], seconds=0.01), 200.0)["abc_measures"] == 101


@pytest.mark.parametrize(("seconds", "duration", "tempo"), [(0.01, 0.76, 1000), (140, 280, 1)])
def test_an_absurd_tempo_is_brought_within_bounds(seconds, duration, tempo):
    result = transcribed(pulse(([1, 2, 3, 4] * 19)[: round(duration / seconds)], seconds), duration)
    assert result.score.tempo == tempo
    assert any("tempo" in warning for warning in result["warnings"])


def test_silence_gives_a_message_and_no_score():
    invented = [replace(event, melody=(), chord="N", structure="intro") for event in pulse([1, 2, 3, 4] * 5)]
    for result in (transcribed(invented, 10.0), transcribed([], 1.0)):
        assert (result["abc"], result.score) == (None, None)
        assert "silent" in result["abc_error"]


def test_chords_alone_are_music_and_so_are_beats_if_nothing_else_was_asked_for():
    beats = [replace(event, melody=()) for event in pulse([1, 2, 3, 4] * 2)]
    result = transcribed([replace(beats[0], chord="C:maj"), *beats[1:]], 4.0)
    assert vocal(result) == '"C"z16|"C"z16|'
    assert_warned(result, "no melody")
    assert vocal(transcribed(beats, 4.0, prompts=["timestamp", "downbeat_meter", "key"])) == "Z2|"
