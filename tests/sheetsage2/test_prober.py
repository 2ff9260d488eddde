"""The Prober learns from partial labels, and its own labels can be trained on."""

import json
import shutil
from dataclasses import replace

import mir_eval
import numpy as np
import pytest
import torch
import yaml

from mert2 import MERT2, MERT2Config, Recording
from sheetsage2 import Labels, Prober
from sheetsage2.annotations import Interval, PlayedNote
from sheetsage2.labels import Count
from sheetsage2.prober.config import REST, ProberConfig
from sheetsage2.training import STAGES
from sheetsage2.training.prepare import labels_of, prepare
from sheetsage2.training.prober_targets import UNKNOWN, frame_targets, step_targets
from tests.support import assert_refused, command_line, run
from tests.training import SHARDED, TWO_RANKS, assert_same_weights, finished, weights
from yue2_base import InputError
from yue2_base.audio import write_audio
from yue2_base.training.shards import Shards
from yue2_base.training.stages import flags
from yue2_score import Meter

RATE, STAGE = 24_000, STAGES["prober"]
TINY = MERT2Config(48, 64, 1, 2, 15, num_mel_bins=96, subsampling_channels=(96, 48, 48), subsampling_depths=(1, 1, 1))
SMALL = {"model.sizes": {"hidden_size": 128, "melody_layers": 1, "window_seconds": 3.0}}
TRIADS = {"C:maj": (60, 64, 67), "A:min": (57, 60, 64), "F:maj": (53, 57, 60), "G:maj": (55, 59, 62)}
HEADS = {
    "beats": {"beat", "downbeat", "meter", "vocal", "vocal_onset", "instrumental", "instrumental_onset"},
    "counts": {"downbeat", "meter"},
    "keys": {"key"},
    "chords": {"chord"},
    "sections": {"structure", "boundary"},
    "vocal": {"vocal", "vocal_onset"},
    "instrumental": {"instrumental", "instrumental_onset"},
}


def compose(seed, bars=4):
    """A count-in of silence, then a tick on each beat, a thud on each downbeat, a triad for each bar, and a tune."""
    random, meter = np.random.default_rng(seed), Meter(3 + seed % 2, 4)
    beat, start = random.uniform(0.4, 0.6), random.uniform(0.1, 0.5)
    halves = start + beat / 2 * np.arange(2 * bars * meter.numerator + 1)
    barlines, edges = halves[:: 2 * meter.numerator], [*halves[:-1][random.random(len(halves) - 1) < 0.7], halves[-1]]
    labels = Labels(
        beats=halves[:-1:2].tolist(),
        counts=[Count(number + 1, meter) for number in range(meter.numerator)] * bars,
        keys=[Interval(start, halves[-1], "C:major")],
        chords=list(map(Interval, barlines, barlines[1:], random.choice(list(TRIADS), bars).tolist())),
        sections=[Interval(start, halves[-1], "verse")],
        vocal=list(map(PlayedNote, edges, edges[1:], random.choice([79, 81, 84, 86, 88], 99).tolist(), [0] * 99)),
        instrumental=[],
    )
    audio = random.normal(0, 1e-3, round(halves[-1] * RATE))

    def play(start, end, pitch, decay):
        span = audio[round(start * RATE) : round(end * RATE)]
        seconds = np.arange(len(span)) / RATE
        span += 0.1 * np.sin(2 * np.pi * 440 * 2 ** ((pitch - 69) / 12) * seconds) * np.exp(-decay * seconds)

    for time, count in zip(labels.beats, labels.counts, strict=True):
        for pitch in (110, 103) if count.number == 1 else (110,):
            play(time, time + 0.2, pitch, 40)
    for start, end, chord in labels.chords:
        for pitch in TRIADS[chord]:
            play(start, end, pitch, 0)
    for start, end, pitch, _ in labels.vocal:
        play(start, end - 0.03, pitch, 4)
    return audio.astype(np.float32), labels


def prepared(folder, songs):
    for number, (audio, labels) in enumerate(songs):
        write_audio(folder / f"songs/{number:02}.wav", np.stack([audio, audio]), RATE)
        labels.save(folder / f"songs/{number:02}")
    assert not prepare(folder / "songs", folder / "data", progress=False)["skipped"]
    return folder / "data"


def partly_annotated(count):
    """No song has all attributes, and none has sections."""
    lacking = [("chords", "keys"), ("beats", "counts", "vocal", "instrumental"), ("counts", "chords")]
    for seed in range(count):
        audio, labels = compose(seed)
        yield audio, replace(labels, sections=None, **dict.fromkeys(lacking[seed % 3]))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = MERT2(TINY), tmp_path_factory.mktemp("encoder")
    mels = torch.cat([model.log_mel(torch.from_numpy(compose(seed)[0])) for seed in range(4)])
    model.log_mel.std, model.log_mel.mean = torch.std_mean(mels, dim=0)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("partly"), partly_annotated(36))


