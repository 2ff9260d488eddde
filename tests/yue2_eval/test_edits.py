import json
from dataclasses import replace

import pytest
from hypothesis import given, settings, strategies as st
from typer import Exit

from tests.support import read_json
from tests.yue2_eval.music import performed, score, song, songs
from yue2.protocol import SongRequest
from yue2_base import InputError
from yue2_eval import edits, transcribers
from yue2_eval.commands.edits import edits as command
from yue2_eval.commands.options import Models
from yue2_eval.edits import experiment
from yue2_eval.heard import Heard
from yue2_eval.songs import Song
from yue2_score import Score

CHORUS = [(0, "verse"), (4, "chorus"), (8, "outro")]  # Only the second bar is edited.


def symbols(music):
    return " ".join(chord.symbol for chord in music.chords)


def changed(heard, changes):
    """Note index → its new fields, or None to leave it out."""
    kept = [(note, changes.get(at, {})) for at, note in enumerate(heard.notes)]
    return replace(heard, notes=[note._replace(**change) for note, change in kept if change is not None])


@pytest.mark.parametrize("kind", edits.KINDS)
@settings(max_examples=6)
@given(music=songs, pace=st.sampled_from([1, 0.7, 1.3]), count_in=st.sampled_from([0, 7]))
def test_only_a_performance_of_the_edited_score_attains_the_edit(kind, music, pace, count_in):
    tempo = None if kind == "tempo" else round(music.tempo * pace)
    made = edits.all_edits(music, [kind])
    assert len(made) == {"key": 4, "tempo": 2}.get(kind, 1)
    for edit in made:
        found = edits.evaluate(edit, performed(edit.score, tempo, count_in))
        assert found == pytest.approx(dict.fromkeys(["attainment", "melody", "harmony", *found], 1))
        # A key that should have risen by a fourth is a fifth above its target, which earns half.
        unedited = edits.evaluate(edit, performed(music, tempo, count_in))
        assert unedited["attainment"] == pytest.approx(0.5 if edit.name == "key-up5" else 0)
        assert Score.from_abc(edit.score.to_abc()) == edit.score


def test_the_melody_rises_two_steps_of_its_key_in_four_bars():
    music = score([60, 64, 66, 71, 63, 64], [4] * 6, keys=[(0, "Em")], sections=[(0, "verse"), (4, "Chorus")])
    assert [note.pitch for note in edits.melody(music).score.vocal] == [60, 67, 69, 74, 66, 64]


def test_the_rhythm_exchanges_pairs_that_touch_differ_and_do_not_overlap():
    pitches = [60, 62, 64, 65, 65, None, 67, 69, 71, 72]
    music = score(pitches, [1, 0.5, 1, 0.5, 1, 0.5, 0.5, 0.5, 1, 1], sections=[(0, "chorus")])
    edited = edits.rhythm(music).score
    assert edited == score(pitches, [0.5, 1, 0.5, 1, 1, 0.5, 0.5, 1, 0.5, 1], sections=[(0, "chorus")])


def test_new_roots_avoid_their_neighbours_and_keep_quality_and_inversion():
    music = score([60, 62], chords=["F7", "C", "Dm7/F", "Am", "E"], sections=[(0, "verse"), (4, "chorus")])
    assert symbols(edits.harmony(music).score) == "F7 G Gm7/Bb Dm A"


def test_a_chord_that_is_held_into_the_chorus_stays():
    assert symbols(edits.harmony(score([60, 62], chords="CCGG", sections=CHORUS[:2])).score) == "C D"


