import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sheetsage2.training import STAGES
from tests.training import SHARDED, TWO_RANKS, assert_same_weights, finished, kill_after_a_checkpoint, weights
from yue2_base import InputError
from yue2_base.training.callbacks import WholeCheckpoints
from yue2_base.training.shards import prepare
from yue2_base.training.stages import _laid_over, flags
from yue2_base.training.task import Optimisation

TOY = Path(__file__).parent / "toy"


@pytest.fixture
def stage(monkeypatch):
    monkeypatch.syspath_prepend(TOY)
    monkeypatch.setenv("PYTHONPATH", str(TOY))
    from toy_stage import LINE

    return LINE


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    def points(song):
        inputs = torch.randn(9, 2, generator=torch.Generator().manual_seed(int(song.name)))
        return {"points": torch.cat([inputs, inputs @ torch.tensor([[2.0], [-1]])], dim=1)}

    folder = tmp_path_factory.mktemp("points")
    prepare([SimpleNamespace(name=str(n), stamp="") for n in range(7)], folder, {"inputs": 2}, points, progress=False)
    return folder


def line(data, output, settings, *more):
    """As a script, like an installed command. With -m, Python may replace the exit status of a Ctrl-C."""
    start = [sys.executable, TOY / "toy_stage/__main__.py", "train", "line", "--recipe", "nano"]
    return [*start, "--data", data, "--output", output, *flags(settings), *more]


