import json
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch

from tests.support import assert_within, command_line, read_json
from tests.yue2_score.samples import SONG
from yue2 import BatchError, SongRequest, create_job
from yue2.inference.job import GenerationState
from yue2.storage import verify_result
from yue2.workflows.batch import generate_batch_in_directory, run_jobs
from yue2_base.inference.eager_runner import EagerModelRunner

REQUESTS = [
    SongRequest("folk", "la la", seed=1),
    SongRequest("民谣", "[Verse]\n河水", cot="off", seed=2),
    SongRequest("rock", "oh", cot="melody", abc=SONG, cfg_scale=2, seed=3),
    SongRequest("folk", "la la", seed=4, cfg_scale=1.5),
]


def assert_same_song(song, alone):
    assert (song.semantic.plan.abc_ids, song.semantic.tokens) == (alone.semantic.plan.abc_ids, alone.semantic.tokens)
    assert song.request_identity == alone.request_identity
    assert_within(song.audio, alone.audio, 3e-4)


@pytest.fixture(scope="module")
def alone(pipe):
    return [pipe(**request.to_dict()) for request in REQUESTS]


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_a_song_made_in_a_batch_is_the_song_made_alone(pipe, alone, batch_size):
    for song, expected in zip(pipe.batch(REQUESTS, batch_size=batch_size), alone, strict=True):
        assert_same_song(song, expected)


def test_a_short_song_gives_its_place_to_a_late_one(pipe, monkeypatch):
    monkeypatch.setattr(EagerModelRunner, "steps_per_work_unit", 1)  # The long song decodes during the others' flows.
    budgets = [{"min_tokens": count, "max_tokens": count} for count in (5, 70, 20)]
    jobs = [
        create_job(r, pipe.generation_config.with_sampling(None, b)) for r, b in zip(REQUESTS, budgets, strict=False)
    ]
    token_indices = []

    def create_task(index, context):
        context.on_token = lambda *_: token_indices.append(index)
        return pipe._engine.generate_song(jobs[index], GenerationState(), context)

    songs = dict(run_jobs(pipe._engine, jobs, create_task, batch_size=2))
    assert list(songs) == [0, 2, 1]
    assert 0 not in token_indices[token_indices.index(2) :]
    for index, budget in enumerate(budgets):
        assert_same_song(songs[index], pipe(**REQUESTS[index].to_dict(), semantic_sampling=budget))


def test_candidates_share_one_prefill_and_each_pass_over_the_weights(pipe):
    rows = []
    with pipe.model.token_embedding.register_forward_hook(lambda _, inputs, output: rows.append(len(output))):
        pipe.batch([SongRequest("folk", "la la", seed=seed) for seed in range(4)], batch_size=4)
    assert sum(count > 4 for count in rows) == 1
    assert rows[1:9] == [4] * 8


def test_a_song_that_fails_or_is_cancelled_leaves_the_others_whole_and_frees_its_memory(pipe, alone):
    token_indices = []
    with pytest.raises(BatchError, match=r"2 of 5 .*request 1: cancelled.*exceeds the context length") as failure:
        pipe.batch(
            [*REQUESTS, SongRequest("", "1" * 25_000)],
            on_token=lambda index, *_: token_indices.append(index),
            cancelled=lambda index: index == 1 and token_indices.count(1) == 3,
        )
    for index in (0, 2, 3):
        assert_same_song(failure.value.outcomes[index], alone[index])
    cache = pipe._models.runner.cache
    assert (cache.sequences, cache.allocated_bytes) == ([], 0)


def test_a_song_that_breaks_the_shared_pass_fails_alone(pipe, alone, monkeypatch):
    compute_logits = EagerModelRunner.compute_logits

    def fail_after_the_pass(runner, groups):
        logits = compute_logits(runner, groups)
        if any(group.params.seed == REQUESTS[1].seed and len(group.output_ids) == 3 for group in groups):
            raise torch.OutOfMemoryError
        return logits

    monkeypatch.setattr(EagerModelRunner, "compute_logits", fail_after_the_pass)
    with pytest.raises(BatchError, match="1 of 4") as failure:
        pipe.batch(REQUESTS, batch_size=3)
    for index in (0, 2, 3):
        assert_same_song(failure.value.outcomes[index], alone[index])


@pytest.mark.parametrize("old", ["{", json.dumps({"results": [{"id": "b", "status": "complete", "identity": "old"}]})])
def test_an_old_report_never_speaks_for_a_new_run(pipe, tmp_path, old):
    def interrupt(*_):
        if (tmp_path / "a/result.json").exists():
            raise KeyboardInterrupt

    (tmp_path / "batch.json").write_text(old)
    jobs = [create_job(SongRequest("folk", "la", id=name), pipe.generation_config) for name in "ab"]
    with pipe.model.score_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        generate_batch_in_directory(pipe._engine, jobs, tmp_path, resume=False, batch_size=1)
    report = read_json(tmp_path / "batch.json")
    assert (report["complete"], [row["id"] for row in report["results"]]) == (False, ["a"])


@pytest.mark.skipif(sys.platform != "linux", reason="kills a rank")
@pytest.mark.slow
def test_two_ranks_killed_once_and_resumed_make_every_song_exactly_once(model_dir, vae_dir, make_pipe, tmp_path):
    names, output = [f"song{number}" for number in range(6)], tmp_path / "runs/batch"
    lines = [json.dumps({"id": name, "style": "folk", "lyrics": name}) for name in names]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    pipe = make_pipe(ode_steps=40)
    (tmp_path / "config.json").write_text(json.dumps(pipe.generation_config.to_dict()))
    line = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    line += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python", "--"]
    line += command_line("yue2", "batch", "--input", "in.jsonl")
    line += ["--model", model_dir, "--vae", vae_dir, "--config", "config.json", "--dtype", "float32", "--device", "cpu"]
    with subprocess.Popen([*line, "--batch-size", "1"], cwd=tmp_path, stderr=subprocess.DEVNULL) as launcher:
        while not (output / "song1/result.json").exists():
            assert launcher.poll() is None
            time.sleep(0.005)
        psutil.Process(launcher.pid).children()[-1].kill()
    finished = {path: path.stat().st_mtime_ns for path in output.glob("*/result.json")}
    assert launcher.returncode != 0
    assert 0 < len(finished) < len(names)
    subprocess.run([*line, "--resume"], cwd=tmp_path, check=True, capture_output=True)
    report = read_json(output / "batch.json")
    assert (report["complete"], [row["id"] for row in report["results"]]) == (True, names)
    assert sorted(path.name for path in output.iterdir() if path.is_dir()) == names
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    for name in names:
        assert verify_result(output / name)
        assert np.load(output / name / "semantic.npy").tolist() == pipe("folk", name).semantic.tokens
