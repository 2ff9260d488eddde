import json
import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mert2 import MERT2, MERT2Config
from sheetsage2 import Labels, SheetSage2, SheetSage2Config
from sheetsage2.events import Event, Onset, decode, encode
from sheetsage2.notices import Notices
from sheetsage2.training import STAGES
from sheetsage2.training.alignment import token_frames
from sheetsage2.training.augmentation import Augmentation
from sheetsage2.training.frame_facts import CLASSES, frame_facts
from sheetsage2.training.prepare import RATE, SETTINGS, labels_of, prepare
from sheetsage2.training.transcriber import ATTENTION
from sheetsage2.training.windows import Windows
from sheetsage2.vocabulary import CHORDS
from sheetsage2.window_decoder import WindowDecoder
from tests.engine.support import compute_forced_logits
from tests.support import command_line, run
from tests.training import SHARDED, TWO_RANKS, assert_same_weights, finished, kill_after_a_checkpoint, weights
from yue2_base import InputError
from yue2_base.audio import write_audio
from yue2_base.inference.decoder import OutputHead
from yue2_base.inference.engine import create_model_runner
from yue2_base.training import shards
from yue2_base.training.shards import Shards
from yue2_base.training.sources import Source
from yue2_base.training.stages import flags
from yue2_score import Score

STAGE = STAGES["transcriber"]
SCORES = {
    "rise": Score.from_abc('X:1\nM:2/4\nL:1/8\nQ:1/4=125\nK:C\nP:Verse\n"C"CEG2|"G7"B2d2|'),
    "fall": Score.from_abc('X:1\nM:3/4\nL:1/8\nQ:1/4=100\nK:F#m\nP:Chorus\n"F#m"f3c"D"A2|'),
}
SIZES = {"hidden_size": 48, "intermediate_size": 64, "decoder_layers": 2, "input_audio_length": 4.0, "time_hz": 25}
TINY = {
    "model.sizes": SIZES | {"num_attention_heads": 2, "max_output_seq_len": 64},
    "model.adapters": {"rank": 2, "alpha": 4.0},
    "model.optimisation.warmup_steps": 0,
    "model.optimisation.learning_rate": 1e-3,
    "data.batch_size": 4,
    "trainer.precision": "32-true",
    "trainer.max_steps": 3,
}


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"subsampling_channels": (32, 32, 32), "subsampling_depths": (1, 1, 1), "num_mel_bins": 32}
    model = MERT2(MERT2Config(32, 48, 2, 2, 7, n_fft=512, win_length=512, **sizes))
    model.log_mel.mean.fill_(-20)
    model.log_mel.std.fill_(30)
    model.save_pretrained(folder := tmp_path_factory.mktemp("backbone"))
    return folder


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    for name, score in SCORES.items():
        score.save(folder / f"{name}.abc")
        time, audio = np.arange(round(score.seconds * RATE)) / RATE, 0
        for start, end, pitch, _ in Labels.from_score(score).vocal:
            audio += np.sin(2 * np.pi * 440 * 2 ** ((pitch - 69) / 12) * time) * (start <= time) * (time < end) / 2
        write_audio(folder / f"{name}.flac", np.stack([audio, audio]).astype(np.float32), RATE)
    return folder


@pytest.fixture(scope="module")
def data(recordings, tmp_path_factory):
    prepare(recordings, folder := tmp_path_factory.mktemp("prepared"), progress=False)
    return folder


@pytest.fixture
def train(backbone, data, tmp_path):
    def train(name, settings, start=backbone, **options):
        return STAGE.train(
            "nano", data, tmp_path / name, start=start, settings=TINY | settings, progress=False, **options
        )

    return train


@pytest.fixture
def line(backbone, data, tmp_path):
    def line(name, settings):
        places = "--data", data, "--start", backbone, "--output", tmp_path / name
        return command_line("sheetsage2", "train", "transcriber", "--recipe", "nano", *places, *flags(TINY | settings))

    return line


def stored(folder, seconds, labels):
    """A prepared song whose samples tell their own time."""
    fields = {name: torch.from_numpy(array) for name, array in labels.arrays().items()}
    fields["audio"] = torch.arange(seconds * RATE) / RATE
    shards.prepare([Source("song", folder)], folder, SETTINGS, lambda _: fields, progress=False)
    return Shards.open(folder)


