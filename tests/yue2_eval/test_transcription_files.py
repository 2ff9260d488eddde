import json
import shutil

import mido
import mir_eval
import numpy as np
import pytest
from typer import Exit

from sheetsage2 import SheetSage2
from tests.support import assert_refused, read_json, run
from yue2_base import InputError
from yue2_eval.commands.transcription import transcription
from yue2_eval.transcription import lab, midi


@pytest.fixture
def write(tmp_path):
    def write(name, text, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.fixture
def score(tmp_path):
    def score(reference, estimate, problems=False, **options):
        arguments = tmp_path / reference, tmp_path / estimate
        if problems:
            with pytest.raises(Exit):
                transcription(*arguments, output=tmp_path / "results", **options)
        else:
            transcription(*arguments, output=tmp_path / "results", **options)
        result = read_json(tmp_path / "results/transcription.json")
        return result["summary"] | {"problems": result["problems"]}

    return score


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "0\t1.5\tN\n1.5\t4\tC:sus4(b7,9)\n",
        "0.0 1.5   N\r\n\r\n  1.5 4e0 C:sus4(b7,9)",
        "0.0 1.5\tN\n1.5 4.0\tC:sus4(b7,9)\n",
        "1.5,4,C:sus4(b7,9)\n0,1.5,N\n",
        'My song,,\nStart (s),End (s),Chord\n"0","1.5","N"\n1.5,4,"C:sus4(b7,9)"\n,,\n',
        "0, 1.5, N\n1.5, 4, C:sus4(b7,9)\n",
        "0;1,5;N\n1,5;4;C:sus4(b7,9)\n",
        "0,0\t1,5\tN\n1,5\t4,0\tC:sus4(b7,9)\n",
        "# 2 chords\n0 N\n1.5 C:sus4(b7,9)\n4 end\n",
        "# time duration label\n0 1.5 N\n1.5 2.5 C:sus4(b7,9)\n",
        "time,duration,value\n0,1.5,N\n1.5,2.5,C:sus4(b7,9)\n",
        "chord\tstart\tend\nN\t0\t1.5\nC:sus4(b7,9)\t1.5\t4\n",
        ',start,end,label\n0,0,1.5,N\n1,1.5,4,"C:sus4(b7,9)"\n',
    ],
)
def test_segments_are_the_same_in_any_layout(write, text, encoding):
    intervals, labels = lab.read_chords(write("x.lab", text, encoding))
    assert (intervals.tolist(), labels) == ([[0, 1.5], [1.5, 4]], ["N", "C:sus4(b7,9)"])


@pytest.mark.parametrize("text", ["", "\n", "onset,hz\n"])
def test_a_melody_may_have_no_notes(write, text):
    assert lab.read_notes(write("x.csv", text)).shape == (0, 2)


def test_only_the_last_end_label_ends_the_song(write):
    intervals, labels = lab.read_segments(write("x.txt", "0 verse 1\n5 end\n6 outro\n9 End\n"))
    assert (intervals.tolist(), labels) == ([[0, 5], [5, 6], [6, 9]], ["verse 1", "end", "outro"])


@pytest.mark.parametrize(
    ("text", "downbeats"),
    [
        ("0.5\n1.0\n1.5\n", None),
        ("0.5\t1\t2\t4\n1.0\t2\t2\t4\n1.5\t1\t2\t4\n", [0.5, 1.5]),
        ("0.5,1.0\n1.0,2.0\n1.5,1.0\n", [0.5, 1.5]),
        ("0.5\t0.5\t1\n1.0\t1.0\t2\n1.5\t1.5\t1\n", [0.5, 1.5]),
        ("0.5 1\n1.0 0\n1.5 1\n", None),
        ("0.5 1\n1.0 2\n1.5 3\n", None),
    ],
)
def test_downbeats_come_only_from_beats_numbered_within_bars(write, text, downbeats):
    times, found = lab.read_beats(write("x.beats", text))
    assert (times.tolist(), found if found is None else found.tolist()) == ([0.5, 1, 1.5], downbeats)