@pytest.mark.parametrize(
    ("tune", "chords", "expected"),
    [
        ([70] * 8, "C Am Dm G", "F Em Gm C"),  # The same chords.
        ([72, 74, 76, 77, 79, 81, 83, 70], "C Am7 Dm E", "F Am7 Gm E"),  # Nearly the same tune, and most triads.
        ([72, 74, 76, 77, 79, 81, 70, 70], "C Am Dm E", "C Am Dm E"),
        ([72, 74, 76, 77, 79, 81, 83, 84], "C Am F E", "C Am F E"),
    ],
)
def test_new_chords_return_with_their_phrase(tune, chords, expected):
    pitches, harmony = [60, 62, 64, 65, 67, 69, 71, 72, None, *tune], f"C Am Dm G Bb {chords}".split()
    music = score(pitches, [2] * 8 + [4] + [2] * 8, harmony, [(0, "chorus"), (16, "outro")])
    assert symbols(edits.harmony(music).score) == f"F Em Gm C Bb {expected}"


def test_edits_that_do_not_apply_are_left_out():
    assert {edit.kind for edit in edits.all_edits(song(0).rename("chorus", "bridge"))} == {"key", "tempo"}
    assert edits.harmony(song(0).melody_only()) is None
    assert edits.rhythm(score([60, 62], [1, 0.5], sections=[(0, "chorus")])) is None
    assert edits.key(score([126]), 2) is edits.tempo(score(tempo=1000), 1.2) is edits.tempo(score(tempo=2), 1.2) is None
    assert edits.tempo(score(tempo=97), 0.8).score.tempo == 78


def test_a_raised_note_must_be_on_pitch_and_in_time_and_the_rest_is_judged_apart():
    edit = edits.melody(score([50, 51, 52, 53, 60, 62, 64, 65, 70, 71, 72, 73], sections=CHORUS))
    heard = performed(edit.score)
    found = edits.evaluate(edit, changed(heard, {4: {"pitch": 76}, 5: None, 6: {"start": 6.4}, 11: {"pitch": 80}}))
    assert (found["attainment"], found["melody"]) == pytest.approx((2 / 4, 7 / 8))
    late = changed(heard, {at: {"start": 7.1 + at / 10} for at in range(4, 8)})
    assert edits.evaluate(edit, late)["attainment"] < 0.5
    assert edits.evaluate(edit, Heard(notes=())) == {"attainment": 0, "melody": None, "harmony": None}


def test_new_and_kept_chords_are_weighted_by_time():
    edit = edits.harmony(score(range(60, 72), chords=["Am", "C", "G"], sections=CHORUS))
    chords = [(0, 2, "A:min7"), (2, 5, "D:min"), (5, 8, "F:maj"), (8, 12, "G:maj")]
    found = edits.evaluate(edit, replace(performed(edit.score), chords=chords))
    assert (found["attainment"], found["harmony"]) == pytest.approx((3 / 4, 5 / 7))  # The last note starts at 11.
    assert edits.evaluate(edit, Heard(performed(edit.score).notes))["attainment"] is None


@pytest.mark.parametrize(
    ("changes", "attainment", "coverage"),
    [
        ({5: {"start": 4.62}}, 1, 1),
        ({5: {"start": 4.64}}, 0, 1),
        ({5: {"start": 5.25}}, 0, 1),
        ({5: None}, 0, 0),
        ({6: None}, 1, 1),  # The next note but one serves as well.
        ({3: None}, 1, 1),  # Pitch cannot tell which of two equal notes was left out, but their timing can.
    ],
)
def test_a_moved_onset_must_be_within_an_eighth_of_a_beat(changes, attainment, coverage):
    music = score([50, 51, 52, 60, 60, 62, 64, 65, 70], [1, 1, 1, 1, 1, 0.5, 2, 0.5, 1], sections=CHORUS)
    edit = edits.rhythm(music)
    found = edits.evaluate(edit, changed(performed(edit.score), changes))
    assert (found["attainment"], found["coverage"]) == (attainment, coverage)


