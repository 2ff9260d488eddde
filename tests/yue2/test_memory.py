import gc
import re
import weakref

import numpy as np
import pytest
from torch import nn

from tests.support import assert_refused, run
from yue2 import GenerationConfig, SongRequest, create_job
from yue2.inference import memory
from yue2.inference.offloading import GENERATOR_MODULES
from yue2_base import InputError

GIB = 2**30
REQUESTS = [SongRequest("folk", "la la", seed=1), SongRequest("rock", "na", "off"), SongRequest("pop", "", "melody")]


@pytest.fixture(scope="module")
def tight(pipe):
    """A budget with room for the token expert, its larger head and the caches of a few short songs."""
    planner = pipe._models.memory
    return planner.count_bytes(["token_expert", "score_head"], 2000 * planner.kv_bytes_per_token) / GIB


@pytest.fixture
def small_vae_tiles(monkeypatch):
    """The estimate is that of the released VAE, which dwarfs the tiny generator."""
    monkeypatch.setattr(memory, "VAE_BYTES_PER_FRAME", 2**14)


def list_loaded_modules(pipe):
    """The offloadable modules that really have their weights."""
    model = pipe._models.offloader.model
    states = {name: model.get_submodule(name).state_dict() for name in GENERATOR_MODULES}
    return {name for name, state in states.items() if state and not any(value.is_meta for value in state.values())}


def test_with_room_to_spare_all_weights_stay_and_tiles_are_large(make_pipe, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 16 * GIB)
    pipe = make_pipe()
    pipe("folk", "la la")
    assert (list_loaded_modules(pipe), pipe.vae_core_frames, pipe.memory_budget_gib) == (GENERATOR_MODULES, 1024, 16)


@pytest.mark.usefixtures("small_vae_tiles")
def test_a_tight_budget_changes_no_song_alone_in_a_batch_or_streamed(pipe, make_pipe, tight):
    small = make_pipe(memory_budget_gib=tight)
    songs = [small(**REQUESTS[0].to_dict()), *small.batch(REQUESTS[1:], batch_size=2)]
    for song, expected in zip(songs, [pipe(**REQUESTS[0].to_dict()), *pipe.batch(REQUESTS[1:])], strict=True):
        assert song.semantic.tokens == expected.semantic.tokens
        np.testing.assert_array_equal(song.latents, expected.latents)
    np.testing.assert_array_equal(*(np.concatenate(list(each.stream("folk", "la"))) for each in (small, pipe)))
    assert "token_embedding" not in list_loaded_modules(small)
    assert small.vae_core_frames == 128
    assert isinstance(small.model.token_embedding, nn.Embedding)


@pytest.mark.usefixtures("small_vae_tiles")
def test_a_module_is_offloaded_only_if_the_budget_requires_it(pipe, make_pipe, tight):
    def list_modules_after_the_flow(budget):
        small = make_pipe(memory_budget_gib=budget)
        long = {"min_tokens": 400, "max_tokens": 400}
        small.synthesize(small.generate_semantic(small.plan("folk", "la", cot="melody"), sampling=long))
        return list_loaded_modules(small)

    assert list_modules_after_the_flow(tight) == {"token_expert", "code_head", "acoustic_expert"}
    larger_budget = tight + 0.5 * pipe._models.memory.module_bytes["token_embedding"] / GIB
    assert list_modules_after_the_flow(larger_budget) == GENERATOR_MODULES - {"token_embedding"}


def test_an_impossible_budget_is_refused_before_any_weight_is_read_with_a_figure_that_works(make_pipe):
    small = make_pipe(memory_budget_gib=0.25)
    for call in (small, small.stream, lambda *texts: small.batch([SongRequest(*texts)])):
        with pytest.raises(InputError, match=r"0\.25 GiB is too small") as refusal:
            call("folk", "la")
    assert not small.load_timing
    needed = float(re.search(r"longest allowed ([\d.]+) GiB", str(refusal.value))[1])
    assert len(make_pipe(memory_budget_gib=needed)("folk", "la").audio)


def test_the_command_refuses_it_too_and_starts_no_song(model_dir, vae_dir, tmp_path):
    result = run("yue2", "generate", "--model", model_dir, "--vae", vae_dir, "--budget", 0.25, "--output", tmp_path)
    assert_refused(result, "too small", "needs")
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("small_vae_tiles")
def test_a_budget_for_short_songs_only_is_announced_and_never_exceeded(make_pipe, tight, caplog):
    small = make_pipe(memory_budget_gib=tight, generation_config=GenerationConfig(ode_steps=1))
    with pytest.raises(InputError, match="outgrown") as refusal:
        small("folk", "la " * 3000)
    assert "the longest song allowed needs" in caplog.text
    longest = small._models.memory.estimate_song_bytes(memory.SongSize(1024 + 4096, 9000))
    assert float(re.search(r"up to ([\d.]+) GiB", str(refusal.value))[1]) * GIB >= longest


@pytest.mark.usefixtures("small_vae_tiles")
def test_changes_to_the_model_outlast_a_tight_budget(make_pipe, tight):
    small = make_pipe(memory_budget_gib=tight)
    before = small("folk", "la").latents
    small.model.token_embedding.weight.mul_(2)
    assert not np.array_equal(small("folk", "la").latents, before)


@pytest.mark.usefixtures("small_vae_tiles")
def test_the_batch_shrinks_to_the_budget(pipe, make_pipe):
    jobs = [create_job(REQUESTS[0], GenerationConfig())]
    song_bytes = (1024 + 4096 + 9000 + 256) * 2 * 3 * 2 * 16 * 4
    budgets = [
        (pipe._models.memory.estimate_song_bytes(memory.SongSize(1024 + 4096, 9000)) + more * song_bytes) / GIB
        for more in (0.5, 2.5, 50)
    ]
    assert [make_pipe(memory_budget_gib=budget)._engine.get_max_batch_size(jobs) for budget in budgets] == [1, 3, 8]


def test_a_dropped_pipeline_frees_its_weights_at_once(make_pipe):
    pipe = make_pipe()
    pipe.plan("folk", "la")
    model = weakref.ref(pipe.model)
    gc.disable()
    try:
        del pipe
        assert model() is None
    finally:
        gc.enable()
