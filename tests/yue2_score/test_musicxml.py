import io
import re
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from xml.etree.ElementTree import fromstring

import pytest
from hypothesis import given, settings

from tests.yue2_score.strategies import scores
from yue2_score import Chord, Key, Meter, Note, Score, ScoreError, Section, load
from yue2_score.errors import MAX_BARS, MAX_BYTES
from yue2_score.musicxml.reader import read
from yue2_score.musicxml.writer import write

pytestmark = pytest.mark.filterwarnings("error")

C, D, E, F, G, A, B = 60, 62, 64, 65, 67, 69, 71
SVG = "{http://www.w3.org/2000/svg}"
OPEN = '<barline location="left"><repeat direction="forward"/></barline>'
CLOSE = '<barline location="right"><repeat direction="backward"/></barline>'
TIE = '<tie type="start"/>'


def note(name, quarters=4, more=""):
    """ "C4", "F#5" or "z", with twelve divisions to a quarter."""
    height = f"<pitch><step>{name[0]}</step><alter>{name.count('#')}</alter><octave>{name[-1]}</octave></pitch>"
    return f"<note>{'<rest/>' if name == 'z' else height}<duration>{round(12 * quarters)}</duration>{more}</note>"


def lyric(text, verse=1, syllabic="single"):
    return f'<lyric number="{verse}"><syllabic>{syllabic}</syllabic><text>{text}</text></lyric>'


def back(quarters=4):
    return f"<backup><duration>{12 * quarters}</duration></backup>"


def meter(beats, beat):
    return f"<attributes><time><beats>{beats}</beats><beat-type>{beat}</beat-type></time></attributes>"


def key(sharps, mode="major"):
    return f"<attributes><key><fifths>{sharps}</fifths>{mode and f'<mode>{mode}</mode>'}</key></attributes>"


def direction(content, sound=""):
    return f"<direction><direction-type>{content}</direction-type>{sound and f'<sound {sound}/>'}</direction>"


def words(text):
    return direction(f"<words>{text}</words>")


def ending(number, content):
    start, stop = (f'<barline><ending number="{number}" type="{kind}"/></barline>' for kind in ("start", "stop"))
    return start + content + stop


def harmony(root, kind, more=""):
    name = f"<root-step>{root[0]}</root-step><root-alter>{root.count('#') - root.count('b')}</root-alter>"
    return f"<harmony><root>{name}</root><kind>{kind}</kind>{more}</harmony>"


def degree(value, alteration, action):
    fields = {"value": value, "alter": alteration, "type": action}
    return f"<degree>{''.join(f'<degree-{tag}>{text}</degree-{tag}>' for tag, text in fields.items())}</degree>"


def document(**parts):
    opening = "<attributes><divisions>12</divisions></attributes>" + meter(4, 4) + key(0, "")
    listing = "".join(f'<score-part id="{name}"><part-name>{name}</part-name></score-part>' for name in parts)
    body = "".join(
        f'<part id="{name}"><measure>{opening}{"</measure><measure>".join(bars)}</measure></part>'
        for name, bars in parts.items()
    )
    return f"<score-partwise><part-list>{listing}</part-list>{body}</score-partwise>".encode()


def tune(*bars):
    return read(document(Tune=bars), None)


