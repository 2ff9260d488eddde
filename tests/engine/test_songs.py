"""Whole songs on the paged graph runner, with plain operators and imitated capture, against the eager runner."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.engine.support import assert_same_song, get_execution_modes
from tests.support import assert_within
from yue2 import BatchError, SongRequest
from yue2.inference import memory, offloading, streaming
from yue2_base.inference import graph_runner, paged_kv_cache
from yue2_base.inference.decode_operators import DecodeOperators
from yue2_base.inference.execution import ExecutionMode

REQUESTS = [
    SongRequest("folk", "la", cfg_scale=1.5),
    SongRequest("rock", "na", "off"),
    SongRequest("folk", "la", seed=1),
]
GRAPH_MODE = ExecutionMode("torch-graph")


@pytest.fixture(autouse=True)
def use_small_sizes(monkeypatch):
    """Short songs then cross page borders, grow the pool and take several bursts, windows and graphs."""
    monkeypatch.setattr(paged_kv_cache, "PAGE_SIZE", 16)
    monkeypatch.setattr(paged_kv_cache, "MIN_GROWTH_PAGES", 2)
    monkeypatch.setattr(graph_runner.GraphModelRunner, "max_step_count", 4)
    monkeypatch.setattr(memory, "VAE_BYTES_PER_FRAME", 2**10)
    for name, frame_count in {"FIRST_WINDOW_FRAMES": 16, "WINDOW_FRAMES": 16, "MARGIN_FRAMES": 2}.items():
        monkeypatch.setattr(streaming, name, frame_count)


@pytest.fixture(scope="module")
def eager_pipeline(create_pipeline):
    pipeline = create_pipeline()
    assert pipeline._models.runner.execution_mode == "eager"
    return pipeline


@pytest.fixture(scope="module")
def eager_songs(eager_pipeline):
    return eager_pipeline.batch(REQUESTS, batch_size=1)


@pytest.fixture(params=["ample_budget", "tight_budget"])
def graph_pipeline(request, create_pipeline, eager_pipeline, eager_songs, use_execution_modes, monkeypatch):
    """The tight budget cannot hold both experts and the VAE, so each song offloads weights that graphs refer to."""
    planner, budget_gib = eager_pipeline._models.memory, None
    if request.param == "tight_budget":
        budget_gib = planner.count_bytes([memory.VAE, "token_expert"], 800 * planner.kv_bytes_per_token) / memory.GIB
        # As the pinned embedding of CUDA, and unlike a read from the file, this can be captured.
        monkeypatch.setattr(offloading, "MemoryMappedEmbedding", lambda read, _: nn.Embedding.from_pretrained(read()))
    use_execution_modes(GRAPH_MODE)
    pipeline = create_pipeline(memory_budget_gib=budget_gib)
    yield pipeline
    runner, resident_modules = pipeline._models.runner, pipeline._models.offloader.resident_modules
    assert (runner.execution_mode, runner.cache.sequences) == (GRAPH_MODE.name, [])
    assert (resident_modules == set(memory.OFFLOADABLE_MODULES)) == (budget_gib is None)


def test_a_batch_gives_the_songs_of_the_eager_runner(graph_pipeline, eager_songs):
    for song, expected in zip(graph_pipeline.batch(REQUESTS, batch_size=2), eager_songs, strict=True):
        assert_same_song(song, expected)
        assert get_execution_modes(song) == {GRAPH_MODE.name}


def test_retakes_and_extensions_are_those_of_the_eager_runner(graph_pipeline, eager_pipeline, eager_songs):
    song = eager_songs[0]
    assert_same_song(graph_pipeline.retake(song, 0.12, 0.28), eager_pipeline.retake(song, 0.12, 0.28))
    assert_same_song(graph_pipeline.extend(song), eager_pipeline.extend(song))


def test_a_stream_is_that_of_the_eager_runner(graph_pipeline, eager_pipeline):
    options = {"cfg_scale": 1.5, "semantic_sampling": {"min_tokens": 24, "max_tokens": 24}}
    blocks, expected = (list(pipeline.stream("folk", "la", **options)) for pipeline in (graph_pipeline, eager_pipeline))
    assert_within(np.concatenate(blocks), np.concatenate(expected), 3e-4)


def test_graphs_follow_a_lora_that_is_loaded_between_songs(create_pipeline, eager_songs, use_execution_modes, tmp_path):
    delta = torch.randn(48, 80, generator=torch.Generator().manual_seed(0))
    save_file({"model.layers.0.mlp.down_proj.diff": delta}, tmp_path / "adapter")
    (pipeline := create_pipeline()).load_lora(tmp_path / "adapter")
    expected = pipeline(**REQUESTS[1].to_dict())
    assert expected.semantic.tokens != eager_songs[1].semantic.tokens
    use_execution_modes(GRAPH_MODE)
    pipeline.unload_lora()
    assert_same_song(pipeline(**REQUESTS[1].to_dict()), eager_songs[1])
    pipeline.load_lora(tmp_path / "adapter")
    assert_same_song(song := pipeline(**REQUESTS[1].to_dict()), expected)
    assert get_execution_modes(song) == {GRAPH_MODE.name}


def test_no_graph_outlives_the_weights_that_it_reads(create_pipeline, eager_songs, use_execution_modes):
    use_execution_modes(GRAPH_MODE)
    pipeline = create_pipeline()
    pipeline(**REQUESTS[1].to_dict())
    offloader = pipeline._models.offloader
    weights = list(offloader.model.token_expert.parameters())
    offloader._set_resident_modules(set())  # Without a resize of the cache, which would also discard the graphs.
    for weight in weights:
        weight.fill_(torch.nan)  # On a GPU, other tensors would reuse their memory.
    assert_same_song(pipeline(**REQUESTS[1].to_dict()), eager_songs[1])


def test_a_flow_does_not_stall_the_tokens_of_another_song(create_pipeline, use_execution_modes):
    use_execution_modes(GRAPH_MODE)
    pipeline, events = create_pipeline(score_tokens=20), []
    with pipeline.model.velocity_head.register_forward_hook(lambda *_: events.append("flow")):
        pipeline.batch(REQUESTS[:2], batch_size=2, on_token=lambda *_: events.append("token"))
    first, second, *_ = (index for index, event in enumerate(events) if event == "flow")
    assert "token" in events[first:second]


def test_a_cancellation_callback_that_raises_ends_only_its_song(eager_pipeline, eager_songs):
    poll_counts = [0, 0]

    def poll(index):
        poll_counts[index] += 1
        if index == 1 and poll_counts[1] == failing_poll:
            raise KeyError("callback")
        return False

    failing_poll = None
    eager_pipeline.batch(REQUESTS[:2], batch_size=2, cancelled=poll)
    failing_poll, poll_counts = poll_counts[1] - 1, [0, 0]  # The scheduler's, before the VAE runs.
    with pytest.raises(BatchError, match="1 of 2") as failure:
        eager_pipeline.batch(REQUESTS[:2], batch_size=2, cancelled=poll)
    assert_same_song(failure.value.outcomes[0], eager_songs[0])


def test_running_out_of_memory_ends_one_song_and_names_the_budget(create_pipeline, eager_songs, use_execution_modes):
    use_execution_modes(GRAPH_MODE, ExecutionMode("torch-eager", uses_graph=False))
    pipeline, errors = create_pipeline(memory_budget_gib=3), [torch.OutOfMemoryError("CUDA out of memory")]

    def fail_once(*_):
        if errors:
            raise errors.pop()

    with pipeline.model.velocity_head.register_forward_hook(fail_once), pytest.raises(BatchError) as failure:
        pipeline.batch(REQUESTS[:2], batch_size=2)
    song, error = failure.value.outcomes
    assert_same_song(song, eager_songs[0])
    assert all(text in str(error) for text in ("budget of 3 GiB", "memory_budget_gib", "CUDA out of memory"))
    runner = pipeline._models.runner
    assert (runner.execution_mode, runner.cache.allocator.min_page_count) == (GRAPH_MODE.name, 1)


class FaultyOperators(DecodeOperators):
    """Plain operators that raise, or give a wrong result, in one kind of pass."""

    def __init__(self, faulty_pass, fault):
        self.faulty_pass, self.fault = faulty_pass, fault

    def is_faulty(self, name):
        if name == self.faulty_pass and self.fault == "error":
            raise RuntimeError("the kernel\ndoes not compile")
        return name == self.faulty_pass

    def append_and_attend(self, qkv, layout, cached):
        output = DecodeOperators().append_and_attend(qkv, layout, cached)
        return -output if self.is_faulty("decode") else output

    def sample_tokens(self, logits, *args):
        super().sample_tokens(-logits if self.is_faulty("sampler") else logits, *args)

    def split_heads(self, qkv, layout):
        queries, keys, values = super().split_heads(qkv, layout)
        is_flow = len(qkv) == 12  # Ten frames and two empty slots.
        return queries, keys, -values if self.is_faulty("flow" if is_flow else "prefill") else values


def create_faulty_mode(name, faulty_pass, fault):
    mode = ExecutionMode(name, uses_triton=True)
    mode.operators = FaultyOperators(faulty_pass, fault)
    return mode


@pytest.mark.parametrize("fault", ["error", "mismatch"])
@pytest.mark.parametrize("faulty_pass", ["prefill", "decode", "sampler", "flow"])
def test_a_fault_falls_back_with_one_log_line(
    create_pipeline, eager_songs, use_execution_modes, caplog, faulty_pass, fault
):
    use_execution_modes(create_faulty_mode("fast", faulty_pass, fault), GRAPH_MODE)
    pipeline = create_pipeline()
    assert_same_song(song := pipeline(**REQUESTS[1].to_dict()), eager_songs[1])
    (line,) = [record.message for record in caplog.records if record.name == graph_runner.__name__]
    assert all(text in line for text in ("fast failed", "using torch-graph"))
    assert ("the kernel does not compile" if fault == "error" else faulty_pass) in line
    assert song.timing["semantic"]["execution"] == ("fast" if faulty_pass == "flow" else GRAPH_MODE.name)
    assert song.timing["execution"] == GRAPH_MODE.name


def test_the_fallback_continues_to_the_first_mode_that_works(create_pipeline, eager_songs, use_execution_modes, caplog):
    modes = [create_faulty_mode("fastest", "prefill", "error"), create_faulty_mode("fast", "decode", "mismatch")]
    use_execution_modes(*modes, GRAPH_MODE, ExecutionMode("torch-eager", uses_graph=False))
    assert_same_song(song := create_pipeline()(**REQUESTS[1].to_dict()), eager_songs[1])
    assert get_execution_modes(song) == {GRAPH_MODE.name}
    assert len([record for record in caplog.records if record.name == graph_runner.__name__]) == 2


def test_an_error_that_every_mode_raises_does_not_slow_later_songs(create_pipeline, use_execution_modes):
    use_execution_modes(GRAPH_MODE, ExecutionMode("torch-eager", uses_graph=False))
    pipeline = create_pipeline()
    with pipeline.model.velocity_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        pipeline(**REQUESTS[1].to_dict())
    assert get_execution_modes(pipeline(**REQUESTS[1].to_dict())) == {GRAPH_MODE.name}
