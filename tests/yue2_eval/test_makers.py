"""The judges that call their makers' packages, against those packages. Each test needs its judge's extra."""

import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub.constants import HF_HUB_CACHE
from torch.nn import functional as F

from tests.yue2_eval.speech_models import byte_tokenizer, noise, online
from tests.yue2_eval.test_judges import released_head
from yue2_base import InputError
from yue2_base.files import write_json
from yue2_eval.judges import JUDGES, require
from yue2_eval.judges.conformer import adapt
from yue2_eval.judges.quality import MUQ
from yue2_eval.songs import Song

pytestmark = pytest.mark.slow

RATE = 24_000
SONG = Song("a", None, style="rock", style_target="[Genre] jazz")
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def music(seconds, rate=RATE):
    """Something else in every ten seconds."""
    time = np.arange(round(seconds * rate)) / rate
    return (np.sin(2 * np.pi * 20 * time**2) / 3 + noise(seconds, rate) / (1 + time) ** 2).astype(np.float32)


def judged(name, audio, model=None, song=SONG):
    kind = require(name, model)
    return kind(model or kind.default_model, "cpu", None)(audio, song)


@pytest.fixture
def cached():
    """Gives the folder in which the Hub's client will find a repo offline."""
    repos = []

    def folder(repo):
        repos.append(Path(HF_HUB_CACHE, "models--" + repo.replace("/", "--")))
        (repos[-1] / "refs").mkdir(parents=True)
        (repos[-1] / "refs/main").write_text("1" * 40)
        (snapshot := repos[-1] / "snapshots" / ("1" * 40)).mkdir(parents=True)
        return snapshot

    yield folder
    for repo in repos:
        shutil.rmtree(repo)


def test_audiobox_agrees_with_its_makers_predictor(cached):
    try:
        from audiobox_aesthetics import infer
    except (ImportError, OSError) as error:  # The predictor, unlike our judge, needs a torchaudio that fits torch.
        pytest.skip(str(error))
    torch.manual_seed(0)
    scales = {axis: {"mean": index + 4, "std": index + 2} for index, axis in enumerate(infer.AXES_NAME)}
    network = infer.AesMultiOutput(target_transform=scales)
    network.save_pretrained(cached("facebook/audiobox-aesthetics"))
    audio = music(13, 16_000)
    (theirs,) = infer.initialize_predictor().forward([{"path": torch.tensor(audio)[None], "sample_rate": 16_000}])
    expected = {"pq": theirs.pop("PQ")} | {f"audiobox_{axis.lower()}": score for axis, score in theirs.items()}
    assert judged("audiobox", audio) == pytest.approx(expected, abs=1e-5)


HEAR = """
import json
import numpy as np
from yue2_eval.judges import JUDGES

time = np.arange(160_000) / 16_000
tune = sum(
    np.sin(2 * np.pi * harmonic * pitch * time) / harmonic**2 * np.exp(-6 * (time - start).clip(0)) * (time > start)
    for start, pitch in zip(np.arange(0, 10, 0.5), [262, 330, 392, 523, 392] * 4)
    for harmonic in range(1, 8)
) / 4
spoilt = (10 * tune).clip(-0.5, 0.5) + np.random.default_rng(0).normal(0, 0.1, len(time))
judge = JUDGES["audiobox"](JUDGES["audiobox"].default_model, "cpu", None)
print(json.dumps([judge(audio.astype(np.float32), None)["pq"] for audio in (tune, spoilt)]))
"""


def test_audioboxs_real_weights_prefer_a_clean_recording(tmp_path):
    pytest.importorskip("audiobox_aesthetics")
    clean, spoilt = online(HEAR, HF_HOME=str(tmp_path))
    assert 1 < spoilt < clean - 1 < 9


@pytest.fixture
def muq(cached):
    package = pytest.importorskip("muq")
    torch.manual_seed(0)
    conformer = transformers.Wav2Vec2ConformerConfig(position_embeddings_type="rotary", **SMALL).to_dict()
    conformer = {name: value for name, value in conformer.items() if not isinstance(value, dict)}
    statistics = {"melspec_2048_mean": 6.8, "melspec_2048_std": 18.4}
    config = package.MuQConfig(conv_dim=4, encoder_dim=16, encoder_depth=8, stat=statistics, w2v2_config=conformer)
    network = package.MuQ(config).eval()
    for weight in network.model.conformer.parameters():
        torch.nn.init.normal_(weight, mean=weight.mean().item(), std=0.3)
    network.save_pretrained(cached(MUQ), config=asdict(config))
    return network


