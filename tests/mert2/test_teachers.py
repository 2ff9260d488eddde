"""What `mert2 prepare` stores: the teachers' features, the spectra and the lyrics."""

import json
from contextlib import suppress
from dataclasses import asdict

import numpy as np
import pytest
import torch

from mert2.training import spectra
from mert2.training.prepare import prepare, spelled
from mert2.training.teachers import load_teacher
from tests.manual import command
from tests.support import assert_refused, assert_within, run
from yue2_base import InputError
from yue2_base.audio import resample_mono, write_audio
from yue2_base.training.shards import Shards

CPU = torch.device("cpu")
ENCODER = {"d_model": 16, "encoder_layers": 3, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def tone(seconds, hertz=440):
    return (
        0.5
        * torch.sin(2 * torch.pi * hertz * torch.arange(round(seconds * 24_000), dtype=torch.float64) / 24_000).float()
    )


def write(path, audio):
    write_audio(path, audio.expand(2, -1).numpy(), 24_000)


@pytest.mark.parametrize(
    ("lyrics", "sung"),
    [
        ("[Verse 1]\nDon’t  STOP,\nnow!\n\n[Chorus]\n", "dont stop now"),
        ("[00:12.30]cafe\u0301 au-lait", "café au lait"),
        ("【副歌】\n你好，世界。", "你好 世界"),
        ("[Instrumental]", ""),
    ],
)
def test_only_what_is_sung_is_spelled(lyrics, sung):
    assert bytes(spelled(lyrics).tolist()).decode() == sung


@pytest.mark.slow
def test_spectra_keep_pitch_and_time_across_blocks_and_under_autocast():
    waveform = torch.zeros(520 * 960 + 500)
    waveform[495 * 960 : 506 * 960] = tone(11 / 25)
    with torch.autocast("cpu", torch.bfloat16):
        mel, cqt, chroma = (view(waveform) for view in (spectra.mel, spectra.cqt, spectra.chroma))
    assert [view.shape for view in (mel, cqt, chroma)] == [(520, 128), (520, 84), (520, 12)]
    assert_within(mel, spectra.mel(waveform), 0)
    assert (cqt[500].argmax(), chroma[500].argmax(), chroma[100].max()) == (69 - 24, 9, 0)
    for loudness in (mel.amax(1), cqt[:, 45]):
        assert_within(loudness[494:500], loudness[501:507].flip(0), 0.2)


@pytest.mark.slow
def test_qwen2_audios_teacher_is_what_its_language_model_hears(tmp_path):
    import transformers as hf

    torch.manual_seed(0)
    text = {"model_type": "qwen2", "num_key_value_heads": 1, "vocab_size": 8, **SMALL}
    config = hf.Qwen2AudioConfig(
        audio_config=ENCODER | {"initializer_range": 0.3}, text_config=text, audio_token_index=7
    )
    network, extractor = hf.Qwen2AudioForConditionalGeneration(config).eval(), hf.WhisperFeatureExtractor(128)
    network.save_pretrained(tmp_path, max_shard_size="20KB")
    extractor.save_pretrained(tmp_path)
    waveform, heard = tone(4) * torch.linspace(0, 1, 96_000), []
    samples = np.concatenate(list(resample_mono([waveform.numpy()], 24_000, 16_000)))
    mel = extractor(samples, sampling_rate=16_000, return_attention_mask=True, return_tensors="pt")
    network.model.audio_tower.register_forward_hook(lambda _, inputs, output: heard.append(output.last_hidden_state))
    with torch.no_grad():
        network(torch.full((1, 100), 7), mel.input_features, torch.ones(1, 100, dtype=torch.long), mel.attention_mask)
        assert_within(load_teacher(f"{tmp_path}:3", CPU)(waveform), heard[0][0, :100], 1e-4)
        assert not torch.allclose(load_teacher(f"{tmp_path}:2", CPU)(waveform), heard[0][0, :100], atol=1e-3)
    with pytest.raises(InputError, match="layers 1 to 3, not 4"):
        load_teacher(f"{tmp_path}:4", CPU)


@pytest.mark.slow
def test_muqs_teacher_is_the_input_of_its_next_layer(tmp_path):
    muq = pytest.importorskip("muq")
    import transformers as hf

    conformer = hf.Wav2Vec2ConformerConfig(position_embeddings_type="rotary", **SMALL).to_dict()
    conformer = {name: value for name, value in conformer.items() if not isinstance(value, dict)}
    statistics = {"melspec_2048_mean": 6.8, "melspec_2048_std": 18.4}
    config = muq.MuQConfig(conv_dim=4, encoder_dim=16, encoder_depth=8, stat=statistics, w2v2_config=conformer)
    network, seen = muq.MuQ(config).eval(), []
    for weight in network.model.conformer.parameters():
        torch.nn.init.normal_(weight, mean=weight.mean().item(), std=0.3)
    network.save_pretrained(tmp_path, config=asdict(config))
    network.model.conformer.config._attn_implementation = "eager"
    network.model.conformer.layers[7].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        with suppress(KeyError):  # With transformers 5, once the layers have run.
            network(tone(2)[None])
        assert_within(load_teacher(f"{tmp_path}:7", CPU)(tone(2)), seen[0][0], 1e-5)


HEAR = """
import json, sys
from mert2.training.prepare import prepare
print(json.dumps(prepare(*sys.argv[1:3], ["openai/whisper-tiny:2", "facebook/wav2vec2-base-960h:2"], device="cpu")))
"""


@pytest.mark.slow
def test_real_whisper_and_wav2vec2_hear_a_change_in_the_same_frame(tmp_path):
    from tests.yue2_eval.speech_models import online

    noise = torch.randn(240_300, generator=torch.Generator().manual_seed(0)) / 10
    write(tmp_path / "in/long.wav", torch.cat([tone(22), noise]))  # Two pieces, and the change lies in the second.
    assert online(HEAR, tmp_path / "in", tmp_path / "out")["prepared"] == 1
    songs = Shards.open(tmp_path / "out")
    assert songs.settings["widths"] == [384, 768]
    assert songs[0].shapes["views"] == [800, 384 + 768]
    for view in songs[0].read("views", 450, 650).float().split([384, 768], dim=1):
        is_noise = (view - view[:80].mean(0)).norm(dim=1) > (view - view[120:].mean(0)).norm(dim=1)
        assert abs(450 + (~is_noise).sum() - 22 * 25) <= 2


@pytest.mark.slow
def test_the_command_stores_good_songs_and_lists_the_others(tmp_path):
    write(tmp_path / "in/sung.wav", tone(2))
    write(tmp_path / "in/short.wav", tone(0.5))
    write(tmp_path / "in/loud.wav", tone(2) * 1e30)
    (tmp_path / "in/Sung.Lyrics.TXT").write_text("[Verse]\r\nLà, là\r\n", encoding="utf-16")
    (tmp_path / "in/broken.mp3").write_text("not audio")
    result = command("mert2 prepare in --output out --teacher cqt --teacher mel", tmp_path)
    assert set(json.loads(result.stdout)["skipped"]) == {"broken.mp3", "loud.wav", "short.wav"}
    (song,) = Shards.open(tmp_path / "out")
    assert song.shapes == {"audio": [48_000], "mel": [50, 128], "chroma": [50, 12], "views": [50, 212], "lyrics": [7]}
    assert_within(song.read("audio"), tone(2), 0)
    assert_refused(run("mert2", "prepare", "in", "--output", "out", "--teacher", "mel", "--targets", "x"), "--teacher")
    assert_refused(command("mert2 prepare in --output other --offline", tmp_path), "MuQ", "offline, and not in")


def test_an_unusable_teacher_is_refused_before_any_song_is_read(mert2_dir, tmp_path):
    (tmp_path / "song.wav").touch()
    with pytest.raises(InputError, match="'mert2' model, not one of muq"):
        prepare(tmp_path, tmp_path / "out", [str(mert2_dir)], device="cpu")
    with pytest.raises(InputError, match="cqt, mel"):
        prepare(tmp_path, tmp_path / "out", ["chroma"], device="cpu")
