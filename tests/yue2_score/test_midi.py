import random
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from io import BytesIO

import pytest
from hypothesis import given, settings
from mido import Message, MetaMessage, MidiFile, MidiTrack, UnknownMetaMessage

from tests.yue2_score.strategies import scores
from yue2_score import Chord, Key, Meter, Note, Score, ScoreError, Section, load
from yue2_score.chords import INTERVALS
from yue2_score.midi.reader import read
from yue2_score.midi.writer import write

TICKS = 480
TUNE = [
    (0, 1, 72),
    (1, 0.5, 74),
    (1.5, 0.5, 76),
    (2, 2, 79),
    (4, 1.5, 77),
    (5.5, 0.25, 76),
    (5.75, 0.25, 74),
    (6, 1, 72),
]
BASS = [(0, 4, 36), (4, 4, 43)]
TRIADS = {"C": (36, 43, 52), "Am": (45, 52, 60), "F": (41, 48, 57), "G": (43, 50, 59)}


def meta(kind, time=0, **values):
    return time, MetaMessage(kind, **values)


def words(kind, timed, encoding="utf-8"):
    return [meta(kind, time, text=text.encode(encoding).decode("latin-1")) for time, text in timed]


def track(notes=(), name="", channel=0):
    """Timed messages for notes of (onset, length, pitch)."""
    events = [meta("track_name", name=name)]
    for onset, length, pitch in sorted(notes):
        events.append((onset, Message("note_on", note=pitch, channel=channel, velocity=80)))
        events.append((onset + length, Message("note_on", note=pitch, channel=channel, velocity=0)))
    return events


def midi(*tracks, **header):
    file = MidiFile(**{"ticks_per_beat": TICKS, **header})
    for events in tracks:
        file.tracks.append(MidiTrack())
        now = 0
        for tick, message in sorted(((round(time * TICKS), message) for time, message in events), key=lambda e: e[0]):
            message.time, now = tick - now, tick
            file.tracks[-1].append(message)
    data = BytesIO()
    file.save(file=data)
    return data.getvalue()


def timing(notes):
    return [(note.onset, note.duration, note.pitch) for note in notes]


def symbols(score):
    return [(chord.onset, chord.symbol) for chord in score.chords]


def said(score, text):
    return any(text in line for line in score.report)


def blocks(*chords):
    return [(4 * bar, 4, pitch) for bar, pitches in enumerate(chords) for pitch in pitches]


def song(lengths, late=0.0, up=0):
    """A tune in quarters, and a piano that breaks C, Am, F and G in eighths, in bars of these lengths."""
    tune, piano, start = [], [], late
    for bar, beats in enumerate(lengths):
        low, fifth, third = (pitch + up for pitch in list(TRIADS.values())[bar % 4])
        tune += [(start + beat, 1, (third + 12, low + 36)[beat % 2]) for beat in range(beats)]
        piano.append((start, beats, low))
        piano += [(start + step / 2, 0.5, (low + 12, fifth, third)[step % 3]) for step in range(1, 2 * beats)]
        start += beats
    return track(tune, "Melody"), track(piano, "Piano", 1)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(scores())
def test_any_score_survives_midi(score):
    again = read(write(score), None)
    assert again == score
    assert again.unit == score.unit


def test_a_silent_score_keeps_its_bars():
    score = Score(77, [Meter(1, 8), Meter(3, 4), Meter(3, 4)], [Key(Fraction(0), "Ebm")])
    assert read(write(score), None) == score