def entry_six(muq, audio):
    """The input of the seventh layer, in transformers' own encoder."""
    seen = []
    muq.model.conformer.config._attn_implementation = "eager"
    muq.model.conformer.layers[6].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    mel = muq.model.normalize(muq.model.preprocessing(torch.tensor(audio)[None], ["melspec_2048"]))["melspec_2048"]
    muq.model.conformer(muq.model.conv(mel))
    return seen[0]


def record_hidden_states(muq):
    """Make transformers' own encoder return the `hidden_states` that muq reads: each layer's input, then the output."""
    encoder, layer_inputs = muq.model.conformer, []
    encoder.config._attn_implementation = "eager"
    encoder.register_forward_pre_hook(lambda *_: layer_inputs.clear())
    for layer in encoder.layers:
        layer.register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0]))
    encoder.register_forward_hook(
        lambda _, inputs, output: {**output, "hidden_states": (*layer_inputs, output.last_hidden_state)}
    )


def test_our_way_through_muq_gives_its_hidden_states(muq):
    audio = music(45)
    record_hidden_states(muq)
    theirs = muq(torch.tensor(audio)[None]).hidden_states
    torch.testing.assert_close(entry_six(muq, audio), theirs[6])
    torch.testing.assert_close(adapt(muq)(torch.tensor(audio)[None]).hidden_states, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "outputs", "musicality"), [("songeval", 5, 1), ("songbench", 7, 2)])
def test_a_head_reads_muqs_sixth_entry(muq, tmp_path, name, outputs, musicality):
    released_head(tmp_path / "head", outputs)
    judge, audio = require(name, str(tmp_path / "head"))(str(tmp_path / "head"), "cpu", None), music(12)
    scores, expected = judge(audio, SONG), judge.head(entry_six(muq, audio))[0].tolist()
    assert list(scores.values()) == pytest.approx([*expected, np.mean(expected)], abs=1e-4)
    assert scores[f"{name}_musicality"] == pytest.approx(expected[musicality], abs=1e-4)
    assert scores[f"{name}_avg"] == pytest.approx(np.mean(expected), abs=1e-4)
    with pytest.raises(InputError, match="shorter than"):
        judge(audio[:500], SONG)


@pytest.fixture
def mulan(muq, cached):
    from muq import MuQMuLan

    text = cached("tiny/xlm-roberta")
    transformers.XLMRobertaModel(transformers.XLMRobertaConfig(vocab_size=263, **SMALL)).save_pretrained(text)
    byte_tokenizer().save_pretrained(text)
    tower = {"dim": 16, "tf_depth": 1, "heads": 2, "dim_head": 8}
    config = {
        "mulan": {"sr": RATE, "clip_secs": 10, "dim_latent": 8},
        "audio_model": {"name": MUQ, "model_dim": 16, "use_layer_idx": -1},
        "text_model": {"name": "tiny/xlm-roberta", "model_dim": None},
        **{"audio_transformer": tower, "text_transformer": tower},
    }
    network = MuQMuLan(config).eval()
    network.save_pretrained(cached(JUDGES["mulan"].default_model), config=config)
    return network


def test_mulan_is_its_makers_similarity(mulan):
    record_hidden_states(mulan.mulan.audio.model)
    expected = mulan.calc_similarity(mulan(wavs=torch.tensor(music(25))[None]), mulan(texts=[SONG.style_target]))
    assert judged("mulan", music(25)) == {"mulan": pytest.approx(expected.item(), abs=1e-5)}


def test_mulan_reads_the_style_if_there_is_no_target(mulan):
    audio = music(3)
    assert judged("mulan", audio) == judged("mulan", audio, song=Song("a", None, style=SONG.style_target))
    assert judged("mulan", audio) != judged("mulan", audio, song=Song("a", None, style=SONG.style))
    for style, cause in {"": "no style", "a" * 511: "at most 510"}.items():
        with pytest.raises(InputError, match=cause):
            judged("mulan", audio, song=Song("a", None, style=style))