@pytest.fixture(scope="module")
def trained(encoder, data, tmp_path_factory):
    settings = SMALL | {"trainer.max_steps": 300}
    return STAGE.train("nano", data, tmp_path_factory.mktemp("run"), start=encoder, settings=settings)["model"]


def test_targets_follow_the_window_and_mark_what_is_not_annotated():
    notes = [PlayedNote(0.5, 2.0, 60, 0), PlayedNote(1.26, 1.49, 62, 0), PlayedNote(1.24, 1.3, 55, 0)]
    counts = [Count(number, Meter(5, 4)) for number in (4, 5, 1, 2)]
    labels = Labels([0.5, 1.0, 1.5, 2.0], counts, chords=[Interval(1.2, 1.6, "N")], vocal=notes)
    targets = frame_targets(labels, 0.8, 25, 25.0)
    assert np.flatnonzero(targets["beat"] > 0.99).tolist() == [20, 70]
    assert np.flatnonzero(targets["downbeat"] > 0.99).tolist() == [70]
    assert targets["chord"].tolist() == [UNKNOWN] * 10 + [0] * 10 + [UNKNOWN] * 5
    assert all((targets[name] == UNKNOWN).all() for name in ("meter", "key", "structure", "boundary"))
    grid, targets = step_targets(labels, 0.8, 1.8)
    np.testing.assert_allclose(grid, 0.2 + np.arange(9) / 8)
    assert targets["vocal"].tolist() == [60, 60, 62, 62, REST, REST, REST, UNKNOWN]
    assert targets["vocal_onset"].tolist() == [0, 0, 1, 0, 0, 0, 0, UNKNOWN]
    assert (targets["instrumental"] == UNKNOWN).all()


@pytest.mark.parametrize("frames", [1, 25, 26, 48, 101])
def test_windows_give_each_frame_once_and_with_context(frames, monkeypatch):
    prober, windows = Prober(ProberConfig(TINY, 8, 1, 1.0)), []

    def numbers(waveforms):
        windows.append(waveforms[0].unfold(0, 960, 960)[:, 0])
        return windows[-1][None]

    monkeypatch.setattr(prober, "encode", numbers)
    with Recording(torch.arange(frames * 960 + 100.0) // 960, TINY, RATE) as recording:
        kept = list(prober._windows(recording))
    assert torch.cat(kept).tolist() == list(range(frames))
    for heard, own in zip(windows, kept, strict=True):
        assert len(heard) == min(frames, 25)
        assert heard[0] <= max(own[0] - 2, 0)
        assert heard[-1] >= min(own[-1] + 2, frames - 1)


def test_an_untrained_prober_labels_nothing():
    with pytest.raises(InputError, match="never trained on beats"):
        Prober(ProberConfig(TINY, 8, 1)).label(compose(0)[0], RATE)


@pytest.mark.slow
def test_an_unannotated_attribute_gives_its_heads_no_gradient_and_changes_no_other(encoder, tmp_path):
    audio, labels = compose(0)
    lacking = [replace(labels, **{name: None}) for name in HEADS]
    lacking[0] = replace(lacking[0], counts=None, vocal=None, instrumental=None)
    data = prepared(tmp_path, [(audio, each) for each in (labels, *lacking)])
    task = STAGE.build("nano", data, tmp_path / "run", encoder, settings=SMALL).model
    for weight in task.model.heads.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    crops = task.examples(Shards.open(data))

    def learn(song):
        task.zero_grad()
        losses = task(crops.collate([crops.make(song, np.random.default_rng(0))]))
        losses["loss"].backward()
        assert all((weight.grad is not None) == weight.requires_grad for weight in task.parameters())
        return {name: (losses[name], head.weight.grad, head.bias.grad) for name, head in task.model.heads.items()}

    whole = learn(crops.songs[0])
    assert all(tensor.any() for tensors in whole.values() for tensor in tensors)
    for song, silent in zip(crops.songs[1:], HEADS.values(), strict=True):
        expected = {name: [tensor * (name not in silent) for tensor in tensors] for name, tensors in whole.items()}
        torch.testing.assert_close(learn(song), expected, atol=0, rtol=0)


@pytest.mark.slow
def test_it_learns_from_partial_labels_to_label_new_audio(trained):
    prober, scores = Prober.from_pretrained(trained), []
    for audio, truth in (compose(seed, bars=8) for seed in range(100, 110)):  # Each takes several windows.
        heard = prober.label(audio, RATE)
        assert (heard.sections, heard.instrumental) == (None, [])
        assert [key.label for key in heard.keys] == ["C:major"]
        beats = [np.array(each.beats) for each in (truth, heard)]
        firsts = [np.array([count.number == 1 for count in each.counts]) for each in (truth, heard)]
        chords = [(np.array([c[:2] for c in each.chords]), [c.label for c in each.chords]) for each in (truth, heard)]
        notes = [np.array(each.vocal) for each in (truth, heard)]
        tunes = [part for each in notes for part in (each[:, :2], mir_eval.util.midi_to_hz(each[:, 2]))]
        scores.append(
            {
                "beat": mir_eval.beat.f_measure(*beats),
                "downbeat": mir_eval.beat.f_measure(beats[0][firsts[0]], beats[1][firsts[1]]),
                "meter": np.mean([count.meter == truth.counts[0].meter for count in heard.counts]),
                "chord": mir_eval.chord.evaluate(*chords[0], *chords[1])["majmin"],
                "melody": mir_eval.transcription.precision_recall_f1_overlap(*tunes, offset_ratio=None)[2],
            }
        )
    means = {name: np.mean([score[name] for score in scores]) for name in scores[0]}
    assert min(means.values()) > 0.8, means


@pytest.mark.slow
def test_ranks_share_a_folder_past_bad_files_and_their_labels_are_prepared(trained, tmp_path):
    for seed, name in enumerate(("a.flac", "b.wav", "deep/c.wav"), 200):
        write_audio(tmp_path / "in" / name, np.stack([compose(seed)[0]] * 2), RATE)
    write_audio(tmp_path / "in/silent.wav", np.zeros((2, RATE)), RATE)
    (tmp_path / "in/torn.wav").write_bytes(b"RIFF")

    def label(**env):
        result = run("sheetsage2", "label", "in", "--model", trained, cwd=tmp_path, env=env)
        return result.returncode, [row["status"] for row in json.loads(result.stdout)["results"]]

    assert label(TORCHELASTIC_RUN_ID="1", RANK="1", WORLD_SIZE="2") == (0, ["complete", "failed"])
    assert label() == (1, ["complete", "skipped", "complete", "failed", "failed"])
    assert sorted(path.name for path in (tmp_path / "labels").iterdir()) == ["a", "b", "deep"]
    result = run("sheetsage2", "prepare", "in", "--annotations", "labels", "--output", "data", cwd=tmp_path)
    assert sorted(json.loads(result.stdout)["skipped"]) == ["silent.wav", "torn.wav"]
    prober, songs = Prober.from_pretrained(trained), Shards.open(tmp_path / "data")
    assert [labels_of(song) for song in songs] == [prober.label(tmp_path / "in" / song.name) for song in songs]


@pytest.mark.slow
def test_labels_of_another_origin_are_replaced_only_when_asked_and_then_wholly(trained, data, tmp_path):
    shutil.copy(data.parent / "songs/00.wav", tmp_path)
    compose(0)[1].save(tmp_path / "labels/00")
    line = "sheetsage2", "label", "00.wav", "--model", trained, "--quiet"
    assert_refused(run(*line, cwd=tmp_path), "--overwrite")
    assert (tmp_path / "labels/00/structure.lab").exists()
    assert run(*line, "--overwrite", cwd=tmp_path).returncode == 0
    assert not (tmp_path / "labels/00/structure.lab").exists()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [TWO_RANKS, SHARDED], ids=["ddp", "fsdp"])
