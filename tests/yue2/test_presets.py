import json
import math

import numpy as np
import pytest
import torch

from tests.support import assert_refused, read_json, run
from yue2 import GenerationConfig, SongRequest
from yue2.inference import flow


@pytest.mark.parametrize("method", ["midpoint", "ab2"])
def test_each_solver_is_of_second_order_and_counts_its_evaluations(method):
    def compute_error(steps):
        times = []

        def compute_velocity(z, t):
            yield from ()
            times.append(t)
            return z * t

        with pytest.raises(StopIteration) as stop:
            next(flow.solve_ode(compute_velocity, torch.ones(1, dtype=torch.float64), steps, method))
        assert len(times) == flow.count_evaluations(steps, method)
        return abs(stop.value.value.item() - math.exp(-0.5))

    assert compute_error(64) < compute_error(32) / 3.5
    assert flow.count_evaluations(32, method) == {"midpoint": 64, "ab2": 33}[method]


def test_fast_stays_close_to_exact_without_being_it(make_pipe):
    exact, fast = (make_pipe(ode_steps=32, preset=preset) for preset in ("exact", "fast"))
    song = exact("folk", "la la")
    assert 0 < np.linalg.norm(fast.synthesize(song.semantic) - song.latents) < 0.05 * np.linalg.norm(song.latents)
    assert np.linalg.norm(fast.decode(song.latents) - song.audio) < 0.1 * np.linalg.norm(song.audio)
    assert fast("folk", "la la").audio.dtype == np.float32


@pytest.mark.parametrize(
    ("options", "recorded"),
    [
        ({}, ("none", "midpoint", 32)),
        ({"int8": True}, ("int8", "midpoint", 32)),
        ({"preset": "fast", "int8": False}, ("none", "ab2", 32)),
        ({"preset": "draft"}, ("int8", "ab2", 8)),
        ({"preset": "draft", "generation_config": GenerationConfig(ode_steps=12)}, ("int8", "ab2", 12)),
        ({"preset": "draft", "generation_config": GenerationConfig(ode_steps=32)}, ("int8", "ab2", 32)),
        ({"preset": "fast", "generation_config": GenerationConfig(ode_method="midpoint")}, ("int8", "midpoint", 32)),
    ],
)
def test_each_part_can_be_set_alone_and_is_recorded(make_pipe, options, recorded):
    config = make_pipe(**{"generation_config": None} | options).effective_config(SongRequest("", ""))
    assert (config["quantization"], config["generation"]["ode_method"], config["generation"]["ode_steps"]) == recorded


def test_an_int8_model_refuses_to_be_saved_and_touches_nothing(make_pipe, tmp_path):
    with pytest.raises(ValueError, match="int8"):
        make_pipe(int8=True).model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_command_takes_a_preset_and_resumes_only_the_same_one(model_dir, vae_dir, tmp_path):
    (tmp_path / "short.json").write_text(json.dumps({"semantic": {"min_tokens": 5, "max_tokens": 5}}))
    line = ["yue2", "generate", "--model", model_dir, "--vae", vae_dir, "--config", "short.json", "--cot", "off"]
    line += ["--id", "a", "--preset", "draft"]
    assert "latents: 9 evaluations" in run(*line, cwd=tmp_path).stderr
    assert read_json(tmp_path / "runs/default/a/config.json")["preset"] == "draft"
    assert_refused(run(*line, "--resume", "--no-int8", "--quiet", cwd=tmp_path), "different precision")