def test_a_mulan_whose_towers_would_run_their_own_code_is_refused(tmp_path):
    pytest.importorskip("muq")
    write_json(tmp_path / "config.json", {"audio_model": {"name": "some/other"}, "text_model": {"name": "xlm-roberta"}})
    with pytest.raises(InputError, match="built on some/other"):
        judged("mulan", music(1), str(tmp_path))


def bindings(name, **values):
    return "".join(f"{name}.{key} = {value}\n" for key, value in values.items())


@pytest.fixture
def amclap(cached, tmp_path):
    package = pytest.importorskip("amclap")
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=263, **SMALL)).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "jazz", "rock"]))
    encoder, folder = cached("tiny/omar-rq"), cached(JUDGES["amcaps"].default_model)
    (encoder / "model.ckpt").touch()
    (encoder / "config.gin").write_text(
        bindings("build_module", net="@Conformer", representation="@MelSpectrogram", module="@MaskingModel")
        + bindings("Conformer", embed_dim=16, depth=2, conv_kernel_size=31, mlp_ratio=1, mlp_residual_factor=0.5)
        + bindings("Conformer", num_heads=2, dropout=0.5, input_dropout=0.5, alpha_deepnorm=1, beta_deepnorm=1)
        + bindings("Conformer", use_deepnorm=False, use_rope=True, num_patches=250)
        + bindings("MelSpectrogram", sr=RATE, win_len=512, hop_len=240, power=2, n_mel=96, stretch_factor=1)
        + bindings("MelSpectrogram", freq_mask_param=0, time_mask_param=0, norm="'slaney'", mel_scale="'slaney'")
        + bindings("MelSpectrogram", norm_mean=2, norm_std=1)
        + bindings("MaskingModel", lr=0, weight_decay=0, num_codebooks=1, codebook_size=4, codebook_dim=4)
        + bindings("MaskingModel", mask_seconds=1, mask_prob=0, seed=0, diff_input=False)
    )
    (folder / "config.gin").write_text(
        bindings("def_module", module="@clap")
        + bindings("CLAP", audio_encoder="@OMARRQ", text_encoder="@AllMPNetBaseV2", train_audio_encoder=False)
        + bindings("CLAP", proj_size=8, temp=1, lr=0, weight_decay=0, seed=0)
        + bindings("OMARRQ", model_id="'tiny/omar-rq'", load_weights=False, layers=[0, 1])
        + bindings("AllMPNetBaseV2", model_id=repr(str(tmp_path)))
    )
    torch.save({}, folder / "model.ckpt")
    network = package.get_model(config_file=folder / "config.gin")
    for weight in network.text_encoder.parameters():  # Fine-tuned weights differ from the base model's.
        weight.data += 0.1 * torch.randn_like(weight)
    tensors = {key.replace(".0.model.", ".0.auto_model."): value for key, value in network.state_dict().items()}
    assert "text_encoder.model.0.auto_model.pooler.dense.weight" in tensors
    # The released checkpoints store the audio encoder without its prefix.
    tensors = {key.removeprefix("audio_encoder.model."): value for key, value in tensors.items()}
    torch.save(tensors, folder / "model.ckpt")
    return network, folder


def test_allmusiccaps_is_the_cosine_to_the_mean_of_whole_clips(amclap, capsys):
    def cosine(clips):
        heard, read = network.forward_audio(clips).mean(0), network.forward_text([SONG.style_target])[0]
        return {"amcaps": pytest.approx((heard @ read / heard.norm() / read.norm()).item(), abs=1e-5)}

    (network, folder), audio = amclap, music(25)
    capsys.readouterr()
    clips = F.pad(torch.tensor(audio), (0, 5 * RATE)).view(3, -1)
    scores = judged("amcaps", audio)
    assert scores == cosine(clips[:2])
    assert scores not in (cosine(clips[:1]), cosine(clips))
    assert judged("amcaps", audio[:RATE], str(folder)) == cosine(F.pad(torch.tensor(audio[None, :RATE]), (0, 9 * RATE)))
    assert not capsys.readouterr().out


def test_allmusiccaps_rejects_an_incomplete_text_encoder(amclap):
    _, model_directory = amclap
    tensors = torch.load(model_directory / "model.ckpt")
    del tensors["text_encoder.model.0.auto_model.pooler.dense.weight"]
    torch.save(tensors, model_directory / "model.ckpt")
    with pytest.raises(InputError, match=r"lacks 1 text encoder tensors, such as .*pooler\.dense\.weight"):
        judged("amcaps", music(1))
