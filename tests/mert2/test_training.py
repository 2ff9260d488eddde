"""The curriculum on tiny songs: tunes of eight pitches, whose lyrics name each note by a letter."""

import json
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch
import yaml

from mert2 import MERT2, MERT2Config, SemanticTokenizer, TokenizerConfig, load_tokenizer
from mert2.mel import LogMel
from mert2.training import STAGES
from mert2.training.codebooks import revived
from mert2.training.crops import Crops, Masking
from mert2.training.encoder import load_heads
from mert2.training.hearing import Hearing
from mert2.training.prepare import prepare
from mert2.training.spectra import mel
from mert2.training.supervised import BLANK, Readouts
from mert2.training.synthesizer import TargetSynthesizer
from tests.support import assert_within, command_line
from tests.training import SHARDED, TWO_RANKS, assert_same_weights, finished, weights
from yue2_base import InputError
from yue2_base.audio import write_audio
from yue2_base.training.shards import Shards
from yue2_base.training.stages import flags

slow = pytest.mark.slow
PITCHES, LETTERS, NOTE_FRAMES = [60, 62, 64, 65, 67, 69, 71, 73], "cdefgabx", 12
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_mel_bins": 64, "subsampling_channels": [64, 32, 32], "conv_depthwise_kernel_size": 7}
COMMON = {"trainer.accelerator": "cpu", "model.optimisation.warmup_steps": 5, "model.optimisation.learning_rate": 5e-3}
COMMON |= {"trainer.precision": "32-true", "model.optimisation.muon": False}  # Muon rounds each update to bfloat16.
SUNG = {"model.max_seconds": 4, "model.weights.lyrics": 10, "data.batch_size": 2}
SUNG |= {"model.weights.mel": 1, "model.weights.chroma": 1, "model.weights.linear_mel": False}
TINY = {
    "targets": {"model.intermediate_size": 32, "model.codebook_size": 16, "data.batch_size": 8},
    "pretrain": {f"model.config.{name}": size for name, size in SIZES.items()}
    | {"model.max_seconds": 1, "model.hearing": None},
    "full-song": {"model.min_seconds": 2, "model.optimisation.learning_rate": 1e-3},
    "causal": {"model.max_seconds": 1},
    "finetune": SUNG | {"model.optimisation.learning_rate": 1e-2},
    "quantizer": SUNG
    | {"model.quantizer_layer": 1, "model.codebook_size": 32, "model.codebook_dim": 8, "model.anchors": 64}
    | {"model.gate_steps": 20, "model.frozen_steps": 40, "model.clustered_start": False},
}
STEPS = {"targets": 100, "pretrain": 150, "full-song": 15, "causal": 40, "finetune": 300, "quantizer": 150}
BEFORE = {"full-song": "pretrain", "causal": "pretrain", "finetune": "causal", "quantizer": "finetune"}


def tune(seed):
    """Five to seven notes, as indices of PITCHES, and their audio."""
    random = np.random.default_rng(seed)
    notes = random.integers(1, len(PITCHES), random.integers(5, 8)).cumsum() % len(PITCHES)
    hertz = 440 * 2 ** ((np.take(PITCHES, notes) - 69) / 12)
    phase = 2 * np.pi * hertz.repeat(NOTE_FRAMES * 960).cumsum() / 24_000
    audio = sum(np.sin(harmonic * phase) * 0.3 / harmonic for harmonic in (1, 2, 3))
    return notes, (audio + random.normal(0, 1e-3, audio.shape)).astype(np.float32)


def spelling(notes):
    return "".join(LETTERS[note] for note in notes)