@pytest.mark.parametrize(
    "text",
    [
        "F# minor",
        "f♯ Minor\n\n",
        "key\nF#m\n",
        "0\t9\tGb:min\n",
        "0 F# minor",
        "0 5 C:major\n5 12 F#:minor\n12 17 C:major\n",
        "0.0\t30\tSilence\n30\t35\tKey\tE\n35\t50\tKey\tF#:minor\n",
    ],
)
def test_a_key_is_that_of_the_longest_segment_however_it_is_spelled(write, text):
    assert lab.read_key(write("x.key", text)) == "F# minor"


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (lab.read_chords, "0 1 C:maj\n1 2 Am7\n", "line 2: 'Am7' is not a chord"),
        (lab.read_chords, "0 4 C:maj\n4 2 N\n", "line 2 ends at 2 s, before it starts"),
        (lab.read_chords, "0 4 C:maj\n4 8\n", "line 2: label is empty"),
        (lab.read_beats, "0,5\n1,25\n", "one number or two"),
        (lab.read_beats, "0.5\nnan\n", "line 2: start must be a number"),
        (lab.read_beats, "#REF!,1\n1.5,2\n", "line 1: start must be a number"),
        (lab.read_beats, "500\n61000\n", "must be in seconds"),
        (lab.read_beats, "Some words\n", "no rows that start with a time"),
        (lab.read_key, "a", "not a key"),
        (lab.read_key, "0 C\n30 G\n", "when its last key ends"),
        (lab.read_notes, "1 2 60\n", "--columns"),
        (lab.read_notes, "onset,pitch\n1,220.5\n", "hz or midi"),
        (lambda path: lab.read_notes(path, ["start", "end", "midi"]), "1,220,0.3\n300,220,0.3\n", "before it starts"),
        (lambda path: lab.read_notes(path, ["start", "end", "hz"]), "1,220,0.3\n", "not a pitch in Hz"),
        (midi.read_notes, "MThd", "cannot be read as MIDI"),
    ],
)
def test_a_file_that_is_wrong_or_ambiguous_is_refused_with_its_cause(write, read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(write("x.txt", text))


def test_midi_is_read_in_seconds_from_the_tracks_that_hold_the_melody(tmp_path):
    def track(name, pitch, channel=0):
        notes = [mido.Message("note_on", note=pitch, channel=channel, velocity=v, time=100) for v in (90, 0, 90, 0)]
        return mido.MidiTrack([mido.MetaMessage("track_name", name=name), *notes])

    def read(*tracks, **options):
        slower = mido.MidiTrack([mido.MetaMessage("set_tempo", tempo=2_000_000, time=200)])
        mido.MidiFile(ticks_per_beat=100, tracks=[*tracks, slower]).save(tmp_path / "x.mid")
        return midi.read_notes(tmp_path / "x.mid", **options).tolist()

    band = track("Vocal", 60), track("Ins", 72), track("Chords", 48)
    assert read(*band) == [[0.5, 60], [0.5, 72], [3, 60], [3, 72]]
    assert read(*band, vocal=True) == read(track("Flute", 60), track("Kit", 36, 9)) == [[0.5, 60], [3, 60]]
    assert read(*band[1:], vocal=True) == []
    assert read(track("Flute", 60), track("Oboe", 62), tracks=["oboe"]) == [[0.5, 62], [3, 62]]
    with pytest.raises(InputError, match="--midi-track; its tracks are flute, oboe"):
        read(track("Flute", 60), track("Oboe", 62))


def test_two_annotators_in_hertz_score_as_mir_eval_scores_them(write, tmp_path):
    random = np.random.default_rng(0)
    first = np.column_stack([np.arange(80) * 0.4 + 1, random.uniform(130, 250, 80), random.uniform(0.1, 0.4, 80)])
    second = (first + random.normal(0, [0.03, 3, 0.01], (80, 3)))[5:]
    paths = [tmp_path / "song_notesA1.csv", tmp_path / "song_notesA2.csv"]
    both = []
    for path, notes in zip(paths, (first, second), strict=True):
        np.savetxt(path, notes, delimiter=",")
        both += [np.column_stack([notes[:, 0], notes[:, 0] + notes[:, 2]]), notes[:, 1]]
    expected = mir_eval.transcription.evaluate(*both)["F-measure_no_offset"]
    assert 0.5 < expected < 0.9
    result = run("yue2-eval", "transcription", *paths, "--columns", "onset,Hz,duration", cwd=tmp_path)
    assert json.loads(result.stdout)["melody_f1"] == pytest.approx(expected)
    assert_refused(run("yue2-eval", "transcription", *paths, cwd=tmp_path), "song_notesA1.csv", "--columns")


def test_what_the_transcriber_writes_is_read_and_a_missing_track_scores_zero(
    adapter_dir, mert2_dir, song_file, tmp_path, score
):
    model = SheetSage2.from_pretrained(adapter_dir, base_model_path=mert2_dir, device="cpu")
    model.transcribe(song_file, output_dir=tmp_path / "heard/album/one")
    for name in ("One", "two"):
        shutil.copytree(tmp_path / "heard/album/one", tmp_path / "true/album" / name)

    alone = score("true/album/two", "heard/album/one")
    names = list(alone["tracks"])
    assert len(names) == 9
    assert [alone[name] for name in names] == pytest.approx([1] * 9)
    assert score("true/album/two/melody_full.lab", "heard/album/one/transcription.mid")["melody_f1"] == 1
    assert score("true/album/two/melody_vocal.lab", "heard/album/one/melody_full.lab")["vocal_f1"] == 1
    assert score("true/album/two/downbeat.lab", "heard/album/one/beat.lab", task="downbeat")["downbeat_f1"] == 1

    both = score("true", "heard", problems=True)
    assert both["problems"] == {"album/two": "scored as zero: no estimate"}
    assert [both[name] for name in names] == pytest.approx([2 / 3 if "boundary" in name else 0.5 for name in names])


def test_loose_references_meet_folders_of_estimates(write, score):
    numbered = "".join(f"{time} {time % 2 + 1}\n" for time in range(6, 14))
    write("true/a.1.beats", numbered)
    write("true/b.beats", "6\n7\n")
    write("true/b_chords.txt", "0 4 C:maj\n")
    write("true/README.txt", "Beats and chords")
    for name in ("report.html", ".yue2-eval/lock", "transcription-tracks.csv"):
        write(f"true/earlier results/{name}", "")
    write("heard/a.1/beat.lab", numbered)
    write("heard/b/beat.lab", "6\n8\n")
    write("heard/b/chord.lab", "0 4 H:maj\n")
    result = score("true", "heard", problems=True)
    assert (result["beat_f1"], result["downbeat_f1"], result["chord_majmin"]) == (0.75, 1, 0)
    assert result["tracks"] == {"beat_f1": 2, "downbeat_f1": 1, "chord_majmin": 1}
    assert "'H:maj' is not a chord" in result["problems"]["b"]
    assert score("true", "heard", task="beat")["tracks"] == {"beat_f1": 2}


def test_files_whose_names_do_not_tell_need_a_task(write, score):
    for name in ("true/Beat It.lab", "true/key_largo.lab", "true/x.lab", "heard/beat it.lab", "heard/x.lab"):
        write(name, "0 4 C:maj\n")
    write("heard/key_largo.lab", "0 1 C:maj\n")
    with pytest.raises(InputError, match="--task"):
        score("true", "heard")
    assert score("true", "heard", task="chord")["chord_majmin"] == 0.75


def test_folders_that_share_no_track_and_rival_files_are_refused(write, score):
    for name in ("true/a/chord_audio.txt", "true/a/chord_midi.txt", "heard/b/chord.lab", "heard/c/chord.lab"):
        write(name, "0 4 C:maj\n")
    with pytest.raises(InputError, match="no track has both"):
        score("true", "heard")
    with pytest.raises(InputError, match="--files"):
        score("true", "heard/b")
    assert score("true", "heard/b", files="*_audio.txt")["chord_majmin"] == 1


def test_a_midi_file_in_a_tracks_folder_is_its_melody(write, score):
    write("heard/melody_full.lab", "0.5\t1\t60\t0\n")
    track = mido.MidiTrack([mido.Message("note_on", note=72, time=480)])
    mido.MidiFile(tracks=[track]).save(write("true/key.txt", "C major").with_name("001.mid"))
    assert score("true", "heard", task="melody")["melody_f1"] == 1


@pytest.mark.parametrize("reference", ["true", "true/a.abc"])
def test_scores_are_sent_to_the_verb_that_takes_them(write, score, reference):
    for name in ("true/a.abc", "true/a.lyrics.txt", "true/a.style.txt", "heard/a/chord.lab"):
        write(name, "")
    with pytest.raises(InputError, match="songs --judge agreement"):
        score(reference, "heard")