def test_prepare_finds_tables_and_scores_and_lists_what_it_skips(recordings, tmp_path):
    folder, labels = shutil.copytree(recordings, tmp_path / "in"), Labels.from_score(SCORES["rise"])
    for name in ("beside", "apart", "bare"):
        shutil.copy(folder / "rise.flac", folder / f"{name}.flac")
    Labels(chords=labels.chords[:1]).save(folder / "beside")
    SCORES["rise"].save(folder / "beside.abc")
    Labels(beats=labels.beats).save(tmp_path / "labels" / "apart")
    (folder / "fall.flac").write_text("no audio")
    report = prepare(folder, tmp_path / "out", tmp_path / "labels", progress=False)
    assert [*report["skipped"]] == ["bare.flac", "fall.flac"]
    assert "no annotations" in report["skipped"]["bare.flac"]
    songs = Shards.open(tmp_path / "out")
    assert [*map(labels_of, songs)] == [Labels(beats=labels.beats), Labels(chords=labels.chords[:1]), labels]
    assert songs[0].read("audio").abs().max() == pytest.approx(0.5, abs=1e-3)

    Labels(beats=[0, 1]).save(tmp_path / "labels" / "apart")
    assert prepare(folder, tmp_path / "out", tmp_path / "labels", progress=False)["prepared"] == 1
    assert labels_of(Shards.open(tmp_path / "out")[0]).beats == [0, 1]


def test_a_windows_tokens_are_those_of_its_own_audio(tmp_path):
    beats = [5.1 + 0.4 * beat for beat in range(20)]  # Some windows would hold none.
    config = SheetSage2Config(input_audio_length=4.0)
    windows, starts = Windows(stored(tmp_path, 14, Labels(beats)), config), set()
    for seed in range(30):
        audio, tokens, frames, _ = windows.make(windows.songs[0], np.random.default_rng(seed))
        start, times = audio[0].item(), [e.timestamp for e in decode(config.vocabulary, tokens.tolist(), Notices())]
        assert len(audio) == config.window_samples
        assert times
        assert times == pytest.approx([beat - start for beat in beats if -1e-4 < beat - start < 3.9999], abs=0.01)
        assert (frames[[token in config.vocabulary.time for token in tokens.tolist()]] / 25).tolist() == pytest.approx(
            times, abs=0.041
        )
        starts.add(start)
    assert len(starts) > 20


def test_each_token_has_the_frame_of_its_event():
    config = SheetSage2Config(input_audio_length=4.0)
    events = [Event(0, 1.0), Event(1, melody=(Onset(60, 0, 1),)), Event(4, 1.8)]
    tokens = [*config.vocabulary.prompt(["timestamp"]), *encode(config.vocabulary, events)]
    assert token_frames(config, tokens)[3:].tolist() == [25, 25, 30, 30, 30, 45, 45]


def test_each_frame_has_the_facts_of_its_own_time():
    config, labels = SheetSage2Config(input_audio_length=2.0), Labels.from_score(SCORES["rise"])
    facts = [dict(zip(["number", *CLASSES], row, strict=True)) for row in frame_facts(config, labels, 0.4).tolist()]
    bar = {"pace": 12, "bar": 2, "chord": CHORDS.index("C:maj")}
    assert facts[1] == bar | {"number": 1, "step": 3, "count": 0, "pitch": 64, "age": 5, "length": 2}
    assert facts[2] == bar | {"number": 2, "step": 0, "count": 1, "pitch": 67, "age": 0, "length": 4}
    assert (facts[37]["step"], facts[37]["age"], facts[37]["chord"]) == (3, 7, CHORDS.index("G:7"))
    assert facts[38] == dict.fromkeys(CLASSES, -1) | {"number": 38, "pitch": 256}  # After the end.
    assert frame_facts(config, Labels(labels.beats), 0.4)[2].tolist() == [2, 0, 12, *[-1] * 6]


