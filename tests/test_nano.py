"""The shipped family. `benchmarks/nano.py` takes the same measures on more tunes."""

import json
from random import Random
from statistics import fmean

import pytest

from mert2 import MERT2, load_tokenizer
from oobleck_vae import OobleckVAE
from sheetsage2 import SheetSage2
from tests.support import ROOT
from yue2 import GenerationConfig, ScoreControls, SongRequest, YuE2Pipeline
from yue2.lyrics import remove_words
from yue2.training import STAGES
from yue2.training.preparation import prepare
from yue2.training.synthetic import band, tunes
from yue2_base import InputError
from yue2_base.audio import write_audio
from yue2_eval.agreement import measures
from yue2_eval.pitch import PitchTracker
from yue2_score import Score

HELD_OUT = [tunes.compose(Random(f"0 {number}")) for number in range(1, 400, 20)]
SUNG = [score for score in HELD_OUT if score.vocal and not score.instrumental][:4]


@pytest.fixture(scope="module")
def nano():
    return YuE2Pipeline.from_pretrained("nano", progress=False)


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    path = tmp_path_factory.mktemp("music") / "tune.flac"
    write_audio(path, band.perform(SUNG[0], "pop"), 48_000)
    return path


def pitches(song, folder):
    song.save(folder / "song.wav")
    return PitchTracker()(folder / "song.wav")


def test_the_family_is_small_and_each_member_has_a_card():
    weights = list(ROOT.glob("packages/*/src/*/nano/**/model.safetensors"))
    assert len(weights) == 5
    assert sum(file.stat().st_size for path in weights for file in path.parent.iterdir()) <= 22e6
    assert all("## Limits" in path.with_name("README.md").read_text("utf-8") for path in weights)


def test_nano_brings_its_own_vae_and_penalty_unless_the_user_chooses(nano):
    assert nano.vae_dir == OobleckVAE.nano
    assert nano._models.model_config.vae_sha256 == nano.weights["vae"]["files"]["model.safetensors"]["sha256"]
    request, some = SongRequest("", ""), GenerationConfig(semantic={"max_tokens": 300}).semantic
    used = [nano.effective_config(request, None, chosen) for chosen in (None, some, {"repetition_penalty": 1.2})]
    assert [each["generation"]["semantic"]["repetition_penalty"] for each in used] == [1, 1, 1.2]


def test_nano_says_that_it_sings_no_words_and_keeps_the_sections(nano, caplog):
    abc = SUNG[0].to_abc()
    tagged = nano.plan("pop", "[Verse]\n\n[Chorus]\n", abc=abc)
    assert not caplog.text
    assert nano.plan("pop", "[verse 1]\nCarry me down\n[ Chorus ]\nto the sea", abc=abc).prefix == tagged.prefix
    assert "sings no words" in caplog.text
    caplog.clear()
    nano.plan("pop", "la la", abc=abc, bpm=125)
    assert caplog.text.count("sings no words") == 1
    assert remove_words("la [Pre-Chorus] la []") == "[Pre-Chorus]\n"


def test_nano_fits_a_length_without_leaving_its_tempos_and_warns_of_any_other(nano, caplog):
    abc = next(score for score in SUNG if score.meters[0] == (4, 4)).with_tempo(75).to_abc()
    fitted = Score.from_abc(nano.plan("pop", "", abc=abc, seconds=14).abc)
    assert (fitted.tempo, len(fitted.meters), caplog.text) == (75, 4, "")
    nano.plan("pop", "", abc=abc, bpm=100)
    assert "only at 75 or 125 BPM, but the score has 100" in caplog.text
    controls, slow = ScoreControls(seconds=11), Score.from_abc(abc)  # Three bars give 9.6 s, and four 12.8.
    assert "Q:1/4=125" in controls.apply_to_request(SongRequest("pop", ""), slow, tunes.TEMPOS).abc
    with pytest.raises(InputError, match="cannot last 11 s"):
        nano.plan("pop", "", abc=abc, seconds=11)


@pytest.mark.slow
def test_nano_plays_the_score_that_it_is_given(nano, tmp_path):
    requests = [SongRequest(style, "", abc=score.to_abc()) for score, style in zip(SUNG, band.STYLES, strict=True)]
    songs = nano.batch(requests, semantic_sampling={"max_tokens": 1000})
    heard = [pitches(song, tmp_path) for song in songs]
    own, mismatched = (
        fmean(measures.evaluate(score, each)["melody"] for score, each in zip(SUNG, order, strict=True))
        for order in (heard, heard[::-1])
    )
    assert own >= 0.8
    assert mismatched <= 0.35
    assert [len(song.audio) / 48_000 for song in songs] == pytest.approx([score.seconds for score in SUNG], rel=0.1)


@pytest.mark.slow
def test_nano_ends_with_its_score_though_that_is_no_whole_number_of_phrases(nano):
    plans = [nano.plan("pop", "", abc=SUNG[0].to_abc(), seconds=seconds) for seconds in (9.6, 13.4, 17)]
    scores = [Score.from_abc(plan.abc) for plan in plans]
    assert sum(len(score.meters) % tunes.PHRASE_BARS > 0 for score in scores) >= 2
    frames = [len(nano.generate_semantic(plan, sampling={"max_tokens": 600}).tokens) for plan in plans]
    assert frames == pytest.approx([25 * score.seconds for score in scores], abs=12)


@pytest.mark.slow
def test_a_stream_keeps_to_the_score_though_it_is_longer_than_a_window(nano, tmp_path):
    longest = max(SUNG, key=lambda score: score.seconds)
    blocks = nano.stream("pop", "", abc=longest.to_abc(), semantic_sampling={"max_tokens": 1000})
    write_audio(tmp_path / "stream.wav", (block.T for block in blocks), 48_000)
    assert measures.evaluate(longest, PitchTracker()(tmp_path / "stream.wav"))["melody"] >= 0.7


@pytest.mark.slow
def test_nano_hears_a_render_and_covers_it_without_a_download(nano, render, tmp_path):
    heard = SheetSage2.from_pretrained("nano").transcribe(render).score
    assert [note[:3] for note in heard.vocal] == [note[:3] for note in SUNG[0].vocal]
    frames = round(25 * SUNG[0].seconds)
    assert len(load_tokenizer("nano").tokenize(render)) == frames
    assert [len(features) for features in MERT2.from_pretrained("nano").embed(render).values()] == [frames]
    cover = nano.cover(render, "dance", semantic_sampling={"max_tokens": 1000})
    assert measures.evaluate(SUNG[0], pitches(cover, tmp_path))["melody"] >= 0.7


@pytest.mark.slow
def test_nano_is_fine_tuned_only_on_its_own_latents_and_keeps_its_vae(render, vae_dir, tmp_path):
    for name, vae in {"own": "nano", "other": vae_dir}.items():
        prepare(with_lyrics(render, tmp_path), tmp_path / name, vae=vae, tokenizer="nano", transcriber="nano")
    settings = {"trainer.max_steps": 1, "trainer.logger": False}
    with pytest.raises(InputError, match="use --vae nano"):
        STAGES["lora"].train("nano", tmp_path / "other", tmp_path / "run", start="nano", settings=settings)
    tuned = STAGES["lora"].train("nano", tmp_path / "own", tmp_path / "run", start="nano", settings=settings)
    assert YuE2Pipeline.from_pretrained(tuned["model"]).vae_dir == OobleckVAE.nano


def with_lyrics(recording, folder):
    (folder / "songs.jsonl").write_text(json.dumps({"audio": str(recording), "style": "pop", "lyrics": "[Verse]"}))
    return folder / "songs.jsonl"
