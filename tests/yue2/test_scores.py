import json

import pytest

from tests.support import assert_refused, run
from tests.yue2_score.samples import SONG
from yue2 import SymbolicPlan
from yue2_score import Score, ScoreError

FOLK_TUNE = 'X:1\nT:Air\nM:2/4\nL:1/4\nK:D\n|:"D"FA:|\nw: Car-ry\nw: me home\n'


def test_a_legal_score_reaches_the_model_unchanged(pipe, caplog):
    loose = SONG.replace("Z2|", "Z|Z|").replace("\n", "\r\n")
    assert pipe.tokenizer.decode(pipe.plan("folk", "", abc=loose).abc_ids) == loose
    assert not caplog.text


@pytest.mark.parametrize(("abc", "warning"), [(SONG[:-4], "cut off"), (FOLK_TUNE, "converted")])
def test_another_score_is_repaired_or_converted_with_a_warning(pipe, caplog, abc, warning):
    song = pipe("folk", "", abc=abc)
    assert song.abc == pipe.tokenizer.decode(song.semantic.plan.abc_ids) == Score.from_abc(abc).to_abc()
    assert warning in caplog.text


def test_a_broken_score_is_refused_before_the_model_loads(make_pipe):
    pipe = make_pipe()
    with pytest.raises(ScoreError, match="line 16, bar 3"):
        pipe("folk", "", abc=SONG.replace("B6A2", "B6A4"))
    assert not pipe.load_timing


def test_the_command_refuses_a_broken_score_before_it_looks_for_a_model(tmp_path):
    (tmp_path / "a.abc").write_text(SONG.replace("B6A2", "B6A4"))
    assert_refused(run("yue2", "generate", "--abc-file", "a.abc", cwd=tmp_path), "a.abc, line 16, bar 3")


@pytest.mark.parametrize("name", ["tune.mid", "tune.mxl"])
def test_the_command_takes_midi_and_musicxml_with_their_lyrics(model_dir, vae_dir, tmp_path, name):
    score = Score.from_abc(FOLK_TUNE)
    score.save(tmp_path / name)
    flags = "--model", model_dir, "--vae", vae_dir, "--abc-file", name, "--stage", "plan"
    plan = SymbolicPlan.load(tmp_path / json.loads(run("yue2", "generate", *flags, cwd=tmp_path).stdout)["output"])
    assert (plan.abc, plan.request.lyrics) == (score.to_abc(), "Carry me home")
