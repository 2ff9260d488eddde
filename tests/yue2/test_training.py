import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import assert_within, command_line
from tests.training import SHARDED, TWO_RANKS, assert_same_weights, finished, weights
from tests.yue2.training_songs import LATENTS, SIZES, prepared, song
from yue2 import GenerationConfig, YuE2Pipeline
from yue2.lora import adapted
from yue2.training import STAGES
from yue2_base import InputError
from yue2_base.checkpoints import Checkpoint
from yue2_base.training.stages import flags

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "repetition_penalty": 1, "min_tokens": 1, "max_tokens": 200}
PLAIN = {"full": 1, "no_planning": 0, "melody_only": 0, "drop_style": 0, "drop_lyrics": 0, "drop_both": 0}
PLAIN |= {"no_codes": 0, "time_mean": 0, "time_spread": 1}
QUIET = {"trainer.logger": False}
UNAIDED = {"model.guide.weight": 0, "model.optimisation.muon": False, "trainer.precision": "32-true"}


def settings(steps, rate=3e-3, **more):
    schedule = {"warmup_steps": min(10, steps // 10), "learning_rate": rate, "final_learning_rate": rate / 10}
    return {"trainer.max_steps": steps, "model.optimisation": schedule, "model.mixture": PLAIN} | UNAIDED | more


@pytest.fixture(scope="module")
def data(tmp_path_factory, vae_dir):
    return prepared(tmp_path_factory.mktemp("songs"), range(3), vae_dir)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, data):
    runs = tmp_path_factory.mktemp("runs")
    sizes = {"model.sizes": SIZES, "model.text_tokenizer": 400, "model.unit_scale": False}
    STAGES["pretrain"].train("nano", data, runs / "pretrain", settings=settings(300, 5e-3) | sizes)
    STAGES["joint"].train("nano", data, runs / "joint", start=runs / "pretrain/model", settings=settings(400))
    STAGES["anneal"].train("nano", data, runs / "anneal", start=runs / "joint/model", settings=settings(50, 3e-4))
    return runs


def performed(run, vae_dir, number):
    """Whether the export writes this song's score and codes, and the mean squared error of its latents."""
    options = {"vae": vae_dir, "dtype": "float32", "generation_config": GenerationConfig(GREEDY, GREEDY, 8)}
    wanted = song(number)
    made = YuE2Pipeline.from_pretrained(run / "model", progress=False, **options)(wanted.style, wanted.lyrics)
    error = np.square(made.latents - LATENTS[made.semantic.tokens].numpy()).mean()
    return made.abc == wanted.score.to_abc(), made.semantic.tokens == wanted.codes.tolist(), error


@pytest.mark.parametrize("number", range(3))
def test_each_phase_learns_its_part_of_a_song(runs, vae_dir, number):
    *tokens, untrained = performed(runs / "pretrain", vae_dir, number)
    assert tokens == [True, True]
    assert untrained > 1
    for phase in ("joint", "anneal"):
        *tokens, error = performed(runs / phase, vae_dir, number)
        assert tokens == [True, True]
        assert error < 0.2


def test_the_acoustic_expert_starts_as_a_copy_of_the_token_expert(runs):
    tensors = weights(runs / "pretrain")
    for name in ("self_attn.q_proj.weight", "mlp.down_proj.weight", "input_layernorm.weight"):
        assert torch.equal(tensors[f"model.layers.1.nar_{name}"], tensors[f"model.layers.1.{name}"])


def test_a_score_and_a_song_are_logged(runs):
    tags = EventAccumulator(str(runs / "joint/logs")).Reload().Tags()
    assert (tags["audio"], tags["tensors"]) == (["song"], ["score/text_summary"])
    assert {"score", "codes", "flow"} <= set(tags["scalars"])


def test_the_joint_loss_weighs_tokens_by_a_quarter(runs, data, tmp_path):
    run = STAGES["joint"].build("nano", data, tmp_path, start=runs / "pretrain/model", settings=settings(1))
    examples, random = run.model.examples(run.datamodule.songs), np.random.default_rng(0)
    row = examples.make(examples.epoch(random)[0], random)
    first_code = run.model.model.config.vocabulary.music_end
    row = [example._replace(targets=example.targets.where(example.targets < first_code, -100)) for example in row]
    row = [example._replace(tokens=example.tokens.flip(0)) for example in row]
    losses = {name: value.item() for name, value in run.model(row).items()}
    assert losses["score"] > 1
    assert losses["loss"] == pytest.approx(0.25 * losses["score"] + losses["flow"])


def fine_tune(runs, data, output, steps, **more):
    lora = {"model.adapters": {"rank": 16, "alpha": 24}, "data.batch_size": 1} | QUIET | more
    chosen = {key: value for key, value in (settings(steps, 1e-2) | lora).items() if "guide" not in key}
    return STAGES["lora"].train("nano", data, output, start=runs / "anneal/model", settings=chosen)


def changed(run, runs):
    before = weights(runs / "anneal")
    return {name for name, tensor in weights(run).items() if not torch.equal(tensor, before[name])}


def test_adapters_learn_a_new_song_and_are_saved_alone_and_merged(runs, vae_dir, tmp_path):
    assert performed(runs / "anneal", vae_dir, 3)[:2] == (False, False)
    fine_tune(runs, prepared(tmp_path / "data", [3]), tmp_path, 250)
    *tokens, error = performed(tmp_path, vae_dir, 3)
    assert tokens == [True, True]
    assert error < 0.3
    adapter, merged, before = weights(tmp_path, "adapter.safetensors"), weights(tmp_path), weights(runs / "anneal")
    assert safe_open(tmp_path / "model/adapter.safetensors", "pt").metadata() == {"rank": "16", "alpha": "24.0"}
    loaded = adapted(Checkpoint(runs / "anneal/model"), tmp_path / "model/adapter.safetensors", 1, 1)
    torch.testing.assert_close({name: loaded.read(name) for name in merged}, merged)
    assert len(changed(tmp_path, runs)) == len(adapter) // 2 == 2 * 2 * 7
    for name in changed(tmp_path, runs):
        down, up = (adapter[name.replace(".weight", f".lora_{factor}.weight")] for factor in "AB")
        assert_within(merged[name], before[name] + 1.5 * up @ down, 1e-5)


def test_without_codes_adapters_still_learn_to_write_a_score(runs, vae_dir, tmp_path):
    data = prepared(tmp_path / "data", [3], has_codes=False)
    fine_tune(runs, data, tmp_path, 80)
    assert performed(tmp_path, vae_dir, 3)[0]
    assert not any("nar_" in name for name in changed(tmp_path, runs))
    with pytest.raises(InputError, match="--tokenizer"):
        fine_tune(runs, data, tmp_path / "other", 1, **{"model.experts": "acoustic"})


def test_the_acoustic_expert_can_be_adapted_alone_in_half_precision(runs, data, tmp_path):
    half = {"model.dtype": "bfloat16", "trainer.precision": "bf16-mixed"}
    half |= {"model.optimisation.activation_checkpointing": True, "model.experts": "acoustic"}
    assert fine_tune(runs, data, tmp_path, 3, **half)["flow"] < 1
    adapter = weights(tmp_path, "adapter.safetensors")
    assert all("nar_" in name and tensor.any() and tensor.dtype == torch.float32 for name, tensor in adapter.items())


def test_a_run_that_ends_early_is_merged_but_never_onto_other_weights(runs, data, tmp_path):
    start, chosen = shutil.copytree(runs / "anneal/model", tmp_path / "start"), {"trainer.max_steps": 2} | QUIET
    STAGES["lora"].train("nano", data, tmp_path, start=start, settings=chosen)
    merged = (tmp_path / "model/model.safetensors").read_bytes()
    (tmp_path / "model/model.safetensors").unlink()
    STAGES["lora"].train("nano", data, tmp_path, start=f"{start}/", resume=True, settings=chosen)
    assert (tmp_path / "model/model.safetensors").read_bytes() == merged
    shutil.copytree(runs / "joint/model", start, dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"another model\.start"):
        STAGES["lora"].train("nano", data, tmp_path, start=start, resume=True, settings=chosen)


def test_pretraining_never_resumes_under_another_text_tokenizer(runs, tmp_path):
    run, others = shutil.copytree(runs / "pretrain", tmp_path / "run"), prepared(tmp_path / "data", range(3, 9))
    chosen = (
        settings(301, 5e-3) | {"model.sizes": SIZES, "model.text_tokenizer": 400, "model.unit_scale": False} | QUIET
    )
    with pytest.raises(InputError, match=r"another model\.text_tokenizer"):
        STAGES["pretrain"].train("nano", others, run, resume=True, settings=chosen)
    chosen["model.text_tokenizer"] = run / "model"
    assert STAGES["pretrain"].train("nano", others, run, resume=True, settings=chosen)["steps"] == 301


def test_a_run_that_is_resumed_ends_with_the_same_weights(runs, data, tmp_path):
    for output, steps in [("cut", 5), ("cut", 12), ("whole", 12)]:
        start, chosen = runs / "pretrain/model", {"trainer.max_steps": steps} | QUIET | UNAIDED
        STAGES["joint"].train("nano", data, tmp_path / output, start=start, resume=True, settings=chosen)
    assert_same_weights(tmp_path / "whole", tmp_path / "cut", 1e-6)


@pytest.mark.parametrize("ranks", [TWO_RANKS, SHARDED], ids=["ddp", "fsdp"])
def test_two_ranks_match_one_with_the_doubled_batch(runs, data, tmp_path, ranks):
    """With the paper's recipe, in which a rank's row may have no score, no codes or no targets at all."""
    chosen = {"trainer.max_steps": 4, "trainer.precision": "32-true", "trainer.accumulate_grad_batches": 2} | QUIET
    chosen |= {"model.optimisation.warmup_steps": 0, "model.context": 180, "data.workers": 0}
    start, alone = runs / "pretrain/model", {"trainer.strategy": "auto", "data.batch_size": 2}
    STAGES["joint"].train("paper", data, tmp_path / "one", start=start, settings=chosen | alone)
    line = ["train", "joint", "--recipe", "paper", "--data", data, "--start", start, "--output", tmp_path / "two"]
    finished(command_line("yue2", *line, *flags(chosen | ranks)))
    assert_same_weights(tmp_path / "one", tmp_path / "two", 2e-5)
    assert (weights(tmp_path / "one")["llm2vae.weight"] - weights(runs / "pretrain")["llm2vae.weight"]).max() > 5e-4


def test_the_papers_three_phases_follow_each_other_under_fsdp(data, model_dir, tmp_path):
    chosen = SHARDED | QUIET | {"trainer.max_steps": 2, "trainer.accumulate_grad_batches": 1, "data.workers": 0}
    before = ["--model.text_tokenizer=300", *flags({"model.sizes": SIZES})]
    for phase in ("pretrain", "joint", "anneal"):
        line = ["train", phase, "--recipe", "paper", "--data", data, "--output", tmp_path / phase, *before]
        result = finished(command_line("yue2", *line, *flags(chosen)))
        before = ["--start", result["model"]]
    assert (result["steps"], result["learning_rate"]) == (2, pytest.approx((2.726e-4 + 3e-5) / 2))


def test_songs_of_another_codebook_are_refused(runs, model_dir, data, tmp_path):
    with pytest.raises(InputError, match=r"codebook_size 32768, but .* was prepared with 16"):
        STAGES["lora"].train("released", data, tmp_path, start=model_dir)
    with pytest.raises(InputError, match="--start"):
        STAGES["joint"].train("nano", data, tmp_path)