def test_the_finest_notes_survive():
    notes = [Note(Fraction(step, 256), Fraction(1, 256), 60 + step // 2) for step in range(8)]
    score = Score(1000, [Meter(4, 4)], [Key(Fraction(0), "C")], notes)
    assert read(write(score), None) == score


def test_lyrics_and_labels_that_look_like_chords_survive_a_file(tmp_path):
    lyrics = ["A", "Ca-", "fé,\n", "", "月", "亮", "and/or", "G\n"]
    notes = [Note(beat, 1, 60, lyric) for beat, lyric in enumerate(lyrics)]
    score = Score(90, [Meter(4, 4)] * 2, [Key(Fraction(0), "F")], notes, sections=[Section(0, "A"), Section(4, "B")])
    score.save(tmp_path / "song.mid")
    assert load(tmp_path / "song.mid") == score


def test_written_chords_are_played_as_named():
    chords = [Chord(4 * bar, 4, symbol) for bar, symbol in enumerate(["C", "Am7", "C6", "G7/B", "Dm", "C/D"])]
    file = MidiFile(file=BytesIO(write(Score(90, [Meter(4, 4)] * 6, [Key(Fraction(0), "C")], chords=chords))))
    assert [part.name for part in file.tracks] == ["", "Vocal Melody", "Ins Melody", "Chords"]
    for message in (message for part in file.tracks for message in part if message.type == "text"):
        message.text = ""
    data = BytesIO()
    file.save(file=data)
    assert read(data.getvalue(), None).chords == tuple(chords)


def test_a_tempo_that_midi_cannot_hold_is_refused():
    score = read(midi(track(TUNE)), None)
    with pytest.raises(ScoreError, match="tempo below 4"):
        write(replace(score, tempo=3))


def test_the_highest_line_is_the_melody_and_drums_and_ornaments_are_not():
    drums, bell = track([(beat, 1, 81) for beat in range(8)], channel=9), track([(0, 1, 100)], channel=3)
    score = read(midi(track(BASS), drums, bell, track(TUNE, channel=1)), None)
    assert timing(score.vocal) == TUNE
    assert said(score, "the melody is track 3 (the highest line); the tracks are 1, 2, 3")


def test_lyrics_outrank_a_name_which_outranks_height():
    low = [(beat + 0.25, 0.5, 55) for beat in range(7)]
    parts = track([(0, 4, 90), (4, 4, 91)], "Flute"), track(TUNE, "Vocal"), track(low, "Cello")
    assert timing(read(midi(*parts), None).vocal) == TUNE
    assert timing(read(midi(*parts, words("lyrics", [(note[0], "la ") for note in low])), None).vocal) == low


@pytest.mark.parametrize("melody", [2, "2", "bass"])
def test_the_melody_can_be_chosen_and_keeps_its_octave(melody):
    assert timing(read(midi(track(TUNE, "Vocal"), track(BASS, "Bass")), melody).vocal) == BASS


def test_a_wrong_choice_lists_the_tracks():
    with pytest.raises(ScoreError, match="1 'Vocal', 2 'Bass'"):
        read(midi(track(TUNE, "Vocal"), track(BASS, "Bass")), "oboe")


def test_type_0_is_split_by_channel():
    score = read(midi(track(BASS) + track(TUNE, channel=3), type=0), None)
    assert timing(score.vocal) == TUNE
    assert said(score, "'channel 4'")


@pytest.mark.parametrize("name", ["Ins Melody", "BRIDGE", "Countermelody"])
def test_a_second_melody_goes_to_the_instrument(name):
    score = read(midi(track([(7, 1, 90)], name), track(TUNE)), None)
    assert (timing(score.vocal), timing(score.instrumental), score.chords) == (TUNE, [(7, 1, 90)], ())


def test_one_piano_track_gives_a_tune_and_chords():
    left_hand = [(beat, 1, pitch) for beat in range(7) for pitch in ((48, 52, 55) if beat < 4 else (50, 53, 57))]
    score = read(midi(track(TUNE + left_hand)), None)
    assert (timing(score.vocal), symbols(score)) == (TUNE, [(0, "C"), (4, "Dm")])


def test_block_chords_of_every_quality_are_named_exactly():
    chords = blocks(*([50 + interval for interval in intervals] for intervals in INTERVALS.values()))
    score = read(midi([*track(TUNE), meta("key_signature", key="D")], track(chords)), None)
    assert [chord.symbol for chord in score.chords] == [f"D{suffix}" for suffix in INTERVALS]


def test_only_an_inversion_in_the_bass_is_a_slash_chord():
    chords = blocks((38, 53, 58), (62, 65, 70), (48, 52, 58), (), (39, 55, 58))
    score = read(midi([*track(TUNE, "Melody"), meta("key_signature", key="F")], track(chords)), None)
    assert score.chords == (Chord(0, 4, "Bb/D"), Chord(4, 4, "Bb"), Chord(8, 4, "C7"), Chord(16, 4, "Eb"))


@pytest.mark.parametrize("kind", ["text", "marker"])
def test_symbols_outrank_the_notes_that_play_them(kind):
    texts = words(kind, [(0, "C9"), (2, "A#m"), (4, "N.C.")])
    score = read(midi(track(TUNE) + texts, track(blocks(TRIADS["F"], TRIADS["G"]))), None)
    assert (score.chords, score.sections) == ((Chord(0, 2, "C7"), Chord(2, 2, "A#m")), ())
    assert said(score, "C9 → C7")


def test_broken_chords_are_named_by_the_bar():
    score = read(midi(*song([4] * 8)), None)
    assert symbols(score) == [(4 * bar, symbol) for bar, symbol in enumerate([*TRIADS] * 2)]
    assert not said(score, "do not follow")


@pytest.mark.parametrize(
    ("stated", "up", "key"), [(None, 3, "Eb"), ("C", 4, "E"), ("C", 0, "C"), ("Am", 0, "Am"), ("Gb", 6, "Gb")]
)
def test_the_key_is_estimated_only_if_it_is_missing_or_a_wrong_default(stated, up, key):
    score = read(midi([meta("key_signature", key=stated)] if stated else [], *song([4] * 9, up=up)), None)
    assert score.keys == (Key(0, key),)
    assert said(score, f"the notes suggest {key}") == (key != stated)


def test_meters_tempos_keys_and_markers_are_read():
    conductor = [
        *(meta("time_signature", time, numerator=beats) for time, beats in [(0, 1), (1, 3), (7, 2)]),
        *(meta("set_tempo", time, tempo=tempo) for time, tempo in [(0, 1_000_000), (4.5, 500_000)]),
        *(meta("key_signature", time, key=key) for time, key in [(0, "G"), (4, "Bm")]),
        *words("marker", [(0, "Verse\t1"), (4, "Chorus"), (9, "End")]),
    ]
    score = read(midi(conductor, track([(beat, 1, 67) for beat in range(9)])), None)
    assert score.meters == (Meter(3, 4), Meter(3, 4), Meter(3, 4), Meter(2, 4))
    assert (score.vocal[0].onset, score.tempo) == (2, 80)
    assert score.keys == (Key(0, "G"), Key(6, "Bm"))
    assert score.sections == (Section(0, "Verse 1"), Section(6, "Chorus"))


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        ("lyrics", ["Mor", "ning ", "light\r", "on ", "hills "]),
        ("lyrics", ["Mor-", "ning", "light\n", "on", "hills"]),
        ("text", ["\\Mor", "ning", " light", "/on", " hills"]),
    ],
)
def test_each_way_of_writing_syllables_gives_the_same_lyrics(kind, texts):
    heading = words("text", [(0, "@KMIDI KARAOKE FILE"), (0, "@TMorning"), (0, "words track")])
    score = read(midi(heading + words(kind, zip([0, 1, 1.5, 2, 4], texts, strict=True)), track(TUNE)), None)
    assert [note.lyric for note in score.vocal] == ["Mor-", "ning", "light\n", "on", "hills", "", "", ""]


