import json
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from oobleck_vae import OobleckConfig, OobleckVAE
from oobleck_vae.training import STAGES, fast_snake, weight_norm
from oobleck_vae.training.crops import Crop, Crops, excerpt
from oobleck_vae.training.prepare import prepare
from oobleck_vae.training.settings import Adversary, LossWeights, Schedule
from oobleck_vae.training.task import DISCRIMINATOR, Autoencoding
from tests.manual import command
from tests.support import VAE, command_line
from tests.training import SHARDED, TWO_RANKS, assert_same_weights, finished, weights
from yue2_base import InputError
from yue2_base.audio import write_audio
from yue2_base.training.shards import Shards
from yue2_base.training.stages import flags

STAGE, RATE = STAGES["vae"], 48_000
# The paper's recipe, with all its losses, on a network of 8 numbers for each 20 stereo samples.
TINY = {
    "model.network": {"channels": 8, "c_mults": [2], "strides": [20], "latent_dim": 8},
    "model.crop_frames": 16,
    "model.fft_sizes": [128, 32],
    "model.discriminator": {"from_step": 2, "filters": 2, "fft_sizes": [64]},
    "model.optimisation.learning_rate": 1e-3,
    "model.optimisation.warmup_steps": 2,
    "data.workers": 0,
    "trainer.strategy": "auto",
    "trainer.accelerator": "cpu",
    "trainer.max_steps": 5,
}
BRISK = {"model.optimisation.learning_rate": 1e-2, "model.optimisation.final_learning_rate": 1e-3}


def chords(folder, seeds):
    """Three tones between 200 and 1,000 Hz, each with its own level on either side."""
    folder.mkdir(exist_ok=True)
    for seed in seeds:
        random = np.random.default_rng(seed)
        tones = np.sin(2 * np.pi * random.uniform(200, 1000, (3, 1)) * np.arange(4000) / RATE)
        write_audio(folder / f"{seed}.wav", (random.uniform(0, 0.3, (2, 3)) @ tones).astype(np.float32), RATE)
    return folder


@pytest.fixture(scope="module")
def songs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("songs")
    prepare(chords(folder / "recordings", range(24)), folder / "shards", progress=False)
    return folder / "shards"


def train(songs, output, settings=(), **options):
    return STAGE.train("paper", songs, output, settings=TINY | dict(settings), progress=False, **options)


def line(songs, output, settings, *more):
    start = command_line("oobleck-vae", "train", "vae", "--recipe", "paper", "--data", songs, "--output", output)
    return [*start, *flags(TINY | settings), *more]


def test_the_training_pass_gives_the_inference_result(vae_dir):
    vae, audio = OobleckVAE.from_pretrained(vae_dir), VAE.arrays["audio"][..., : 2 * 1920 - 64]
    task = Autoencoding(Schedule(), OobleckConfig(), LossWeights(), Adversary(None), str(vae_dir), crop_frames=2)
    noise = torch.randn(1, 64, 2, generator=torch.Generator().manual_seed(1))
    expected = vae.decode(vae.encode(audio, sample=True, generator=torch.Generator().manual_seed(1)))
    assert_close(task.vae(audio, noise)[0], expected, atol=VAE.facts["atol"], rtol=0)
    assert_close(task(Crop(audio, noise))["waveform_l1"], F.l1_loss(expected, audio))
    assert_close(weight_norm.folded(vae.config, task.average.state_dict()).state_dict(), vae.state_dict())


@pytest.mark.parametrize("samples", [48, 51])
def test_snakes_gradient_by_hand_is_autograds(samples):
    torch.manual_seed(0)
    encoder = OobleckVAE(OobleckConfig(channels=4, c_mults=(3,), strides=(3,))).encoder.double()
    for name, weight in encoder.named_parameters():
        weight.data += 0.5 * torch.randn_like(weight) * name.endswith(("alpha", "beta"))
    audio = torch.randn(2, 2, 1, samples, dtype=torch.float64)
    expected = torch.autograd.grad(encoder(audio).square().sum(), encoder.parameters())
    fast_snake.speed_up(encoder)
    assert_close(torch.autograd.grad(encoder(audio).square().sum(), encoder.parameters()), expected)


def test_a_filter_of_zeros_survives_weight_normalisation():
    vae = OobleckVAE(OobleckConfig(channels=2, c_mults=(1,), strides=(2,)))
    vae.encoder.layers[0].weight.data[0] = 0
    expected = vae.encoder.layers[0].weight.clone()
    assert_close(weight_norm.normalised(vae).encoder.layers[0].weight, expected)