@pytest.mark.parametrize(("tempo", "acc2", "acc1"), [(124, 1, 1), (125, 0, 0), (40, 1, 0), (240, 1, 0), (180, 0, 0)])
def test_a_tempo_is_attained_within_four_percent_at_any_level(tempo, acc2, acc1):
    found = edits.evaluate(edits.tempo(score(tempo=100), 1.2), performed(score(), tempo))
    assert (found["attainment"], found["acc1"]) == (acc2, acc1)


def test_each_prompts_first_score_gives_requests_that_yue2_takes():
    abc = song(0).to_abc()
    listed = [Song("off", None, "a"), Song("歌/1", None, "a", "pop", "la", abc=abc, seed=7)]
    listed += [
        Song("second", None, "a", abc=abc),
        Song("曲/1", None, "b", abc=abc),
        Song("cut", None, "c", abc=abc[:-40]),
    ]
    takes, problems = experiment.plan(listed)
    requests = [SongRequest.from_dict(take.request()) for take in takes]
    assert len({request.id for request in requests}) == len(requests) == 2 * 10 * 2
    assert {(each.style, each.lyrics, each.seed) for each in requests[:20]} == {("pop", "la", 7), ("pop", "la", 8)}
    assert requests[0].abc == abc
    assert list(problems) == ["cut"]


def test_songs_weigh_equally_however_many_of_their_takes_were_heard():
    takes, _ = experiment.plan([Song(name, None, name, abc=song(0).to_abc()) for name in "ab"], ["tempo"])
    heard = {take.id: performed(take.score) for take in takes if take.song.id == "a"}
    result = experiment.tables(takes, heard | {"b.tempo-80.1": performed(song(0))})
    means = {"attainment": 50, "unedited": 0, "acc1": 50, "melody": 100, "harmony": 100}
    assert result.summary == {"tempo": means | {"songs": 2, "recordings": 5, "of": 8}}
    assert len(result.problems) == 5


def test_edits_are_requested_performed_and_scored(tmp_path, monkeypatch, capsys):
    sources, made, requests, output = (tmp_path / name for name in ("songs", "made", "edits.jsonl", "results"))
    music = song(0, tempo=170).reorder([1, 2])
    music.save(sources / "tune.abc")
    music.save(sources / "tune.flac")
    options = {"kind": ["melody", "Rhythm"], "output": output, "models": Models("pitch"), "quiet": True}
    command(sources, requests=requests, **options)
    assert json.loads(capsys.readouterr().out)["scores"] == {"melody": 1, "rhythm": 1}
    with pytest.raises(InputError, match="already exists"):
        command(sources, requests=requests, **options)
    with pytest.raises(InputError, match="none of the edited songs"):
        command(sources, performed=sources, **options)

    for request in map(json.loads, requests.read_text().splitlines()):
        if request["id"].endswith(".1"):
            Score.from_abc(request["abc"]).save(made / f"{request['id']}.flac")
    music.save(made / "tune.melody.2.flac")
    music.save(made / "tune.melody.2.abc")
    for _ in range(2):
        with pytest.raises(Exit):
            command(sources, performed=made, **options)
        monkeypatch.setattr(transcribers, "named", lambda *_: pytest.fail("the second run has nothing to transcribe"))
    result = read_json(output / "edits.json")
    for kind in ("melody", "rhythm"):
        expected = {"attainment": 100, "unedited": 0, "melody": 100, "harmony": None, "recordings": 1, "of": 2}
        assert result["summary"][kind].items() >= expected.items()
    assert "another score" in result["problems"].pop("tune.melody.2")
    assert result["problems"] == {"tune.unedited.2": "missing", "tune.rhythm.2": "missing"}
    assert "Edit adherence" in (output / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "either --requests"), ({"kind": ["lyrics"]}, "no edit"), ({"kind": []}, "has no score")]
)
def test_mistakes_are_named(tmp_path, options, cause):
    score([60]).save(tmp_path / "tune.flac")
    with pytest.raises(InputError, match=cause):
        command(tmp_path, requests=tmp_path / "edits.jsonl" if options else None, **options)
