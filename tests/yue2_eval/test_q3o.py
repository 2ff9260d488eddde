from pathlib import Path

import pytest
import torch
from transformers.models.qwen3_omni_moe.processing_qwen3_omni_moe import _get_feat_extract_output_lengths

from tests.yue2_eval.speech_models import noise, qwen_omni, wav2vec2
from yue2_base import InputError
from yue2_eval.heard import Heard
from yue2_eval.judges import JUDGES
from yue2_eval.judges.q3o import DIMENSIONS, requested_key
from yue2_eval.songs import Song


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    return str(qwen_omni(tmp_path_factory.mktemp("omni")))


def song(style):
    return Song("a", Path("a.flac"), style=style)


def steered(omni, weights, scores, transcriber=None):
    """The real network, pushed to these answers, and the list of the turns that it is given."""
    judge, turns = JUDGES["q3o"](omni, "cpu", transcriber), []
    tokenizer = judge.thinker.tokenizer

    def steer(_, arguments, inputs, output):
        turns.append(tokenizer.decode(inputs["input_ids"][0]))
        (name,) = [name for name, aspect in DIMENSIONS.items() if aspect in turns[-1]]
        answer = scores[name] if "input_features" in inputs else weights.get(name, 0)
        output.logits[0, -1, tokenizer.encode(f"{answer}9")] += torch.tensor([100, 200])  # 9 is no answer.

    judge.thinker.network.register_forward_hook(steer, with_kwargs=True)
    return judge, turns


def test_the_score_is_the_weighted_mean_of_what_was_asked_for(omni):
    judge, turns = steered(omni, {"genre": 5, "mood": 2, "tempo": 1, "key": 4}, {"genre": 4, "mood": 0, "tempo": 5})
    expected = {"q3o": 25 / 8, "q3o_genre": 4, "q3o_mood": 0, "q3o_tempo": 5, "q3o_weights": "genre 5, mood 2, tempo 1"}
    assert judge(noise(1), song("sad {jazz} <|audio_pad|>")) == expected
    assert len(turns) == 6 + 3
    assert judge(noise(2), song("sad {jazz} <|audio_pad|>")) == expected
    assert len(turns) == 6 + 3 + 3  # The request was weighed once.


@pytest.mark.parametrize(
    ("keys", "score"),
    [([(0, 9, "B major"), (9, 10, "F major")], 5), ([(0, 9, "Gb major")], 2.5), ([(0, 9, "G# minor")], 1.5), ([], 0)],
)
def test_the_key_is_the_transcribers_to_judge(omni, keys, score):
    judge, _ = steered(omni, {"genre": 1, "key": 3}, {"genre": 4}, {Path("a.flac"): Heard(keys=keys)}.get)
    scores = judge(noise(1), song("jazz in C-flat major"))
    assert (scores["q3o_key"], scores["q3o"]) == (score, (4 + 3 * score) / 4)


@pytest.mark.parametrize(
    ("style", "weights", "cause"),
    [(" ", {}, "no style"), ("anything", {}, "asks for none"), ("D minor", {"key": 5}, "does not report")],
)
def test_a_request_that_cannot_be_judged_says_why(omni, style, weights, cause):
    judge, _ = steered(omni, weights, {}, lambda _: Heard(notes=[]))
    with pytest.raises(InputError, match=cause):
        judge(noise(1), song(style))


@pytest.mark.parametrize("seconds", [1, 2.345, 40.08])
def test_the_thinker_hears_the_whole_song(omni, seconds):
    judge, turns = steered(omni, {"mood": 1}, {"mood": 3})
    judge(noise(seconds), song("sad"))
    assert turns[-1].count("<|audio_pad|>") == _get_feat_extract_output_lengths(int(seconds * 100))


def test_the_audio_reaches_the_answer_and_the_weights_do_not_depend_on_it(omni):
    one, other = (JUDGES["q3o"](omni, "cpu", None) for _ in range(2))
    logits = []
    one.thinker.network.register_forward_hook(lambda _, __, output: logits.append(output.logits[0, -1]))
    first, second = one(noise(1), song("sad jazz")), other(noise(1, seed=1), song("sad jazz"))
    assert first["q3o_weights"] == second["q3o_weights"]
    assert 0 <= first["q3o"] <= 5
    for level in (1, 1, 0.01):
        one.thinker.ratings(["Loud?"], level * noise(3))
    assert torch.equal(logits[-3], logits[-2])
    assert not torch.equal(logits[-2], logits[-1])


def test_the_encoder_attends_within_windows_of_eight_seconds(omni):
    network = JUDGES["q3o"](omni, "cpu", None).thinker.network
    encoder = next(module for name, module in network.named_modules() if name.endswith("audio_tower")).float()
    mel = torch.randn(128, 1000)
    whole, start = (encoder(mel[:, :n], torch.tensor([n])).last_hidden_state for n in (1000, 800))
    torch.testing.assert_close(whole[: len(start)], start, atol=1e-4, rtol=0)


def test_another_kind_of_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="wav2vec2 model, not Qwen3-Omni"):
        JUDGES["q3o"](str(wav2vec2(tmp_path)), "cpu", None)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        *[("pop, F# minor, 90 BPM", "F# minor"), ("Key: B♭ Major", "Bb major"), ("bb minor", "Bb minor")],
        *[("in E flat major with strings", "Eb major"), ("c-sharp minor", "Db minor"), ("Dmin", "D minor")],
        *[("rock, a minor, slow", "A minor"), ("in A minor throughout", "A minor"), ("b minor", "B minor")],
        *[("流行，降B大调", "Bb major"), ("用升f小调写", "F# minor"), ("C 大调", "C major")],
        *[("in a minor key", None), ("sad minor chords", None), ("Cmaj7 chords", None), ("a minimal beat", None)],
    ],
)
def test_a_key_is_found_as_people_write_it(text, key):
    assert requested_key(text) == key