@pytest.mark.parametrize(
    ("encoding", "line"), [("gbk", "我们一起走过春天的山和夏天的海"), ("shift_jis", "朝の光が町を照らしている")]
)
def test_lyrics_in_older_encodings_are_read(encoding, line):
    notes = track([(beat, 1, 67) for beat in range(len(line))])
    score = read(midi(notes + words("lyrics", enumerate(line), encoding)), None)
    assert score.lyrics == line
    assert said(score, "encoding was guessed")


@pytest.mark.parametrize("sounded", [lambda n: n * 0.95 - 1 / TICKS, lambda n: n * 0.8, lambda n: n - 10 / TICKS])
def test_articulated_notes_get_their_written_length(sounded):
    notes = [*TUNE, (8, 4, 72), (13, 3, 74)]
    score = read(midi(track([(onset, sounded(length), pitch) for onset, length, pitch in notes])), None)
    assert timing(score.vocal) == notes


def test_loose_playing_with_a_blip_and_a_roll_goes_to_sixteenths():
    chance = random.Random(1)
    played = [(at + chance.uniform(0, 0.06), length + chance.uniform(-0.06, 0.04), pitch) for at, length, pitch in TUNE]
    blip, roll = (1.01, 0.02, 75), [(7.96, 2, 60), (8.02, 2, 64), (8.08, 1.95, 67)]
    score = read(midi(track([*played, blip, *roll])), None)
    assert (timing(score.vocal), score.unit) == ([*TUNE, (8, 2, 67)], 16)
    assert said(score, "1 note too short, 2 notes under a higher one")