def test_the_default_schedule_is_stable_audios():
    schedule = Schedule(decay_steps=200_000)
    rates = [schedule.rate(step, 10**6) for step in (0, 999, 600_000)]
    assert rates == pytest.approx([1.5e-7, 9.461e-5, 7.5e-5], rel=1e-4)
    assert [schedule.average_decay(step) for step in (0, 15, 10**6)] == [0, 7 / 8, 0.9999]


def test_crops_are_pieces_of_the_recording_with_silence_after_a_short_one(tmp_path):
    ramp = np.arange(20_000, dtype=np.float32) / 2**15 * np.float32([[1], [-1]])
    for name, audio in {"long": ramp, "loud and short": np.float32([[2, -1], [-2, 0]])}.items():
        write_audio(tmp_path / f"{name}.wav", audio, RATE)
    prepare(tmp_path, tmp_path / "shards", progress=False)
    long, short = songs = Shards.open(tmp_path / "shards")
    for aligned in (True, False):
        crops = Crops(songs, OobleckConfig(), 2, aligned)
        made = [crops.make(long, np.random.default_rng(seed)).audio for seed in range(60)]
        starts = [int(audio[0, 0] * 2**15) for audio in made]
        assert all(np.array_equal(audio, ramp[:, start:][:, :3776]) for audio, start in zip(made, starts, strict=True))
        assert (set(starts) == set(range(0, 20_000 - 3776, 1920))) == aligned
    padded = crops.make(short, np.random.default_rng(0)).audio
    assert_close(padded, F.pad(torch.tensor([[1, -0.5], [-1, 0]]), (0, 3774)), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_tiny_vae_learns_to_give_back_chords_that_it_never_heard(songs, tmp_path):
    settings = {"trainer.max_steps": 300, "data.batch_size": 8, "model.discriminator.from_step": 280}
    settings |= {"model.loss_weights.waveform_l2": 3000} | BRISK
    unheard = chords(tmp_path / "unheard", range(100, 104))
    result = train(songs, tmp_path / "run", settings, held_out=unheard)
    audio = torch.stack([excerpt(song, 0, 4000) for song in Shards.open(tmp_path / "run/data/held_out")])
    vae = OobleckVAE.from_pretrained(result["model"])
    mono, decoded = audio.mean(1), vae.decode(vae.encode(audio)).mean(1)
    assert 10 * torch.log10(mono.square().sum() / (decoded - mono).square().sum()) > 15  # About 24 dB.
    tags = EventAccumulator(str(tmp_path / "run/logs")).Reload().Tags()
    assert {"100.wav/original", "100.wav/reconstruction"} <= set(tags["audio"])
    assert {"held_out/left_right", "held_out/feature_matching", "hinge", "kl"} <= set(tags["scalars"])


@pytest.mark.slow
def test_the_papers_losses_alone_teach_the_spectrum(songs, tmp_path):
    options = {"held_out": chords(tmp_path / "unheard", range(100, 108))}
    before, after = (train(songs, tmp_path / str(n), BRISK | {"trainer.max_steps": n}, **options) for n in (1, 80))
    assert after["held_out/left_right"] < 0.7 * before["held_out/left_right"]


def last_checkpoint(run):
    return torch.load(next(run.glob("checkpoints/*.ckpt")), weights_only=True)


@pytest.mark.slow
def test_the_export_is_the_average_and_the_discriminator_waits_for_its_step(songs, tmp_path):
    states, settings = [], {"model.optimisation.ema_decay": 0.25}
    for steps in (1, 2, 3):
        train(songs, tmp_path, settings | {"trainer.max_steps": steps}, resume=True)
        states.append(last_checkpoint(tmp_path)["state_dict"])
    first, second, third = (state["vae.decoder.layers.0.bias"] for state in states)
    assert_close(weights(tmp_path)["decoder.layers.0.bias"], first / 16 + second * 3 / 16 + third * 3 / 4)
    first, second, third = (state["discriminator.scales.0.layers.0.bias"] for state in states)
    assert torch.equal(first, second)
    # Adam's first step is as long as its rate: twice the autoencoder's, and half-way through its own warm-up.
    assert (third - second).abs().tolist() == pytest.approx([1e-3, 1e-3], rel=0.02)


@pytest.mark.slow
def test_a_frozen_encoder_keeps_its_latents_while_both_other_networks_go_on(songs, tmp_path):
    train(songs, tmp_path / "first")
    settings = {"model.freeze_encoder": True, "model.discriminator.from_step": 9, "seed_everything": 1}
    train(songs, tmp_path / "then", settings, start=tmp_path / "first/model")
    first, then = (OobleckVAE.from_pretrained(tmp_path / name / "model") for name in ("first", "then"))
    assert_close(first.encoder.state_dict(), then.encoder.state_dict(), atol=1e-6, rtol=0)
    assert (first.decoder.layers[0].bias - then.decoder.layers[0].bias).abs().max() > 1e-3
    assert_same_weights(tmp_path / "first", tmp_path / "then", name=DISCRIMINATOR)
    with pytest.raises(InputError, match=r"does not fit model\.discriminator"):
        train(songs, tmp_path / "wider", {"model.discriminator.filters": 3}, start=tmp_path / "first/model")


@pytest.mark.slow
def test_a_run_that_is_stopped_and_resumed_ends_in_the_same_state(songs, tmp_path):
    for name, steps in [("cut", 4), ("cut", 8), ("whole", 8)]:
        train(songs, tmp_path / name, {"trainer.max_steps": steps}, resume=True)
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")
    cut, whole = last_checkpoint(tmp_path / "cut"), last_checkpoint(tmp_path / "whole")
    assert_close(cut["state_dict"], whole["state_dict"], atol=0, rtol=0)
    moments = [checkpoint["optimizer_states"][0]["state"] for checkpoint in (cut, whole)]
    assert_close(*moments, atol=0, rtol=0)
    assert {int(state["step"]) for state in moments[0].values()} == {8, 6}


# In float32 the spectral loss magnifies rounding: the order of a sum alone can move a weight by 3e-4. FSDP has no
# float64, so there that loss is computed and compared, but the waveform's moves the weights.
WAVEFORM_LEADS = {"model.loss_weights": {"waveform_l2": 1000, "sum_difference": 1e-6, "left_right": 1e-6}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "settings", "tolerances"),
    [(TWO_RANKS, {"trainer.precision": "64-true"}, (1e-8, 1e-8)), (SHARDED, WAVEFORM_LEADS, (4e-6, 4e-5))],
    ids=["ddp", "fsdp"],
)
def test_two_ranks_match_one_with_the_doubled_batch(songs, tmp_path, ranks, settings, tolerances):
    settings = settings | {"trainer.gradient_clip_val": 1.0, "save_every": 3}
    alone = train(songs, tmp_path / "one", settings, held_out=songs)
    settings |= ranks | {"data.batch_size": 2, "model.optimisation.activation_checkpointing": True}
    if ranks is SHARDED:  # It also resumes from a sharded checkpoint.
        finished(line(songs, tmp_path / "two", settings | {"trainer.max_steps": 3}))
    together = finished(line(songs, tmp_path / "two", settings, "--held-out", songs, "--resume"))
    for name, tolerance in zip(("model.safetensors", DISCRIMINATOR), tolerances, strict=True):  # They move by 4e-3.
        assert_same_weights(tmp_path / "one", tmp_path / "two", tolerance, name)
    for measure in ("held_out/loss", "held_out/left_right"):
        assert together[measure] == pytest.approx(alone[measure], rel=1e-3)