def test_two_ranks_with_differently_annotated_songs_match_the_doubled_batch(encoder, data, tmp_path, ranks):
    settings = SMALL | {"trainer.max_steps": 6, "model.optimisation.warmup_steps": 0}
    STAGE.train("nano", data, tmp_path / "one", start=encoder, settings=settings | {"data.batch_size": 2})
    line = ["train", "prober", "--recipe", "nano", "--data", data, "--start", encoder, "--output", tmp_path / "two"]
    finished(command_line("sheetsage2", *line, *flags(settings | ranks | {"data.batch_size": 1})))
    assert_same_weights(tmp_path / "one", tmp_path / "two", tolerance=1e-4)  # One step moves a weight by 3e-3.
    before, after = MERT2.from_pretrained(encoder).released_state(), weights(tmp_path / "two")
    changed = {name for name, tensor in before.items() if not tensor.equal(after[f"encoder.{name}"])}
    assert changed == {name for name in before if name.endswith("_proj.weight")}


@pytest.mark.slow
def test_the_paper_recipe_trains_adapters_and_its_export_computes_the_same(encoder, data, tmp_path):
    recipe = yaml.safe_load(STAGE.recipes()["paper"].read_text(encoding="utf-8"))
    assert (recipe["trainer"]["strategy"], recipe["model"]["sizes"]["window_seconds"]) == ("fsdp", 300)
    settings = {"trainer.strategy": "auto", "trainer.max_steps": 3, "data.workers": 0}
    settings |= {"model.optimisation.warmup_steps": 0, "model.sizes.hidden_size": 16}
    training = STAGE.build("paper", data, tmp_path, encoder, settings=settings)
    exported = Prober.from_pretrained(training.fit()["model"])
    inputs = [torch.from_numpy(compose(0)[0])], [torch.arange(9) / 8]
    torch.testing.assert_close(exported(*inputs), training.model.model(*inputs))