def archive(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return buffer.getvalue()


def pitches(score):
    return [note.pitch for note in score.vocal]


def notes(score):
    return [note[:3] for note in score.vocal]


def reported(score, text):
    return any(text in line for line in score.report)


def song(bars=2, **fields):
    melody = [Note(4 * bar, 4, C) for bar in range(bars)]
    return Score(**{"tempo": 90, "meters": [Meter(4, 4)] * bars, "keys": [Key(0, "C")], "vocal": melody} | fields)


@settings(max_examples=200)
@given(scores())
def test_any_score_survives_musicxml(score):
    again = read(write(score), None)
    assert (again, again.unit, again.report) == (score, score.unit, ())


@pytest.mark.parametrize(
    "score",
    [
        song(vocal=[]),
        song(vocal=[], instrumental=[Note(1, 5, 30)]),
        song(vocal=[Note(0, Fraction(1, 256), 0), Note(1, Fraction(767, 256), 127)]),
        song(meters=[Meter(128, 1), Meter(1, 1024), Meter(127, 8), Meter(3, 1)], vocal=[Note(1, 580, C)]),
        song(chords=[Chord(0, 2, "C"), Chord(2, 2, "C")]),
    ],
    ids=["silent", "instrumental", "finest grid", "extreme meters", "restated chord"],
)
def test_unusual_scores_survive_musicxml(score):
    assert read(write(score), None) == score


@pytest.mark.parametrize("suffix", [".musicxml", ".mxl"])
def test_lyrics_survive_a_file(tmp_path, suffix):
    syllables = ["1.", "Hel-", "lo\n", "", "<b>&", "月", "a b", "-"]
    score = song(vocal=[Note(beat, 1, C, text) for beat, text in enumerate(syllables)])
    score.save(tmp_path / f"song{suffix}")
    assert load(tmp_path / f"song{suffix}") == score
    assert zipfile.is_zipfile(tmp_path / f"song{suffix}") == (suffix == ".mxl")


def test_music21_reads_the_same_notes_and_chords():
    from music21 import converter

    score = song(
        keys=[Key(0, "Gm")],
        vocal=[Note(0.5, 4.25, 70), Note(5, 1.5, 66)],
        chords=[Chord(0, 3, "Gm7/Bb"), Chord(3, 5, "D7sus4")],
    )
    vocal, _ = converter.parseData(write(score).decode(), format="musicxml").parts
    chords = [{pitch.name for pitch in chord.pitches} for chord in vocal.flatten().getElementsByClass("ChordSymbol")]
    assert chords == [{"G", "B-", "D", "F"}, {"D", "G", "A", "C"}]
    vocal.remove(list(vocal["ChordSymbol"]), recurse=True)
    assert [(n.offset, n.quarterLength, n.pitch.midi) for n in vocal.flatten().stripTies().notes] == notes(score)


def test_export_names_the_parts_and_invents_no_title():
    data = write(song(instrumental=[Note(0, 4, 40)]))
    assert [name.text for name in fromstring(data).iter("part-name")] == ["Vocal Melody", "Ins Melody"]
    assert [sign.text for sign in fromstring(data).iter("sign")] == ["G", "F"]
    assert not re.search(rb"(?i)music21|title|composer", data)


def test_accidentals_follow_ordinary_notation():
    melody = [Note(0, 1, 66), Note(1, 1, 78), Note(2, 1, 66), Note(3, 2, 66), Note(5, 1, 66), Note(6, 1, F)]
    written = fromstring(write(song(vocal=melody))).findall("part/measure/note[pitch]")
    assert [note.findtext("accidental") for note in written] == ["sharp", "sharp", None, None, None, "sharp", "natural"]


@pytest.mark.parametrize(
    ("bar", "beams"), [(Meter(6, 8), "begin continue end " * 2), (Meter(2, 4), "begin end " * 2)], ids=str
)
def test_beams_follow_the_meter(bar, beams):
    eighths = [Note(step / 2, 0.5, C) for step in range(int(2 * bar.quarters))]
    assert [beam.text for beam in fromstring(write(song(meters=[bar], vocal=eighths))).iter("beam")] == beams.split()


@given(scores())
def test_every_beam_that_begins_also_ends(score):
    for measure in fromstring(write(score)).iter("measure"):
        for level in "1234":
            kinds = "".join(f"{beam.text} " for beam in measure.iterfind(f"note/beam[@number='{level}']"))
            assert re.fullmatch(r"(begin (continue )*end |\w+ hook )*", kinds)


def test_upbeat_ties_and_changes_of_meter_and_key_are_kept():
    score = tune(
        note("G4", 1), note("C4", 4, TIE), meter("3+2", 8) + note("C4", 1) + key(-2, "minor") + note("D4", 1.5)
    )
    assert notes(score) == [(3, 1, G), (4, 5, C), (9, 1.5, D)]
    assert score.meters == (Meter(4, 4), Meter(4, 4), Meter(5, 8))
    assert score.keys == (Key(0, "C"), Key(9, "Gm"))


def test_a_missing_mode_follows_from_the_last_note():
    assert tune(key(1, "") + note("E4")).keys[0].name == "Em"
    assert tune(key(1, "") + note("G4")).keys[0].name == "G"
    assert tune(key(1, "major") + note("E4")).keys[0].name == "G"


def test_tuplets_lose_no_note():
    score = tune("".join(note(name, Fraction(1, 3)) for name in ("C4", "D4", "E4")) + note("F4", 3))
    assert pitches(score) == [C, D, E, F]
    assert score.vocal[-1][:2] == (1, 3)


def test_rounded_durations_do_not_shift_the_barlines():
    third = note("C4", 0).replace(">0</duration", ">341</duration")
    score = tune("<attributes><divisions>256</divisions></attributes>" + third * 3, *[third * 3] * 99)
    assert score.meters == (Meter(4, 4),) * 100
    assert [note.onset for note in score.vocal[::3]] == list(range(0, 400, 4))


def test_a_transposing_instrument_is_read_as_it_sounds():
    tenor_sax = (
        "<attributes><transpose><chromatic>-2</chromatic><octave-change>-1</octave-change></transpose></attributes>"
    )
    score = tune(key(2) + tenor_sax + harmony("A", "dominant") + note("D5"))
    assert (pitches(score), score.keys[0].name, score.chords[0].symbol) == ([C], "C", "G7")


def test_hidden_notes_and_microtones_are_reported():
    sharpish = note("C4", 2).replace("<alter>0", "<alter>0.8")
    score = tune(sharpish + note("D4", 2, "<notehead>none</notehead>"))
    assert notes(score) == [(0, 2, C + 1)]
    assert reported(score, "1 hidden note")
    assert reported(score, "1 microtone")


def test_grace_and_cue_notes_go_and_are_reported():
    score = tune(note("B4", 0, "<grace/>") + note("C4", 2) + note("D4", 1, "<cue/>") + note("E4", 1))
    assert notes(score) == [(0, 2, C), (3, 1, E)]
    assert reported(score, "1 grace note, 1 cue note")


@pytest.mark.parametrize(
    ("unit", "per_minute", "tempo"),
    [
        ("half</beat-unit>", "50", 100),
        ("quarter</beat-unit><beat-unit-dot/>", "c. 60", 90),
        ("eighth</beat-unit>", 132, 66),
    ],
)
def test_tempo_marks_become_quarter_notes_a_minute(unit, per_minute, tempo):
    mark = direction(f"<metronome><beat-unit>{unit}<per-minute>{per_minute}</per-minute></metronome>")
    assert tune(mark + note("C4")).tempo == tempo


def test_the_melody_is_chosen_by_lyrics_then_name_then_height():
    sung = [note("D4", more=lyric("la"))]
    assert pitches(read(document(Melody=[note("C4")], Horn=sung, Bass=[note("C3", more=lyric("la"))]), None)) == [D]
    assert pitches(read(document(Flute=[note("C6")], Voice=[note("D4")]), None)) == [D]
    assert pitches(read(document(Tacet=[note("z")], Tuba=[note("C2")], Oboe=[note("E4")]), None)) == [E]


def test_the_user_can_choose_the_part():
    data = document(Voice=[note("C4", more=lyric("la"))], Flute=[note("E4")])
    assert pitches(read(data, 2)) == pitches(read(data, "flute")) == [E]
    with pytest.raises(ScoreError, match="1 'Voice', 2 'Flute'"):
        read(data, "oboe")


def test_an_accompaniment_gives_its_marks_but_not_its_notes():
    marks = direction("<rehearsal>Chorus</rehearsal>", 'tempo="72"') + harmony("F", "major")
    score = read(document(Piano=[marks + note("A4") + CLOSE], Voice=[note("C4")]), None)
    assert (pitches(score), score.instrumental, score.tempo) == ([C, C], (), 72)
    assert (score.chords, score.sections) == ((Chord(0, 8, "F"),), (Section(0, "chorus"),))
    assert reported(score, "left out: 1 'Piano'")


def test_an_accompaniment_in_another_meter_does_not_stretch_the_bars():
    score = read(document(Voice=[note("C4"), note("D4")], Piano=[meter(12, 8) + note("C3", 6), note("C3", 6)]), None)
    assert notes(score) == [(0, 4, C), (4, 4, D)]


def test_the_top_of_the_first_voice_takes_the_words_of_its_staff():
    upper = note("E4", 2) + note("G4", 2, "<chord/>") + note("z", 2)
    lower = note("C4", 2, "<voice>2</voice>" + lyric("Oh")) + note("D4", 2, "<voice>2</voice>" + lyric("my"))
    left_hand = note("C3", more="<staff>2</staff>")
    score = tune(upper + back() + lower + back() + left_hand, note("z") + back() + left_hand)
    assert score.vocal == (Note(0, 2, G, "Oh"), Note(2, 2, D, "my"))


c, d, e, f = (note(name) for name in ("C4", "D4", "E4", "F4"))
SEGNO, CODA = direction("<segno/>"), direction("<coda/>")


@pytest.mark.parametrize(
    ("bars", "played"),
    [
        ([c, OPEN + d + CLOSE.replace("/>", ' times="3"/>'), e], "CDDDE"),
        ([c, ending("1, 2", d) + CLOSE, ending(3, e)], "CDCDCE"),
        ([c, ending(1, d), e + CLOSE, ending(2, f)], "CDECF"),
        ([c, ending(1, d) + CLOSE, ending(2, e), OPEN + f + CLOSE], "CDCEFF"),
        ([c, ending(1, d) + CLOSE, ending(1, e)], "CDCE"),
        ([c, ending(1, d) + CLOSE, ending(3, e)], "CDCDCE"),
        ([c, ending(1, d), ending(2, e)], "CDCE"),
        ([c + words("Fine"), d + words("D.C. al Fine")], "CDC"),
        ([c + words("rall. al fine"), d + direction("", 'dacapo="yes"')], "CDCD"),
        ([c, SEGNO + d + words("To Coda"), e + words("D.S. al Coda"), CODA + f], "CDEDF"),
        ([c + CODA, d + words("D.C. al Coda"), CODA + e], "CDCE"),
    ],
)
def test_repeats_and_jumps_are_played_out(bars, played):
    assert pitches(tune(*bars)) == [{"C": C, "D": D, "E": E, "F": F}[letter] for letter in played]


def test_what_the_jumps_leave_unplayed_is_reported():
    assert reported(tune(c, d + words("D.S.")), "the D.S. in bar 2 has no sign")
    assert reported(tune(c + words("Fine"), d + words("D.C."), e), "never reach 1 bar, from bar 3")


def test_each_pass_takes_its_verse_without_the_verse_number():
    first = note("C4", 2, lyric("1. Mor", 1, "begin") + lyric("2.Eve", "part1verse2", "begin"))
    score = tune(first + note("D4", 2, lyric("ning", 1, "end") + lyric("ning", "part1verse2", "end")) + CLOSE)
    assert [note.lyric for note in score.vocal] == ["Mor-", "ning", "Eve-", "ning"]


@pytest.mark.parametrize(
    ("written", "symbol", "changed"),
    [
        (harmony("A#", "minor-seventh", "<bass><bass-step>G</bass-step></bass>"), "A#m7/G", False),
        (harmony("Cb", "half-diminished"), "Cbm7b5", False),
        (harmony("C", "minor-seventh", degree(5, -1, "alter")), "Cm7b5", False),
        (harmony("C", "suspended-fourth", degree(7, -1, "add")), "C7sus4", False),
        (harmony("C", "dominant-13th"), "C7", True),
        (harmony("C", "dominant", degree(9, 1, "add")), "C7", True),
        (harmony("C", "maj69"), "C6", True),
    ],
)
def test_chords_become_the_nearest_native_ones(written, symbol, changed):
    score = tune(written + c)
    assert score.chords == (Chord(0, 4, symbol),)
    assert reported(score, f"→ {symbol}") == changed


def test_a_chord_holds_from_its_offset_until_no_chord():
    assert tune(harmony("G", "major", "<offset>24</offset>") + c, d, harmony("C", "none") + e).chords == (
        Chord(2, 6, "G"),
    )


@pytest.mark.parametrize(
    ("word", "encoding", "declared"),
    [
        ("été", "utf-8-sig", "UTF-8"),
        ("été", "utf-16", "UTF-16"),
        ("été", "latin-1", "UTF-8"),
        ("月", "gbk", "GBK"),
        ("łąka", "iso-8859-2", "ISO-8859-2"),
        ("мир", "iso-8859-5", "ISO-8859-5"),
    ],
)
def test_common_encodings_are_read(word, encoding, declared):
    text = f'<?xml version="1.0" encoding="{declared}"?>' + document(Tune=[note("C4", more=lyric(word))]).decode()
    assert read(text.encode(encoding), None).lyrics == word


def test_an_archive_with_a_broken_index_is_read():
    index = "<container><rootfiles><rootfile full-path='It's.xml'/></rootfiles></container>"
    assert pitches(read(archive(**{"META-INF/container.xml": index, "It's.xml": document(Tune=[c])}), None)) == [C]


BAD_FILES = {
    "it is empty": lambda: b" \n",
    "line 1: it is not valid XML": lambda: b"X:1\nK:C\nCDEF|",
    "not a MusicXML score": lambda: b"<html/>",
    "timewise": lambda: b"<score-timewise/>",
    "no bars": lambda: b"<score-partwise/>",
    "no notes": lambda: document(Tune=[note("z")]),
    "damaged": lambda: write(song(), zipped=True)[:-40],
    "holds no MusicXML": lambda: archive(readme="hello"),
    "unpacks to too much": lambda: archive(**{"score.xml": bytes(MAX_BYTES + 1)}),
    "its own entities": lambda: b'<!DOCTYPE a [<!ENTITY b "ha"><!ENTITY c "&b;&b;">]><a>&c;</a>',
    "XML tags": lambda: b"<a/>" * 5_000_000,
    "20,000 bars": lambda: document(Tune=[""] * (MAX_BARS + 1)),
    "bar 2: the count of a repeat": lambda: document(Tune=[c, d + CLOSE.replace("/>", ' times="999999"/>')]),
    "bar 1: the number of an ending": lambda: document(Tune=[ending("1-99999999999", c)]),
    "bar 2: the bar is too long": lambda: document(Tune=[c, note("C4", 10**6)]),
    "bar 1: a duration must be": lambda: document(Tune=[c.replace("48", "1e999999999")]),
    "bar 1: a duration is negative": lambda: document(Tune=[note("C4", -1)]),
    "no divisions": lambda: document(Tune=[c]).replace(b">12<", b">0<"),
    "bar 1: a meter's beats": lambda: document(Tune=[meter(10**6, 4) + c]),
    "bar 2: a note needs a letter": lambda: document(Tune=[c, note("H4")]),
    "bar 1: the pitch 131": lambda: document(Tune=[note("B9")]),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files_are_refused_quickly_with_place_and_cause(message, capfd):
    data, start = BAD_FILES[message](), time.process_time()
    with pytest.raises(ScoreError, match=message):
        read(data, None)
    assert time.process_time() - start < 2
    assert capfd.readouterr() == ("", "")


def drawn(picture, kind):
    return [group for group in fromstring(picture).iter(f"{SVG}g") if group.get("class") == kind]


def texts(picture, kind):
    return ["".join(group.itertext()).strip() for group in drawn(picture, kind)]


def test_the_engraving_holds_every_page_on_white():
    picture = Score.to_svg(song(900, instrumental=[Note(0, 4, G)]))
    assert len(drawn(picture, "page-margin")) > 1
    assert len(drawn(picture, "note")) == 901
    assert fromstring(picture)[0].attrib == {"width": "100%", "height": "100%", "fill": "white"}


@pytest.mark.parametrize(
    ("voices", "labels"),
    [({}, ["Vocal Melody"]), ({"vocal": [], "instrumental": [Note(0, 4, G)]}, ["Ins Melody"])],
)
def test_an_empty_staff_is_hidden_but_not_its_chords(voices, labels):
    picture = Score.to_svg(song(chords=[Chord(0, 8, "G")], **voices))
    assert (texts(picture, "label"), texts(picture, "harm")) == (labels, ["G"])


def test_engraved_text_stays_text_and_needs_no_music_font(capfd):
    markup = "<script>a&amp;b</script>"
    chords = [Chord(0, 2, "Bbm7b5/F#"), Chord(2, 2, "C7sus4"), Chord(4, 2, "F##m(maj7)"), Chord(6, 2, "Bbb")]
    picture = Score.to_svg(song(vocal=[Note(0, 4, C, markup)], sections=[Section(0, markup)], chords=chords))
    assert texts(picture, "syl") == texts(picture, "reh") == [markup]
    assert texts(picture, "harm") == ["B♭m7♭5/F♯", "C7sus4", "F♯♯m(maj7)", "B♭♭"]
    assert "<script" not in picture
    assert capfd.readouterr() == ("", "")


def test_notes_before_a_change_of_key_inside_a_bar_are_engraved_right():
    score = song(keys=[Key(0, "G"), Key(2, "C")], vocal=[Note(0, 2, 66), Note(2, 2, F), Note(4, 4, F)])
    signs = [len(list(group.iter(f"{SVG}use"))) - 1 for group in drawn(Score.to_svg(score), "note")]
    assert signs == [0, 1, 0]


def test_engraving_gives_the_same_picture_in_any_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(Score.to_svg, song()).result() == Score.to_svg(song())
