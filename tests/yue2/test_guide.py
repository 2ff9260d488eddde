from random import Random

import numpy as np
import pytest
import torch

from tests.yue2.training_songs import SIZES, prepared
from yue2.training import STAGES
from yue2.training.cues import FACTS, IGNORED, cues
from yue2.training.synthetic.tunes import compose
from yue2_base import InputError
from yue2_base.attention import batch_attention
from yue2_score import ChordLabel, Score

PITCH, PLACE, _, CHORD, BAR = range(len(FACTS))


@pytest.mark.parametrize("seed", range(25))
def test_each_frame_points_at_the_note_and_the_chord_that_sound(seed):
    score = compose(Random(seed))
    text, frames = score.to_abc(), round(score.seconds * 25)
    token_facts, frame_facts, pointers = cues(text, [1] * len(text), frames)
    for frame in range(0, frames, 4):
        time = frame * score.tempo / 1500
        pitches = [note.pitch for note in (*score.vocal, *score.instrumental) if note.onset <= time < note.end]
        (symbol,) = [chord.symbol for chord in score.chords if chord.onset <= time < chord.end]
        note, chord = pointers[frame].tolist()
        assert token_facts[note, PITCH] == (1 + pitches[0] % 31 if pitches else 0)
        assert text[: chord + 1].endswith(f'"{symbol}"')
        assert token_facts[chord, CHORD] % 12 == ChordLabel.from_symbol(symbol).root_class
        assert frame_facts[frame, BAR] == token_facts[note, BAR] == score.bar_at(time) - 1
        assert frame_facts[frame, PLACE] == int(4 * (time - score.barlines[score.bar_at(time) - 1]))
    assert pointers[-1].tolist() == [len(text), IGNORED]


def test_ties_changes_of_meter_and_silent_bars_keep_the_count():
    score = Score.from_abc("X:1\nM:4/4\nL:1/4\nQ:1/4=125\nK:C\nz4|z4|C3D-|[M:3/4]D2E|")
    text = score.to_abc()
    token_facts, _, pointers = cues(text, [1] * len(text), 180)
    heard = [int(token_facts[note, PITCH]) if note != IGNORED else 0 for note in pointers[:-1:12, 0].tolist()]
    assert heard == [0] * 8 + [1 + pitch % 31 for pitch in (60, 60, 60, 62, 62, 62, 64)]


def test_a_song_of_another_length_than_its_score_gives_no_cues():
    text = compose(Random(0)).to_abc()
    assert cues(text, [1] * len(text), 100) is None


@pytest.mark.parametrize("causal", [False, True])
def test_attention_learns_the_same_in_half_precision(causal):
    inputs, results = torch.randn(4, 1, 600, 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16(), []
    for dtype in (torch.float32, torch.bfloat16):
        queries, keys, values = (x.to(dtype).requires_grad_() for x in inputs[:3])
        attended = batch_attention(queries, keys, values, causal=causal)
        gradients = torch.autograd.grad(attended, (queries, keys, values), inputs[3].to(dtype).flatten(2))
        results.append([x.float() for x in (attended, *gradients)])
    for exact, rounded in zip(*results, strict=True):
        assert (exact - rounded).norm() < 0.02 * exact.norm()


@pytest.mark.slow
def test_the_guide_teaches_both_experts_where_to_look(tmp_path):
    data = prepared(tmp_path / "data", range(4), frames=60)
    settings = {
        "trainer.max_steps": 60,
        "trainer.logger": False,
        "trainer.precision": "32-true",
        "model.guide.layer": 1,
    }
    first = settings | {"model.sizes": SIZES | {"num_key_value_heads": 2, "head_dim": 64}, "model.context": 500}
    tokens = STAGES["pretrain"].train("nano", data, tmp_path / "a", settings=first)
    settings |= {"model.context": 500, "model.guide.weight": 0.25}
    slots = STAGES["joint"].train("nano", data, tmp_path / "b", start=tokens["model"], settings=settings)
    assert max(tokens["code_to_note"], slots["slot_to_note"]) < 0.3 * np.log(150)
    with pytest.raises(InputError, match="the guide needs layer 5"):
        STAGES["joint"].build("nano", data, tmp_path / "c", tokens["model"], settings={"model.guide.layer": 5})
