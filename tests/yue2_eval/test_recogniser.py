import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from safetensors.torch import load_file, save_file

from tests.yue2_eval.speech_models import noise, online, qwen_asr, wav2vec2, whisper
from yue2_base import InputError
from yue2_base.audio import write_audio
from yue2_eval.judges import JUDGES
from yue2_eval.lyrics import phoneme_error_rate
from yue2_eval.recogniser import Recogniser, cut_at_pauses
from yue2_eval.songs import Song


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return str(qwen_asr(tmp_path_factory.mktemp("qwen")))


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    return wav2vec2(tmp_path_factory.mktemp("ctc"))


def make_say(recogniser, reply):
    """Steer the real network, token by token. Returns the list to which the prompt is added."""
    tokenizer, prompts = recogniser.processor.tokenizer, []
    tokens = iter(tokenizer.encode(reply + "<|im_end|>"))

    def steer(_, arguments, inputs, output):
        prompts.append(tokenizer.decode(inputs.get("input_ids", inputs.get("decoder_input_ids"))[0]))
        output.logits[0, -1, next(tokens)] += 100

    recogniser.network.register_forward_hook(steer, with_kwargs=True)
    return prompts


def test_qwen_hears_a_song_whole_and_only_its_words_are_scored(qwen):
    judge = JUDGES["lyrics"](qwen, "cpu", None)
    prompts = make_say(judge.recogniser, "language Chinese<asr_text>月光 cat.")
    scores = judge(noise(40), Song("a", None, lyrics="[Verse]\n月光\nbat"))
    assert prompts[0].count("<|audio_pad|>") == 40 * 13
    assert scores == {
        **{"per": 1 / 7, "per_edits": 1, "per_tokens": 7, "cer": 1 / 5, "cer_edits": 1, "cer_tokens": 5},
        **{"transcript": "月光 cat.", "recogniser": qwen},
    }


def test_qwen_can_be_told_the_language(qwen):
    recogniser = Recogniser(qwen, "cpu", language="es")
    prompts = make_say(recogniser, "hola")
    assert recogniser(noise(0.01)) == "hola"
    assert prompts[0].endswith("language Spanish<asr_text>")


def test_a_decoder_that_gets_stuck_is_heard_once_but_a_refrain_in_full(tmp_path):
    recogniser = Recogniser(str(whisper(tmp_path)), "cpu")
    make_say(recogniser, "la " * 8 + "oh " * 21)
    assert recogniser(noise(1)) == "la " * 8 + "oh"


def test_a_file_and_an_array_at_any_rate_give_the_same_words(ctc, tmp_path):
    audio, recogniser = noise(2, 44_100), Recogniser(str(ctc), "cpu")
    write_audio(tmp_path / "a.wav", np.stack([audio, audio]), 44_100)
    assert recogniser(tmp_path / "a.wav") == recogniser(audio, 44_100) != ""
    with pytest.raises(InputError, match="mono"):
        recogniser(np.stack([audio, audio]))


def test_ctc_merges_repeats_within_each_piece_of_a_long_song(ctc):
    recogniser = Recogniser(str(ctc), "cpu")
    recogniser.network.lm_head.bias.data[3] = 100
    assert recogniser(noise(35)) == "A A"


def test_a_song_without_lyrics_is_not_judged(ctc):
    with pytest.raises(InputError, match="no lyrics"):
        JUDGES["lyrics"](str(ctc), "cpu", None)(noise(1), Song("a", None, lyrics="[Instrumental]"))


def test_a_checkpoint_that_is_not_a_whole_recogniser_is_refused(ctc, tmp_path):
    folder = shutil.copytree(ctc, tmp_path / "model")
    tensors = {name: tensor for name, tensor in load_file(ctc / "model.safetensors").items() if "lm_head" not in name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"lacks 2 .* lm_head"):
        Recogniser(str(folder))
    (folder / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(InputError, match="bert model, not a speech recogniser"):
        Recogniser(str(folder))
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"no model\.safetensors"):
        Recogniser(str(folder))


def test_a_cut_falls_in_the_pause():
    audio = noise(1, 1000)
    audio[500:520] = 0
    assert [len(piece) for piece in cut_at_pauses(audio, 600, 20)] == [510, 490]


@given(st.integers(1, 2000), st.integers(30, 500))
def test_the_pieces_are_the_audio_and_none_is_too_long(samples, limit):
    pieces = list(cut_at_pauses(noise(1, samples), limit, 5))
    assert np.array_equal(np.concatenate(pieces), noise(1, samples))
    assert all(0 < len(piece) <= limit for piece in pieces)


SUNG = """[Verse]
The morning train is leaving and the windows catch the sun.
I packed my coat and letters when the harvest work was done.
My brother keeps the garden and my sister keeps the key.
There is nothing in this valley that is waiting here for me.

[Chorus]
Carry me over the river, carry me over the hill.
When all the lamps are burning I will be travelling still.
For 25 long winters I have listened to the rain.
Now every road is open and I won't come back again.

[Bridge]
The city has a thousand doors and one of them is mine.
I will paint it blue and yellow and the neighbours will be kind.
And if you ever miss me you can find me by the sea.
Bring some bread and apples and sit down to drink some tea.
"""
OTHER = """Turn the music louder till the ceiling starts to shake. Nobody is sleeping, every stranger is awake.
Diamonds on the pavement, neon running through my veins. Dance until tomorrow, throw away your rusty chains.
Hands up, baby, jump around, we own the night, you know. Faster than a rocket, brighter than a falling snow.
Call your friends and tell them that the party never ends. Money comes and money goes, it all just depends.
Midnight is a promise, and the rhythm is a fire. Push the speakers harder, take the feeling even higher.
One more song before we go, just one more crazy spin. Lose yourself completely, let the wild parade begin."""
LISTEN = """
import json, sys
import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig
from yue2_base.audio import resample_mono
from yue2_eval.judges import JUDGES
from yue2_eval.songs import Song

model, lyrics = sys.argv[1:]
name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (name, name + ".json")))
text = " ".join(line for line in lyrics.splitlines() if not line.startswith("["))
speech = [chunk.audio_float_array for chunk in voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))]
audio = np.concatenate(list(resample_mono(speech, voice.config.sample_rate, 16_000)))
scores = JUDGES["lyrics"](model, "cpu", None)(audio, Song("spoken", None, lyrics=lyrics))
print(json.dumps(scores | {"seconds": len(audio) / 16_000}))
"""


@pytest.mark.slow
@pytest.mark.parametrize("model", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_real_weights_tell_spoken_lyrics_from_others(model):
    scores = online(LISTEN, model, SUNG)
    other = phoneme_error_rate(OTHER, scores["transcript"])
    print(scores, other)
    assert scores["seconds"] > 35  # More than the model hears at once.
    assert scores["per"] < 0.15
    assert other > 0.6
    assert scores["recogniser"] == model