@pytest.mark.slow
def test_the_papers_recipe_builds_the_released_network(songs, tmp_path):
    with torch.device("meta"):
        task = STAGE.build("paper", songs, tmp_path, settings={"trainer.accelerator": "cpu"}).model
    assert task.config == OobleckConfig()
    assert sum(weight.numel() for weight in task.vae.parameters()) == 66_241_664 + 66_374_466
    assert [scale.fft_size for scale in task.discriminator.scales] == [2048, 1024, 512, 256, 128]


@pytest.mark.slow
def test_the_command_prepares_past_a_bad_file_and_nano_trains_without_av(tmp_path, monkeypatch):
    (chords(tmp_path / "recordings", [0]) / "bad.mp3").write_text("not audio")
    report = json.loads(command("oobleck-vae prepare recordings --output shards", tmp_path).stdout)
    assert (report["prepared"], list(report["skipped"])) == (1, ["bad.mp3"])
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "yue2_base.audio")
    settings = {"trainer.max_steps": 1, "data.batch_size": 1, "model.filter_bank_crops": 2}
    result = STAGE.train("nano", tmp_path / "shards", tmp_path / "run", settings=settings)
    assert OobleckVAE.from_pretrained(result["model"]).config.hop == 1920


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model.freeze_encoder": True}, "--start"),
        ({"model.crop_frames": 4}, "80 samples"),
        ({"model.network.strides": [2, 2]}, "as many c_mults"),
        ({"model.network.channels": 0}, "at least 1"),
        ({"model.network.sample_rate": 44_100}, "48000 Hz"),
        ({"model.loss_weights.kl": -1}, "negative"),
        ({"model.optimisation.ema_decay": 1}, "ema_decay"),
        ({"model.discriminator.filters": 0}, "filters"),
        ({"model.optimisation.muon": True}, "linear layers"),
        ({"trainer.precision": "bf16-true"}, "16 bits"),
    ],
)
def test_bad_settings_are_refused_by_name(songs, tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        train(songs, tmp_path, settings)
    assert not (tmp_path / "model").exists()