class Curriculum:
    """Runs each stage when a test first needs it."""

    def __init__(self, root):
        self.root, self.results = root, {}
        for part, seeds in {"train": range(32), "held_out": range(100, 106)}.items():
            for seed in seeds:
                notes, audio = tune(seed)
                write_audio(root / part / f"{seed}.wav", np.stack([audio, audio]), 24_000)
                if seed % 4:  # The others have no lyrics.
                    (root / part / f"{seed}.lyrics.txt").write_text(f"[Verse]\n{spelling(notes)}\n")

    def data(self, stage, part="train"):
        folder = self.root / ("views" if stage == "targets" else "codes") / part
        if not folder.exists():
            source = {"teachers": ["cqt", "mel"]} if stage == "targets" else {"targets": self.model("targets")}
            prepare(self.root / part, folder, device="cpu", progress=False, **source)
        return folder

    def model(self, stage):
        if stage not in self.results:
            run = self.build(stage, self.root / stage, {"trainer.max_steps": STEPS[stage]}, held_out=True)
            self.results[stage] = run.fit(progress=False)
        return self.root / stage / "model"

    def measured(self, stage, name):
        self.model(stage)
        return self.results[stage][f"held_out/{name}"]

    def start(self, stage):
        return self.model(BEFORE[stage]) if stage in BEFORE else None

    def build(self, stage, output, settings=None, held_out=False, resume=False):
        held = self.data(stage, "held_out") if held_out else None
        settings = COMMON | TINY[stage] | (settings or {})
        return STAGES[stage].build("nano", self.data(stage), output, self.start(stage), held, resume, settings)

    def command(self, stage, output, settings):
        start = ["--start", self.start(stage)] if stage in BEFORE else []
        places = ["--data", self.data(stage), "--output", output, *start]
        settings = flags(COMMON | TINY[stage] | settings)
        return command_line("mert2", "train", stage, "--recipe", "nano", *places, *settings)


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    return Curriculum(tmp_path_factory.mktemp("curriculum"))


def batch_of(task, songs):
    examples = task.examples(songs)
    return examples.collate([examples.make(song, np.random.default_rng(0)) for song in songs])


def purity(codes, notes):
    """The share of frames whose note is the commonest one of their code."""
    frames = torch.from_numpy(np.repeat(notes, NOTE_FRAMES))
    return sum(frames[codes == code].bincount().max() for code in codes.unique()) / len(frames)


HELD_OUT = [tune(seed) for seed in range(100, 106)]
HELD_NOTES = np.concatenate([notes for notes, _ in HELD_OUT])


def test_an_entry_moves_to_its_anchor_as_far_as_equation_16_says():
    moved = revived(torch.zeros(4, 1), torch.tensor([0, 1 / 4000, 1 / 4, 3 / 4]), torch.ones(4, 1))
    assert_within(moved[:, 0], torch.tensor([-1e-3, -1.001, -torch.inf, -torch.inf]).exp(), 1e-6)


def test_masked_frames_hold_nothing_of_the_song_and_the_others_all_of_it():
    waveform = torch.full((100 * 960,), 0.9)
    heard, masked = Masking(0.4, 0.6, 0.1)(waveform, np.random.default_rng(0))
    assert masked.view(10, 10).sum(1).sort().values.tolist() == [0] * 4 + [10] * 6
    assert (heard.view(100, 960)[~masked] == 0.9).all()
    assert_within(torch.stack(torch.std_mean(heard.view(100, 960)[masked])), torch.tensor([0.1, 0]), 0.005)


def test_narrow_hearing_spreads_its_bands_up_to_its_limit_and_ends_at_its_floor():
    front = LogMel(MERT2Config())
    front.filters = Hearing(highest_hertz=2400, floor_db=-50).filters(MERT2Config())

    def loudest(hertz, db):
        return front(10 ** (db / 20) * torch.sin(2 * torch.pi * hertz * torch.arange(9600) / 24_000))[20].max(0)

    assert loudest(2350, -10).indices >= 126
    assert loudest(277.2, -10).indices > loudest(261.6, -10).indices
    assert loudest(1000, -40).values.item() + 100 == pytest.approx(10, abs=2)
    assert loudest(1000, -53).values == loudest(2600, -10).values == -100


def test_lyrics_are_read_without_repeats_and_blanks():
    heads = Readouts(256)
    heads.lyrics.load_state_dict({"weight": torch.eye(256), "bias": torch.zeros(256)})
    assert heads.read_lyrics(torch.eye(256)[list("\0ll\0là\0".encode())]) == "llà"


@slow
def test_the_targets_rebuild_both_teachers_and_tell_the_notes_apart(course):
    assert max(course.measured("targets", name) for name in ("teacher_1", "teacher_2")) < 0.3  # The mean gives 1.
    synthesizer = TargetSynthesizer.from_pretrained(course.model("targets"))
    views, coded = (Shards.open(course.data(stage, "held_out")) for stage in ("targets", "pretrain"))
    codes = torch.cat([song.read("codes") for song in coded]).long()
    assert_within(codes, torch.cat([synthesizer(song.read("views")).codes for song in views]), 0)
    assert codes.shape[1] == 4
    assert purity(codes[:, 0], HELD_NOTES) > 0.8


