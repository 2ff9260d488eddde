import json
import os
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

from sheetsage2 import SheetSage2
from tests.yue2_eval.music import performed, score, song
from yue2_base import InputError
from yue2_base.audio import write_audio
from yue2_eval import agreement, transcribers
from yue2_eval.heard import Heard
from yue2_score import Key, Score


@pytest.fixture(scope="module")
def tracker():
    return transcribers.named("pitch")


@pytest.fixture(scope="module")
def model(adapter_dir, mert2_dir):
    return SheetSage2.from_pretrained(adapter_dir, mert2_dir, progress=False)


def test_a_transcription_survives_json_with_its_unreported_fields():
    heard = replace(performed(song(0)), chords=None, sections=())
    assert Heard(**json.loads(json.dumps(heard.to_dict()))) == heard


def test_positions_follow_the_beats_and_the_tempo_weighs_them_by_length():
    heard = Heard(beats=[(1, 0.5), (2, 0.5), (2, 0.5), (3, 2), (4, 1)])
    assert heard.tempo == 120
    assert heard.quarters([0, 1.5, 3.5, 5]).tolist() == [-2, 0.25, 2, 5]
    assert Heard.from_score(Score(90, [(6, 8), (3, 2)], [Key(0, "C")])).tempo == pytest.approx(90)
    assert Heard(beats=[(1, 1)]).tempo is None


def test_the_key_is_the_one_that_lasts_longest_in_all():
    assert performed(score(keys=[(0, "F#m"), (4, "A"), (9, "F#m")], bars=3)).key == "F# minor"
    assert Heard(keys=()).key is None


def test_the_pitch_tracker_tells_a_melodys_own_preview_from_another(tracker, tmp_path):
    music = song(0).reorder([1, 2])
    music.melody_only().save(tmp_path / "melody.flac")
    heard = tracker(tmp_path / "melody.flac")
    assert agreement.evaluate(music, heard)["melody"] > 0.95
    assert agreement.evaluate(song(1).reorder([1, 2]), heard)["melody"] < 0.35


def test_the_pitch_tracker_parts_repeated_notes_and_ignores_the_chords_in_rests(tracker, tmp_path):
    music = score([None, 67, 67, 67, 64, None, 60, 60, 72], [4, 1, 0.5, 0.5, 2, 4, 1, 1, 2], "CCFC", tempo=130)
    music.save(tmp_path / "song.flac")
    heard = tracker(tmp_path / "song.flac")
    assert [note.pitch for note in heard.notes] == [note.pitch for note in music.vocal]
    assert [note.start for note in heard.notes] == pytest.approx([n.start for n in performed(music).notes], abs=0.04)


@pytest.mark.parametrize("samples", [5, 16_000])
def test_the_pitch_tracker_hears_no_notes_in_silence(tracker, tmp_path, samples):
    write_audio(tmp_path / "silence.wav", np.zeros((2, samples), np.float32), 16_000)
    assert tracker(tmp_path / "silence.wav") == Heard(notes=())


def test_sheetsage2_agrees_with_its_own_score(model, adapter_dir, mert2_dir, song_file):
    result = model.transcribe(song_file, progress=False)
    heard = transcribers.named(str(adapter_dir), "cpu", str(mert2_dir))(song_file)
    assert heard == Heard.from_sheetsage2(result)
    found = agreement.evaluate(result.score, heard)
    assert found.pop("tempo_log_error") == pytest.approx(np.log(100 / 99))  # The median beat, against the mean.
    assert found == pytest.approx(dict.fromkeys(found, 1))


def test_what_sheetsage2_was_not_asked_for_is_not_reported():
    labs = {"melody_vocal": "", "chord": "", "key": "0\t4\tBb:minor\n", "structure": "", "beat": ""}
    heard = Heard.from_sheetsage2({"labs": labs, "prompts": ["timestamp", "key", "melody_full"]})
    assert heard == Heard(notes=(), keys=[(0, 4, "Bb minor")])


def test_a_transcriber_that_is_missing_or_unknown_is_refused_in_one_line(monkeypatch):
    for module in ("sheetsage2", "swift_f0"):
        monkeypatch.setitem(sys.modules, module, None)
    causes = {"sheetsage2": "pip install packages/mert2 packages/sheetsage2", "pitch": "swift_f0", "pich": "no trans"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            transcribers.check(name)


def test_new_weights_in_the_same_folder_are_another_transcriber(adapter_dir, tmp_path):
    folder = shutil.copytree(adapter_dir, tmp_path / "model")
    before = transcribers.measure(str(folder))
    assert transcribers.measure(f"{folder}/../model") == before
    os.utime(folder / "model.safetensors", (0, 0))
    assert transcribers.measure(str(folder)) != before
