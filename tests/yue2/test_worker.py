from concurrent.futures import CancelledError
from contextlib import closing
from functools import partial
from threading import Event

import numpy as np
import pytest

from yue2 import SongRequest, SongResult, Worker, create_job
from yue2_base import InputError


def create_job_factory(pipe, name, frames=12, **fields):
    generation = pipe.generation_config.with_sampling(None, {"min_tokens": frames, "max_tokens": frames})
    return partial(create_job, SongRequest("folk", "la", id=name, **fields), generation)


def test_songs_that_join_at_any_time_are_the_songs_made_alone(pipe, tmp_path):
    with closing(Worker(pipe, batch_size=2)) as worker:
        futures = [
            worker.submit_song(create_job_factory(pipe, f"s{seed}", 5 + 7 * seed, seed=seed), tmp_path)
            for seed in range(3)
        ]
        futures[0].result(60)
        futures.append(worker.submit_song(create_job_factory(pipe, "s3", 26, seed=3), tmp_path))
        made = [SongResult.load(future.result(60)["output"]) for future in futures]
    for seed, song in enumerate(made):
        frames = 5 + 7 * seed
        alone = pipe("folk", "la", seed=seed, semantic_sampling={"min_tokens": frames, "max_tokens": frames})
        assert song.semantic.tokens == alone.semantic.tokens
        np.testing.assert_allclose(song.audio, alone.audio, atol=1e-4)


def test_work_that_fails_or_is_stopped_leaves_the_rest_whole(pipe, tmp_path):
    gate, begun = Event(), Event()

    def endless():
        begun.set()
        return create_job_factory(pipe, "endless", 9000)()

    with closing(Worker(pipe, batch_size=1)) as worker:
        worker.submit_call(lambda _: gate.wait(60))
        waiting = worker.submit_song(create_job_factory(pipe, "waiting"), tmp_path)
        broken = worker.submit_song(partial(SongRequest, "", "", seed=-1), tmp_path)
        running, last = worker.submit_song(endless, tmp_path), worker.submit_plan(create_job_factory(pipe, "last"))
        waiting.stop()
        gate.set()
        assert begun.wait(60)
        running.stop()
        assert last.result(60).abc_ids
    for future, error in {waiting: CancelledError, broken: InputError, running: InterruptedError}.items():
        with pytest.raises(error):
            future.result(0)
    assert not (tmp_path / "waiting").exists()


@pytest.mark.parametrize("value", [None, np.zeros((4, 2), np.float32)], ids=["none", "array"])
def test_call_can_return_any_value(pipe, value):
    with closing(Worker(pipe)) as worker:
        assert worker.submit_call(lambda _: value).result(60) is value


def test_an_error_in_creating_the_runner_is_raised_in_the_callers_thread(make_pipe, monkeypatch):
    def raise_error(device):
        raise InputError("YUE2_EXECUTION is not valid")

    monkeypatch.setattr("yue2_base.inference.execution.list_execution_modes", raise_error)
    with pytest.raises(InputError, match="YUE2_EXECUTION"):
        Worker(make_pipe())