@slow
@pytest.mark.parametrize(("stage", "variant"), [("pretrain", "30s"), ("full-song", "fs"), ("causal", "causal")])
def test_masked_codes_are_predicted_far_above_chance(course, stage, variant):
    codes = torch.cat([song.read("codes")[:, 0] for song in Shards.open(course.data(stage, "held_out"))])
    assert course.measured(stage, "accuracy_1") > codes.bincount().max() / len(codes) + 0.3
    model = MERT2.from_pretrained(course.model(stage))
    assert model.config.variant == variant
    assert model.embed(HELD_OUT[0][1], 24_000)[2].shape == (len(HELD_OUT[0][0]) * NOTE_FRAMES, 32)


@slow
def test_a_new_encoder_takes_its_mel_statistics_from_the_data(course):
    front = MERT2.from_pretrained(course.model("pretrain")).log_mel
    mel = torch.cat([front(song.read("audio")) for song in Shards.open(course.data("pretrain"))])
    assert_within(mel.mean(0), torch.zeros(64), 1e-3)
    assert_within(mel.std(0).max(), 1.0, 1e-3)


@slow
@pytest.mark.parametrize(
    ("stage", "kind", "inside"), [("finetune", MERT2, ""), ("quantizer", SemanticTokenizer, "whole")]
)
def test_the_export_reads_the_lyrics_and_spectra_of_new_songs(course, stage, kind, inside):
    assert max(course.measured(stage, name) for name in ("mel", "chroma")) < 0.4  # The mean gives 1.
    model, heads = kind.from_pretrained(course.model(stage) / inside), Readouts(32)
    load_heads(heads, model.checkpoint)
    states = torch.cat([model.embed(audio, 24_000)[2] for _, audio in HELD_OUT])
    # CTC may spread a letter thinly over its steady note, so each note's frames vote.
    votes = heads.lyrics(states).softmax(-1).view(len(HELD_NOTES), NOTE_FRAMES, -1).sum(1)
    votes[:, BLANK] = 0
    assert (votes.argmax(1) == torch.tensor(list(spelling(HELD_NOTES).encode()))).float().mean() > 0.6  # Chance is 1/8.


@slow
def test_the_tokenizer_uses_its_codebook_and_keeps_the_notes(course):
    tokenizer = load_tokenizer(course.model("quantizer"))
    codes = torch.cat([tokenizer.tokenize(audio, 24_000) for _, audio in HELD_OUT])
    assert (len(tokenizer.layers), tokenizer.config.codebook_size) == (1, 32)
    assert course.measured("quantizer", "utilisation") == len(codes.unique()) / 32 > 0.5
    assert purity(codes, HELD_NOTES) > 0.8


@slow
def test_a_clustered_start_has_the_notes_before_any_step(course, tmp_path):
    settings = {"model.clustered_start": True, "model.quantizer_layer": 2}
    tokenizer = course.build("quantizer", tmp_path, settings).model.model
    codes = torch.cat([tokenizer.tokenize(audio, 24_000) for _, audio in HELD_OUT])
    assert purity(codes, HELD_NOTES) > 0.9
    states = tokenizer.below([torch.from_numpy(HELD_OUT[0][1])])[0]
    assert (tokenizer.quantizer(states[None]).restored - states).square().mean() < 0.3 * states.var(0).mean()


@slow
def test_a_linear_mel_target_grows_as_the_amplitude_does(course, tmp_path):
    task = course.build("finetune", tmp_path, {"model.weights.linear_mel": True}).model
    quiet, loud = (task.target("mel", mel(gain * torch.from_numpy(HELD_OUT[0][1]))) for gain in (1, 2))
    torch.testing.assert_close(loud, 2 * quiet, rtol=1e-3, atol=1e-3)


@slow
def test_targets_are_standardized_anew_when_the_start_had_the_other_kind_of_mel(course, tmp_path):
    task = course.build("quantizer", tmp_path, {"model.weights.linear_mel": True}).model
    stored = torch.cat([song.read("mel") for song in Shards.open(course.data("quantizer"))])
    assert_within(task.heads.scales["mel"](task.target("mel", stored)).mean(0), torch.zeros(128), 1e-3)


@slow
@pytest.mark.parametrize("stage", ["causal", "quantizer"])
def test_heads_travel_to_the_next_stage(course, tmp_path, stage):
    heads = course.build(stage, tmp_path).model.heads.state_dict()
    torch.testing.assert_close(dict(heads), weights(course.start(stage).parent, "heads.safetensors"), atol=0, rtol=0)


