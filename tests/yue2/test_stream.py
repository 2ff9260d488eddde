from contextlib import closing

import numpy as np
import pytest
import torch

from tests.support import assert_within
from yue2 import SongRequest, create_job
from yue2.inference import flow, streaming
from yue2.inference.job import GenerationState
from yue2.inference.request_context import RequestContext
from yue2.inference.session import SongSession
from yue2.inference.synthesis import FlowSolver


def exactly(count):
    return {"min_tokens": count, "max_tokens": count}


def test_blocks_come_early_add_up_to_the_song_and_join_without_a_click(pipe):
    tokens, blocks, heard_by = [], [], []
    for block in pipe.stream(
        "folk", "la", semantic_sampling=exactly(820), on_token=lambda *token: tokens.append(token)
    ):
        assert torch.is_grad_enabled()
        blocks.append(block)
        heard_by.append(sum(phase == "semantic" for phase, _ in tokens))
    song = pipe("folk", "la", semantic_sampling=exactly(820))
    audio = np.concatenate(blocks)
    assert sorted(set(heard_by)) == [275, 775, 820]
    assert [token - 151853 for phase, token in tokens if phase == "semantic"] == song.semantic.tokens
    assert (audio.shape, audio.dtype) == (song.audio.shape, np.float32)
    steps = np.abs(np.diff(audio, axis=0)).max(axis=1)
    for join in [*np.cumsum([len(block) for block in blocks[:-1]]), 250 * 1920, 750 * 1920]:
        neighbours = np.delete(steps[max(join - 1921, 0) : join + 1920], min(join - 1, 1920))
        assert steps[join - 1] <= neighbours.max()


@pytest.mark.parametrize("frames", [1, 30, 275])
def test_a_song_that_fits_one_window_is_not_approximated(pipe, frames):
    options = {"cot": "off", "semantic_sampling": exactly(frames)}
    assert_within(np.concatenate(list(pipe.stream("folk", "la", **options))), pipe("folk", "la", **options).audio, 3e-4)


@pytest.mark.parametrize("frames", [25, 26, 44, 45, 46, 70])
def test_windows_of_any_length_decode_as_one_piece(pipe, monkeypatch, frames):
    for name, size in {"FIRST_WINDOW_FRAMES": 20, "WINDOW_FRAMES": 20, "MARGIN_FRAMES": 5}.items():
        monkeypatch.setattr(streaming, name, size)
    job = create_job(
        SongRequest("folk", "la"), pipe.generation_config.with_sampling(None, exactly(frames)), streamed=True
    )
    blocks = []
    song = pipe._engine.run(pipe._engine.generate_song(job, GenerationState(), RequestContext(on_audio=blocks.append)))
    assert song.latents.shape == (frames, 64)
    assert np.array_equal(np.concatenate(blocks), song.audio)
    assert_within(song.audio, pipe.decode(song.latents), 1e-4)


@torch.inference_mode()
def test_fixed_frames_stay_and_condition_the_others(pipe):
    noise, prefix = flow.sample_noise(12, 64, 0), pipe.plan("folk", "la", cot="off").prefix
    known = [flow.sample_noise(4, 64, seed) for seed in (1, 2)]
    with closing(SongSession(pipe._models, RequestContext())) as session:
        solver = FlowSolver(session, session.sequence, prefix, 2, lambda _: None)
        first, second = (pipe._engine.run(solver.solve_chunk([5] * 12, noise, frames)) for frames in known)
    assert torch.equal(first[:4], known[0])
    assert torch.dist(first[4:], second[4:]) > 0.01


def test_a_stream_reports_errors_and_can_be_dropped(pipe):
    with pytest.raises(InterruptedError):
        next(pipe.stream("folk", "la", cancelled=lambda: True))
    before = pipe("folk", "la").audio
    next(pipe.stream("folk", "la", semantic_sampling=exactly(300)))
    assert np.array_equal(pipe("folk", "la").audio, before)