def test_augmentation_stays_within_its_limits(tmp_path):
    (song,), ones = stored(tmp_path, 1, Labels([0, 0.5])), torch.ones(2 * RATE)

    def draws(**limits):
        return torch.stack([Augmentation(**limits)(ones, song, np.random.default_rng(seed)) for seed in range(20)])

    assert (draws() == 1).all()
    assert 4 < (20 * draws(gain_db=6).log10()).abs().max() <= 6
    assert 0.07 < draws(noise=0.1).std(1).max() < 0.102
    assert 0.1 < draws(bleed=0.2)[:, RATE - 1].max() - 1 <= 0.2
    with pytest.raises(InputError, match="negative"):
        Augmentation(noise=-1)


def test_a_window_with_too_many_tokens_is_cut_and_not_ended(tmp_path):
    config = SheetSage2Config(max_output_seq_len=9)
    windows = Windows(stored(tmp_path, 4, Labels([0, 1, 2, 3])), config)
    tokens = windows.make(windows.songs[0], np.random.default_rng(0)).tokens
    assert len(tokens) == 9
    assert config.vocabulary.eos not in tokens


@pytest.mark.slow
def test_the_training_loss_is_that_of_inferences_steps_on_the_export(backbone, data, tmp_path):
    task = STAGE.build("nano", data, tmp_path, backbone, settings=TINY).model.train()
    for weight in task.parameters():  # New adapters change nothing.
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    windows = task.examples(Shards.open(data))
    examples = [windows.make(song, np.random.default_rng(seed)) for seed, song in enumerate(windows.songs)]
    batch = windows.collate(examples)
    assert (batch.tokens == 0).any()
    task.export(task.state_dict(), tmp_path / "model", final=True)
    model, losses = SheetSage2.from_pretrained(tmp_path / "model", progress=False), []
    trained = task.model(batch.audio, batch.tokens).detach()
    with torch.no_grad():
        decoder = WindowDecoder(model.config, model.decoder, model.token_embedding, torch.float32)
        decoder.get_output_head = lambda _: OutputHead(None, [partial(F.linear, weight=model.token_embedding.weight)])
        runner = create_model_runner(decoder, decoder.cache_layout)
        for (audio, tokens, *_), expected in zip(examples, trained, strict=True):
            ids = tokens.tolist()
            first = ids.index(model.config.vocabulary.out)
            with runner.cache.open_sequence() as memory, torch.inference_mode():
                decoder.cache_memory(runner.cache, memory, model.encode(audio[None])[0])
                logits = compute_forced_logits(runner, ids[:first], ids[first:-1], 0, memory)
            torch.testing.assert_close(logits, expected[first : len(ids) - 1], atol=1e-4, rtol=0)
            losses += F.cross_entropy(logits, tokens[first + 1 :].long(), reduction="none").tolist()
    assert task(batch)["cross_entropy"].item() == pytest.approx(np.mean(losses), abs=1e-4)


@pytest.mark.slow
def test_a_model_learns_to_transcribe_its_recordings_and_leaves_the_backbone_alone(
    train, backbone, recordings, tmp_path
):
    unaided = {"model.alignment_weight": 0, "model.facts_weight": 0, "model.augmentation": None}
    train("run", unaided | {"trainer.max_steps": 400, "model.optimisation.learning_rate": 5e-3})
    model = SheetSage2.from_pretrained(tmp_path / "run/model", progress=False)
    for name, score in SCORES.items():
        assert model.transcribe(recordings / f"{name}.flac", progress=False).score == score
    before, after = load_file(backbone / "model.safetensors"), weights(tmp_path / "run")
    changed = {name for name, tensor in before.items() if not tensor.equal(after[f"encoder.{name}"])}
    assert changed == {name for name in before if re.fullmatch(rf"{ATTENTION}\.weight", name)}
    assert len(changed) == 8
    assert after["layer_weight"].std() > 0
    (logged,) = EventAccumulator(str(tmp_path / "run/logs")).Reload().Tensors("score/text_summary")
    assert b"K:F#m" in logged.tensor_proto.string_val[0]