@slow
def test_the_training_pass_on_a_batch_gives_the_states_and_codes_of_inference(course, tmp_path):
    task = course.build("quantizer", tmp_path, {"model.gate_steps": 0, "model.frozen_steps": 0}).model.train()
    whole = SemanticTokenizer.from_pretrained(course.model("quantizer") / "whole")
    task.model.load_state_dict(whole.state_dict())
    batch = batch_of(task, Shards.open(course.data("quantizer", "held_out")))
    quantized, states = task.encode(batch)
    assert states.requires_grad
    assert len(set(batch.lengths)) > 1
    tokenizer = load_tokenizer(course.model("quantizer"))
    for (_, audio), codes, row, length in zip(HELD_OUT, quantized.codes, states, batch.lengths, strict=True):
        assert_within(codes[:length], tokenizer.tokenize(audio, 24_000), 0)
        assert_within(row[:length], whole.embed(audio, 24_000)[2], 1e-4)


@slow
def test_a_shut_gate_leaves_the_encoder_as_it_was(course, tmp_path):
    task = course.build("quantizer", tmp_path).model.train()
    _, states = task.encode(batch_of(task, Shards.open(course.data("quantizer", "held_out"))))
    before = MERT2.from_pretrained(course.model("finetune")).embed(HELD_OUT[0][1], 24_000)[2]
    assert_within(states[0, : len(before)], before, 1e-4)


@slow
def test_songs_without_lyrics_and_cropped_songs_give_the_lyrics_head_no_gradient(course, tmp_path):
    task, songs = course.build("finetune", tmp_path).model, Shards.open(course.data("finetune"))
    bare, sung = ([song for song in songs if ("lyrics" in song) == wanted][:2] for wanted in (False, True))
    for chosen, seconds, learns in [(bare, 4, False), (sung, 2, False), (bare + sung, 4, True)]:
        crops = Crops(chosen, ["audio", "mel", "chroma"], seconds)
        task.zero_grad()
        task(crops.collate([crops.make(song, np.random.default_rng(0)) for song in chosen]))["loss"].backward()
        assert task.heads.lyrics.weight.grad.any() == learns


