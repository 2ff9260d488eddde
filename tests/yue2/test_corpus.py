from collections import Counter
from random import Random

import numpy as np
import pytest

from tests.support import assert_refused, run
from yue2.training.synthetic import band, builder, excerpts, tunes
from yue2_base import InputError
from yue2_base.audio import read_audio
from yue2_score import Score, load

FRAME = 1920
HYMN = "X:1\nM:4/4\nL:1/4\nK:G\n" + "G G A B|c B A2|D F A c|B A G2|" * 3


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*.*")}


def decibels(samples):
    return 10 * np.log10(np.mean(samples**2))


@pytest.fixture(scope="module")
def scores():
    return [tunes.compose(Random(seed)) for seed in range(80)]


def test_tunes_are_short_native_scores_on_the_frame_grid(scores):
    for score in scores:
        notes = [*score.vocal, *score.instrumental]
        assert Score.from_abc(score.to_abc()) == score
        assert 10 < score.seconds <= 31
        assert all(note.pitch in tunes.LEAD for note in notes)
        assert all(time * 60 * 48_000 / score.tempo % FRAME == 0 for note in notes for time in (note.onset, note.end))


def test_tunes_vary_and_end_on_their_tonic(scores):
    assert len({score.keys[0].name for score in scores}) > 18
    assert len({(score.tempo, score.meters[0]) for score in scores}) == 4
    assert len({(bool(score.vocal), bool(score.instrumental)) for score in scores}) == 3
    assert len(set(map(excerpts.identity, scores))) == len(scores)
    for score in scores:
        is_minor = score.keys[0].name.endswith("m")
        plain = score.in_key("Am" if is_minor else "C")
        assert plain.chords[-1].symbol == plain.keys[0].name
        assert (plain.vocal or plain.instrumental)[-1].pitch % 12 == (9 if is_minor else 0)


@pytest.mark.parametrize("style", band.STYLES)
def test_each_note_sounds_at_its_time_at_most_6_db_above_the_band(scores, style):
    for score in scores[:2]:
        assert 0 < decibels(band.lead(score, style)) - decibels(band.accompaniment(score, style)) < 6
        audio = band.perform(score, style)
        assert audio.shape == (2, round(score.seconds * 48_000))
        assert abs(audio).max() < 1
        for note in score.vocal[:8]:
            start, end = (int(time * 60 * 48_000 / score.tempo) for time in (note.onset, note.end))
            hertz = abs(np.fft.rfft(audio[0, start:end], 48_000)).argmax()
            assert round(69 + 12 * np.log2(hertz / 440)) == note.pitch


def test_styles_accompany_differently(scores):
    likeness = np.corrcoef([band.accompaniment(scores[0], style) for style in band.STYLES])
    assert np.triu(likeness, 1).max() < 0.9


def test_ranks_and_resuming_give_the_same_corpus(tmp_path, monkeypatch):
    assert builder.build(tmp_path / "whole", 3, seed=5) == {"train": 2, "held_out": 1}
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "corpus")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, songs, held in ((1, 3, 1), (0, 1, 2), (0, 3, 3)):
        monkeypatch.setenv("RANK", str(rank))
        dates = {path: path.stat().st_mtime_ns for path in tmp_path.glob("parts/*/*")}
        builder.build(tmp_path / "parts", songs, seed=5)
        assert len(list(tmp_path.glob("parts/*/*.flac"))) == held
        assert all(path.stat().st_mtime_ns == date for path, date in dates.items())
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")

    song = tmp_path / "whole/held_out/000001.flac"
    score, style = load(song.with_suffix(".abc")), song.with_suffix(".style.txt").read_text().strip().split(",")[0]
    assert np.array_equal(read_audio(song, 48_000), band.perform(score, style))
    assert song.with_suffix(".lyrics.txt").read_text().lower().split() == [f"[{s.label}]" for s in score.sections]
    with pytest.raises(InputError, match="another seed"):
        builder.build(tmp_path / "whole", 3, seed=6)


def test_songs_of_any_length_end_anywhere_in_a_phrase_and_stay_on_the_frame_grid(scores, tmp_path):
    recut = [builder.recut(score, Random(seed)) for seed, score in enumerate(scores[:20])]
    assert {len(score.meters) % tunes.PHRASE_BARS for score in recut} == {0, 1, 2, 3}
    assert all(score.tempo in tunes.TEMPOS and 4 < score.seconds < 43 for score in recut)
    builder.build(tmp_path, 1, seed=0, any_length=True)
    assert len(load(tmp_path / "train/000000.abc").meters) != len(tunes.compose(Random("0 0")).meters)
    with pytest.raises(InputError, match="other lengths"):
        builder.build(tmp_path, 1, seed=0)


def test_an_excerpt_keeps_its_tune_and_gains_chords():
    hymn = Score.from_abc(HYMN)
    for seed in range(5):
        passage = excerpts.excerpt(hymn, Random(seed))
        assert excerpts.identity(passage) == excerpts.identity(hymn)
        assert passage.tempo in tunes.TEMPOS
        assert all(note.pitch in tunes.LEAD for note in passage.vocal)
        assert [chord.symbol for chord in passage.in_key("G").chords[:4]] == ["G", "Am", "D", "G"]


def test_copies_of_a_tune_share_a_split_and_bad_files_are_named(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(builder, "EXCERPT_EVERY", 1)
    (folder := tmp_path / "tunes").mkdir()
    with pytest.raises(InputError, match="holds no ABC"):
        builder.build(tmp_path / "corpus", 3, 0, folder)
    (folder / "a.ABC").write_bytes(HYMN.replace("\n", "\r\n").encode("utf-16"))
    (folder / "b.abc").write_text(Score.from_abc(HYMN).transpose(3).to_abc())  # Song 1 is otherwise held out.
    (folder / "c.abc").write_text("X:1\nM:6/8\nK:C\n" + "CDE FGA|" * 8)
    builder.build(tmp_path / "corpus", 3, 0, folder)
    hymn = excerpts.identity(Score.from_abc(HYMN))
    splits = Counter(path.parent for path in tmp_path.glob("corpus/*/*.abc") if excerpts.identity(load(path)) == hymn)
    assert list(splits.values()) == [2]
    assert "c.abc is left out: it has no 8 bars" in caplog.text


@pytest.mark.slow
def test_an_independent_tracker_hears_the_scores_melodies(tmp_path):
    from yue2_eval.agreement import measures
    from yue2_eval.pitch import PitchTracker

    assert run("yue2", "corpus", tmp_path, "--songs", 12, "--seed", 3).returncode == 0
    assert_refused(run("yue2", "corpus", tmp_path, "--seed", 4), "another seed")
    songs = {path: load(path.with_suffix(".abc")) for path in sorted(tmp_path.glob("*/*.flac"))}
    sung = {path: score for path, score in songs.items() if score.vocal}
    heard = list(map(PitchTracker(), sung))

    def agreement(heard):
        return np.mean([measures.evaluate(*pair)["melody"] for pair in zip(sung.values(), heard, strict=True)])

    assert agreement(heard) >= 0.9
    assert agreement(heard[1:] + heard[:1]) <= 0.35