@pytest.mark.parametrize(("is_native", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_a_cpu_trains_in_bfloat16_only_if_it_has_the_instructions(
    stage, data, tmp_path, monkeypatch, is_native, precision
):
    monkeypatch.setattr("yue2_base.training.fitting.supports_onednn_matmul", lambda _: is_native)
    settings = {"trainer.precision": "bf16-mixed", "trainer.accelerator": "cpu"}
    assert stage.build("nano", data, tmp_path, settings=settings).trainer.precision == precision


def test_a_run_learns_and_leaves_its_model_one_checkpoint_and_samples(stage, data, tmp_path):
    result = stage.train("nano", data, tmp_path, held_out=data, settings={"save_every": 60}, progress=False)
    assert result["steps"] == 100
    assert result["held_out/loss"] < 0.01
    assert "layers.0.weight" in weights(tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000100.ckpt"]
    tags = EventAccumulator(str(tmp_path / "logs")).Reload().Tags()
    assert {"loss", "learning_rate", "held_out/loss"} <= set(tags["scalars"])
    assert (tags["audio"], tags["images"], tags["tensors"]) == (["sound"], ["picture"], ["words/text_summary"])


@pytest.mark.slow
@pytest.mark.parametrize("muon", [False, True])
def test_a_finished_run_goes_on_as_if_it_had_been_longer(stage, data, tmp_path, muon):
    settings = {"model.optimisation.decay_steps": 20, "model.dropout": 0.2, "trainer.accumulate_grad_batches": 3}
    settings |= {"model.optimisation.muon": muon, "seed_everything": 20_240_101}
    whole, parts = tmp_path / "whole", tmp_path / "[pärts] *"
    for output, steps in [(whole, 20), (parts, 7), (parts, 20), (parts, 20)]:
        stage.train("nano", data, output, resume=True, settings=settings | {"trainer.max_steps": steps})
    assert_same_weights(whole, parts)
    assert len(list(parts.glob("checkpoints/*"))) == 1


@pytest.mark.slow
def test_muon_trains_the_blocks_matrices_and_adam_the_rest(stage, data, tmp_path):
    settings = {"model.optimisation": {"muon": True, "learning_rate": 0.1}, "trainer.max_steps": 200}
    run = stage.build("nano", data, tmp_path, held_out=data, settings=settings | {"save_every": 200})
    assert run.fit()["held_out/loss"] < 0.01
    state, layer = run.trainer.optimizers[0].state, run.model.layers[0]
    assert ("momentum_buffer" in state[layer.weight], "exp_avg" in state[layer.bias]) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_run_that_is_killed_and_resumed_ends_with_the_same_weights(stage, data, tmp_path, how, status):
    settings = {"model.dropout": 0.2, "trainer.accumulate_grad_batches": 3, "data.workers": int(status < 0)}
    command = line(data, tmp_path / "cut", settings, "--held-out", data, "--device", "cpu", "--offline")
    step, exit_status = kill_after_a_checkpoint(command, tmp_path / "cut", how)
    assert step < 100
    assert exit_status == status
    (tmp_path / "cut/checkpoints/.0123.partial").touch()
    for output in ("cut", "whole"):
        stage.train("nano", data, tmp_path / output, held_out=data, resume=True, settings=settings)
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")
    assert [path.name for path in (tmp_path / "cut/checkpoints").iterdir()] == ["step-000000100.ckpt"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [TWO_RANKS, SHARDED], ids=["ddp", "fsdp"])
def test_two_ranks_match_one_with_the_doubled_batch_across_a_resume(stage, data, tmp_path, ranks):
    settings = {"trainer.max_steps": 15, "model.optimisation.decay_steps": 15}
    alone = stage.train("nano", data, tmp_path / "one", held_out=data, settings=settings)
    settings |= ranks | {"data.batch_size": 2, "model.optimisation.activation_checkpointing": True}
    finished(line(data, tmp_path / "two", settings | {"trainer.max_steps": 6}))
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    python, *command = line(data, tmp_path / "two", settings, "--resume", "--held-out", data)
    together = finished([python, "-m", *torchrun, "--", *command])
    assert_same_weights(tmp_path / "one", tmp_path / "two", 1e-5)
    assert together["loss"] == pytest.approx(alone["loss"], rel=1e-3)
    assert together["held_out/loss"] == pytest.approx(alone["held_out/loss"], rel=1e-3)


@pytest.mark.slow
def test_a_new_phase_can_keep_the_optimiser_and_counts_its_own_steps(stage, data, tmp_path):
    steady = {"model.optimisation.warmup_steps": 0, "model.optimisation.final_learning_rate": None}
    stage.train("nano", data, tmp_path / "whole", settings=steady | {"trainer.max_steps": 12})
    stage.train("nano", data, tmp_path / "first", settings=steady | {"trainer.max_steps": 8})
    settings = steady | {"trainer.max_steps": 4, "keep_optimiser": True}
    assert stage.train("nano", data, tmp_path / "then", start=tmp_path / "first/model", settings=settings)["steps"] == 4
    assert_same_weights(tmp_path / "whole", tmp_path / "then")
    kept = shutil.copytree(tmp_path / "first/model", tmp_path / "first/kept")
    with pytest.raises(InputError, match="earlier run's optimiser"):
        stage.train("nano", data, tmp_path / "other", start=kept, settings=settings)


@pytest.mark.slow
def test_a_run_is_never_overwritten_nor_resumed_as_another(stage, data, tmp_path):
    stage.train("nano", data, tmp_path, settings={"trainer.max_steps": 2})
    with pytest.raises(InputError, match="--resume"):
        stage.train("nano", data, tmp_path)
    with pytest.raises(InputError, match=r"another model\.dropout"):
        stage.train("nano", data, tmp_path, resume=True, settings={"model.dropout": 0.5})
    for setting, cause in [({"model.optimisation.muon": True}, "muon"), ({"trainer.strategy": "fsdp"}, "fsdp")]:
        with pytest.raises(InputError, match=cause):
            stage.train("nano", data, tmp_path, resume=True, settings=setting)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(InputError, match="would be overwritten"):
        stage.train("nano", data, tmp_path, resume=True)


@pytest.mark.parametrize(("algorithm", "order"), [("norm", 2), ("value", torch.inf)])
def test_gradients_are_clipped_as_asked(stage, data, tmp_path, algorithm, order):
    clipping = {"trainer.gradient_clip_val": 0.01, "trainer.gradient_clip_algorithm": algorithm}
    run = stage.build("nano", data, tmp_path, settings=clipping | {"trainer.max_steps": 1})
    run.fit()
    gradient = torch.cat([weight.grad.flatten() for weight in run.model.parameters()])
    assert gradient.norm(order) == pytest.approx(0.01, rel=1e-3)


def test_of_two_runs_into_one_folder_the_second_is_refused(stage, data, tmp_path):
    first, second = (stage.build("nano", data, tmp_path, settings={"trainer.max_steps": 1}) for _ in range(2))

    def meanwhile(*_):
        with pytest.raises(InputError, match="another command is training"):
            second.fit()

    first.model.layers.register_forward_hook(meanwhile)
    first.fit()
    with pytest.raises(InputError, match="holds a run already"):
        second.fit()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on a file's size")
def test_a_checkpoint_that_finds_no_room_is_named_and_leaves_the_last_one(tmp_path):
    import resource

    (path := tmp_path / "last.ckpt").write_text("whole")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*last\.ckpt"):
            WholeCheckpoints().save_checkpoint({"weights": torch.zeros(2**19)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["whole"]


@pytest.mark.slow
def test_weights_that_are_not_finite_never_replace_a_checkpoint(stage, data, tmp_path):
    run = stage.build("nano", data, tmp_path)
    run.model.layers[0].bias.register_hook(lambda grad: grad * (torch.inf if run.trainer.global_step == 19 else 1))
    with pytest.raises(InputError, match="weights are not finite at step 20"):
        run.fit()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000010.ckpt"]


@pytest.mark.slow
def test_held_out_figures_do_not_depend_on_the_batch_size(stage, data, tmp_path):
    still = {"trainer.max_steps": 1, "model.optimisation": {"learning_rate": 0, "final_learning_rate": 0}}
    one, all_seven = (
        stage.train("nano", data, tmp_path / str(size), held_out=data, settings=still | {"data.batch_size": size})
        for size in (1, 7)
    )
    assert one["held_out/loss"] == pytest.approx(all_seven["held_out/loss"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"trainer.max_step": 5}, "max_step"),
        ({"trainer.max_steps": 0}, "at least 1"),
        ({"trainer.precision": "half"}, "precision"),
        ({"trainer.strategy": "fastest"}, "fastest"),
        ({"trainer.accelerator": "tpu"}, "torch_xla"),
        ({"data.batch_size": 0}, "batch_size"),
        ({"model.optimisation.learning_rate": -1}, "negative"),
        ({"model.optimisation.learning_rate": 1e30}, "not finite at step"),
    ],
)
def test_bad_settings_are_refused_by_name(stage, data, tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        stage.train("nano", data, tmp_path, settings=settings)
    assert not (tmp_path / "model").exists()


def test_a_recipe_is_read_as_people_save_it(stage, data, tmp_path):
    text = "data:\r\n  # größer\r\ntrainer:\r\n  max_steps: 3\r\n"
    (tmp_path / "mine.yaml").write_text(text, "utf-16", newline="")
    copy = shutil.copytree(data, tmp_path / "歌 🎵")
    run = stage.build(["NANO", tmp_path / "mine.yaml"], copy, tmp_path)
    assert (run.trainer.max_steps, run.trainer.gradient_clip_val, run.datamodule.batch_size) == (3, 1, 4)
    (tmp_path / "mine.yaml").write_text("trainer: [")
    for recipe, cause in [(tmp_path / "mine.yaml", "not valid YAML"), ("large", "choose nano")]:
        with pytest.raises(InputError, match=cause):
            stage.build(recipe, data, tmp_path)


def test_the_joint_schedule_reaches_the_rate_at_which_the_paper_starts_to_anneal():
    joint = Optimisation(3e-4, warmup_steps=5000, final_learning_rate=1e-4, decay_steps=150_000)
    assert joint.rate(40_000, 40_000) == pytest.approx(2.726e-4, abs=5e-8)
    assert [joint.rate(step, 40_000) for step in (2499, 4999, 200_000)] == pytest.approx([1.5e-4, 3e-4, 1e-4])


def test_a_later_recipe_can_turn_a_part_off(tmp_path):
    (tmp_path / "mine.yaml").write_text("model: {adapters: null}")
    below, above = (STAGES["transcriber"]._recipe(name) for name in ("paper", tmp_path / "mine.yaml"))
    assert below["model"]["adapters"]
    assert _laid_over(below, above)["model"]["adapters"] is None