@slow
def test_a_released_encoder_learns_from_empty_lyrics_that_nothing_is_sung(course, mert2_dir, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.wav").write_bytes((course.root / "train/0.wav").read_bytes())
    (tmp_path / "in/a.lyrics.txt").write_text("[Instrumental]")
    run = STAGES["finetune"].build("nano", tmp_path / "in", tmp_path, mert2_dir, settings=SUNG)
    run.model(batch_of(run.model, run.datamodule.songs))["lyrics"].backward()
    assert run.model.heads.lyrics.bias.grad.lt(0).nonzero().tolist() == [[BLANK]]


@slow
@pytest.mark.parametrize("steps", [3, 4])
def test_what_lies_below_the_quantizer_is_frozen_until_its_step(course, tmp_path, steps):
    settings = {"trainer.max_steps": steps, "model.frozen_steps": 3, "model.optimisation.weight_decay": 0.1}
    result = course.build("quantizer", tmp_path, settings).fit(progress=False)
    before, after = weights(course.root / "finetune"), weights(tmp_path, "whole/model.safetensors")
    moved = {
        name.split(".")[1] if name.startswith("layers") else name.split("_")[0]
        for name in before
        if not before[name].equal(after[name])
    }
    assert moved == ({"1"} if steps == 3 else {"subsampling", "0", "1"})
    assert result["gate"] == pytest.approx((steps - 1) / 20)


@slow
@pytest.mark.parametrize("stage", ["targets", "quantizer"])
def test_dead_entries_come_back(course, tmp_path, stage):
    still = {"model.optimisation.learning_rate": 0, "model.optimisation.final_learning_rate": 0}
    used = []
    for steps in (1, 12):
        run = course.build(stage, tmp_path / str(steps), still | {"trainer.max_steps": steps, "data.batch_size": 8})
        quantizer = run.model.model.quantizer
        (quantizer.codebooks if stage == "targets" else quantizer.codebook).data.fill_(1)  # Only the first can win.
        used.append(run.fit(progress=False)["utilisation"])
    assert used[0] <= 1 / 16
    assert used[1] > 0.7


@slow
def test_the_quantizer_resumes_to_the_same_weights_across_its_thaw(course, tmp_path):
    settings = {"model.frozen_steps": 6, "model.optimisation.decay_steps": 9}
    for name, steps in [("a", 4), ("a", 9), ("b", 9)]:
        run = course.build("quantizer", tmp_path / name, settings | {"trainer.max_steps": steps}, resume=True)
        run.fit(progress=False)
    for name in ("model.safetensors", "whole/model.safetensors", "whole/heads.safetensors"):
        assert_same_weights(tmp_path / "a", tmp_path / "b", name=name)


@slow
@pytest.mark.parametrize("stage", ["targets", "pretrain"])
def test_the_other_objectives_resume_to_the_same_weights(course, tmp_path, stage):
    for name, steps in [("a", 2), ("a", 4), ("b", 4)]:  # All within the warm-up.
        course.build(stage, tmp_path / name, {"trainer.max_steps": steps}, resume=True).fit(progress=False)
    assert_same_weights(tmp_path / "a", tmp_path / "b")


@slow
@pytest.mark.parametrize(
    ("stage", "ranks"),
    [("targets", TWO_RANKS), ("pretrain", TWO_RANKS), ("quantizer", TWO_RANKS), ("quantizer", SHARDED)],
    ids=["targets", "pretrain", "quantizer", "quantizer-fsdp"],
)
def test_two_ranks_match_one_with_the_doubled_batch(course, tmp_path, stage, ranks):
    settings = {"trainer.max_steps": 4, "model.optimisation.weight_decay": 0.1}
    settings |= {"model.frozen_steps": 2, "model.gate_steps": 2} if stage == "quantizer" else {}
    finished(course.command(stage, tmp_path / "two", settings | ranks | {"data.batch_size": 1}))
    course.build(stage, tmp_path / "one", settings | {"data.batch_size": 2}).fit(progress=False)
    name = "whole/model.safetensors" if stage == "quantizer" else "model.safetensors"
    assert_same_weights(tmp_path / "two", tmp_path / "one", 2e-4, name)  # Four steps move a weight by up to 1e-2.


@slow
def test_training_from_prepared_songs_needs_no_decoder_or_teacher(course, tmp_path):
    runs = [
        [
            stage,
            str(course.data(stage)),
            str(tmp_path / stage),
            course.start(stage) and str(course.start(stage)),
            COMMON | TINY[stage],
        ]
        for stage in TINY
    ]
    program = """
import json, sys
import lightning  # Its torchmetrics imports transformers wherever that is installed.
unwanted = ("av", "transformers", "nnAudio", "muq")
sys.modules |= dict.fromkeys([*unwanted, *(name for name in sys.modules if name.partition(".")[0] in unwanted)])
from mert2.training import STAGES
for stage, data, output, start, settings in json.loads(sys.argv[1]):
    STAGES[stage].train("nano", data, output, start=start, settings=settings | {"trainer.max_steps": 1})
"""
    result = subprocess.run([sys.executable, "-c", program, json.dumps(runs)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@slow
@pytest.mark.parametrize("stage", TINY)
def test_the_paper_recipes_have_the_papers_sizes(tmp_path, stage, capsys):
    with pytest.raises(SystemExit):
        STAGES[stage].build("paper", [], tmp_path, settings=["--print_config"])
    printed = yaml.safe_load(capsys.readouterr().out)
    assert printed["trainer"]["strategy"] == "fsdp"
    if stage == "pretrain":
        assert printed["model"]["config"] == json.loads(json.dumps(asdict(MERT2Config())))
    if stage == "quantizer":
        assert all(
            printed["model"][name] == getattr(TokenizerConfig, name) for name in ("quantizer_layer", "codebook_size")
        )


@slow
@pytest.mark.parametrize(
    ("stage", "data", "settings", "cause"),
    [
        ("targets", "pretrain", {}, "with teachers"),
        ("pretrain", "targets", {}, "with --targets"),
        ("causal", "pretrain", {}, "--start"),
        ("full-song", "pretrain", {"model.min_seconds": 30}, "lasts 30 s"),
        ("pretrain", "pretrain", {"model.config.hop_length": 200}, "hop of 240"),
        ("pretrain", "pretrain", {"model.config.hidden_size": 50}, "hidden_size"),
        ("pretrain", "pretrain", {"model.masking.share": 1}, "share"),
        ("quantizer", "pretrain", {"model.quantizer_layer": 3}, "at most 2"),
        ("quantizer", "pretrain", {"model.quantizer_layer": 2, "model.codebook_dim": 200}, "at most 140"),
        ("quantizer", "pretrain", {"model.quantizer_layer": 1}, "needs quantizer_layer 2"),
        ("pretrain", "pretrain", {"model.hearing.highest_hertz": 20_000}, "up to 12000"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_the_cause(course, tmp_path, stage, data, settings, cause):
    start = course.model("pretrain") if stage in ("full-song", "quantizer") else None
    with pytest.raises(InputError, match=cause):
        STAGES[stage].build("nano", course.data(data), tmp_path, start, settings=settings)