@pytest.mark.slow
def test_without_adapters_the_whole_encoder_is_trained_and_attention_finds_its_frames(train, backbone, tmp_path):
    settings = {"model.adapters": None, "trainer.max_steps": 80, "model.optimisation.learning_rate": 5e-3}
    result = train("run", settings)
    assert result["alignment"] < 2.5  # Even attention gives ln 100 = 4.6.
    assert result["frame_pitch"] < 0.7  # A guess among the songs' notes and rests gives about 1.4.
    before, after = (MERT2.from_pretrained(backbone), SheetSage2.from_pretrained(tmp_path / "run/model").encoder)
    assert not any(map(torch.equal, before.parameters(), after.parameters()))


@pytest.mark.slow
def test_the_released_form_can_be_fine_tuned_and_keeps_its_sizes(train, adapter_dir, mert2_dir, tmp_path):
    train("run", {"model.base_model": mert2_dir, "trainer.max_steps": 1, "data.batch_size": 1}, adapter_dir)
    before, after = SheetSage2.from_pretrained(adapter_dir, mert2_dir).released_state(), weights(tmp_path / "run")
    assert 0 < max((after[name] - tensor).abs().max() for name, tensor in before.items()) < 0.01


@pytest.mark.slow
def test_a_run_that_is_killed_and_resumed_ends_with_the_same_weights(train, line, tmp_path):
    settings = {"trainer.max_steps": 20, "save_every": 8}
    step, _ = kill_after_a_checkpoint(line("cut", settings), tmp_path / "cut")
    assert step < 20
    for name in ("cut", "whole"):
        train(name, settings, resume=True)
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [TWO_RANKS, SHARDED], ids=["ddp", "fsdp"])
def test_two_ranks_match_one_with_the_doubled_batch(train, line, tmp_path, ranks):
    adam = {"model.optimisation.muon": False}  # Muon rounds each update to bfloat16.
    train("one", adam)
    finished(line("two", adam | ranks | {"data.batch_size": 2, "model.optimisation.activation_checkpointing": True}))
    # A key's bias changes no softmax. Its gradient is only rounding, which Adam scales up to a whole step.
    one, two = ({k: v for k, v in weights(tmp_path / n).items() if "k_proj.bias" not in k} for n in ("one", "two"))
    torch.testing.assert_close(one, two, atol=2e-5, rtol=0)  # A step moves a weight by up to 1e-3.


@pytest.mark.slow
def test_the_paper_recipe_has_the_released_sizes(capsys, tmp_path):
    with pytest.raises(SystemExit):
        STAGE.build("paper", [], tmp_path, settings=["--print_config"])
    model = yaml.safe_load(capsys.readouterr().out)["model"]
    adapters = {f"lora_{name}": value for name, value in model["adapters"].items()}
    assert SheetSage2Config(**model["sizes"], **adapters) == SheetSage2Config()


@pytest.mark.slow
def test_mistakes_are_named_before_training(train, backbone, vae_dir, tmp_path):
    for settings, start, cause in [
        ({}, None, "with --start"),
        ({}, vae_dir, "not 'mert2'"),
        ({"model.sizes": {"width": 8}}, backbone, "model.sizes is wrong: .*width"),
        ({"model.sizes": {"hidden_size": 7, "num_attention_heads": 2}}, backbone, "multiple of num_attention_heads"),
    ]:
        with pytest.raises(InputError, match=cause):
            train("run", settings, start)
    stored(tmp_path / "chords", 2, Labels(chords=[(0, 1, "C:maj")]))
    with pytest.raises(InputError, match=r"has beats; the transcriber needs beat\.lab"):
        STAGE.train("nano", tmp_path / "chords", tmp_path / "run", start=backbone)


@pytest.mark.slow
def test_the_prepare_command_takes_a_manifest(recordings, tmp_path):
    (tmp_path / "songs.csv").write_text(f"audio,score_path\n{recordings / 'rise.flac'},{recordings / 'fall.abc'}\n")
    result = run("sheetsage2", "prepare", tmp_path / "songs.csv", "--output", tmp_path / "out")
    assert json.loads(result.stdout)["prepared"] == 1
    assert labels_of(Shards.open(tmp_path / "out")[0]) == Labels.from_score(SCORES["fall"])