def test_thirty_seconds_are_kept():
    notes = [(0, 0.375, 60), (0.375, 0.125, 62), (0.5, 0.125, 64), (1, 3, 65)]
    score = read(midi(track(notes)), None)
    assert (timing(score.vocal), score.unit) == (notes, 32)


@pytest.mark.parametrize("parts", [3, 5, 6, 7])
def test_tuplets_lose_no_note_and_move_little(parts):
    notes = [(step / parts, 1 / parts, 60 + step) for step in range(2 * parts + 1)]
    score = read(midi(track(notes)), None)
    assert [note.pitch for note in score.vocal] == [pitch for _, _, pitch in notes]
    assert [note.onset for note in score.vocal] == pytest.approx([onset for onset, _, _ in notes], abs=1 / 8)
    assert said(score, "moved to the grid")


@pytest.mark.parametrize(
    ("lengths", "late", "stated"),
    [
        ([4] * 12, 1.37, 4),
        ([4] * 12, 2, 1),
        ([4] * 12, 0.5, 4),
        ([3] * 16, 0.81, 1),
        ([3] * 16, 1, 3),
        ([4] * 8 + [2] + [4] * 8, 0.1, 2),
    ],
)
def test_bars_are_found_from_notes_that_ignore_those_of_the_file(lengths, late, stated):
    score = read(midi([meta("time_signature", numerator=stated)], *song(lengths, late)), None)
    assert score.meters == tuple(Meter(beats, 4) for beats in lengths)
    assert [(note.onset, note.duration) for note in score.vocal] == [(beat, 1) for beat in range(sum(lengths))]
    assert said(score, f"moved by -{late:.2f} quarter notes")


def test_a_waltz_that_starts_with_its_upbeat_is_barred_by_its_bass():
    piano = []
    for bar, (low, fifth, third) in enumerate([*TRIADS.values()] * 2):
        piano += [(3 * bar + 1, 0.5, low)]
        piano += [(3 * bar + beat, 0.5, pitch) for beat in (2, 3) for pitch in (low + 12, fifth, third)]
    tune = [(beat, 1, 72) for beat in range(25)]
    score = read(midi([meta("time_signature", numerator=3)], track(tune), track(piano)), None)
    assert (score.vocal[0].onset, set(score.meters)) == (2, {Meter(3, 4)})


def test_an_unknown_event_moves_no_note():
    assert timing(read(midi([*track(TUNE), (3, UnknownMetaMessage(0x60, [1, 2]))]), None).vocal) == TUNE


def test_a_riff_wrapper_is_skipped():
    assert timing(read(b"RIFF\0\0\0\0RMIDdata\0\0\0\0" + midi(track(TUNE)), None).vocal) == TUNE


BAD_FILES = {
    "empty": b"",
    "not a MIDI file": b"X:1\nK:C\nCDEF|",
    "cut off": midi(track(TUNE))[:-9],
    "damaged": midi(track(TUNE)).replace(b"MTrk", b"Junk"),
    "does not end": midi(track(TUNE))[:22] + b"\xff" * 500_000,
    "no notes": midi(track(TUNE, channel=9)),
    "SMPTE": midi(track(TUNE), ticks_per_beat=-6360),
    "type 2": midi(track(TUNE), track(BASS), type=2),
    "is not a meter": midi([meta("time_signature", numerator=0), *track(TUNE)]),
    "100,000 quarter notes": midi(track([(0, 500_000, 60)])),
    "20,000 bars": midi([meta("time_signature", numerator=1, denominator=64), *track([(0, 90_000, 60)])]),
    "too large": midi(track(TUNE)) + bytes(2**20),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_files_are_refused_with_the_cause(cause):
    with pytest.raises(ScoreError, match=cause):
        read(BAD_FILES[cause], None)


def test_damage_gives_a_score_or_a_score_error():
    heading = [meta("time_signature"), meta("key_signature"), meta("set_tempo"), *words("lyrics", [(0, "é ")])]
    chance, whole = random.Random(0), midi(heading, *song([4] * 4))
    for _ in range(300):
        data = bytearray(whole)
        data[chance.randrange(len(data))] = chance.randrange(256)
        with suppress(ScoreError):
            read(bytes(data), None)
