import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from mert2 import MERT2, MERT2Config
from tests.support import MERT2 as CASE, assert_within, repeated, stand_in_hub
from yue2_base import InputError

ARRAYS, BATCH = CASE.arrays, CASE.facts["batch"]
WAVEFORM = ARRAYS["waveform"] / 32768


@pytest.fixture(scope="module")
def model(mert2_dir):
    return MERT2.from_pretrained(mert2_dir, progress=False)


@pytest.fixture(params=[True, False], ids=["training route", "inference route"])
def _either_route(request):
    with torch.set_grad_enabled(request.param):
        yield


def masked_batch():
    samples = torch.full((len(BATCH["spans"]), BATCH["samples"]), BATCH["fill"])
    mask = torch.zeros_like(samples, dtype=torch.long)
    for row, (start, length) in enumerate(BATCH["spans"]):
        samples[row, :length], mask[row, :length] = WAVEFORM[start : start + length], 1
    return samples, mask


@pytest.mark.usefixtures("_either_route")
def test_every_stage_matches_the_released_code(model):
    assert_within(model.log_mel(WAVEFORM), ARRAYS["log_mel"], 1e-4)
    assert_within(next(model.states([WAVEFORM]))[0], ARRAYS["subsampled"], 1e-4)
    encoded = model(WAVEFORM[None], output_hidden_states=True)
    assert_within(torch.cat(encoded.hidden_states), ARRAYS["hidden_states"], 1e-4)
    assert_within(encoded.last_hidden_state[0], ARRAYS["hidden_states"][-1], 1e-4)
    long = repeated(ARRAYS["waveform"], CASE.facts["long"]["samples"])
    assert_within(model(long[None]).last_hidden_state[0, ::10], ARRAYS["long_last_hidden_state"], 1e-4)


@pytest.mark.usefixtures("_either_route")
def test_a_masked_batch_takes_one_pass_and_gives_each_row_as_if_alone(model):
    passes = []
    with model.layers[0].register_forward_hook(lambda *_: passes.append(1)):
        encoded = model(*masked_batch(), output_hidden_states=True)
    assert len(passes) == 1
    assert_within(encoded.hidden_states[0], ARRAYS["batch_first_hidden_state"], 1e-4)
    assert_within(encoded.last_hidden_state, ARRAYS["batch_last_hidden_state"], 1e-4)
    assert torch.equal(encoded.feature_attention_mask, ARRAYS["batch_frame_mask"].bool())


def test_frames_follow_from_samples(model):
    frames = {
        count: model(torch.zeros(1, int(count))).last_hidden_state.shape[1]
        for count in CASE.facts["frames_for_samples"]
    }
    assert frames == CASE.facts["frames_for_samples"]


def test_no_block_runs_beyond_the_deepest_layer_asked_for(model):
    with model.layers[2].register_forward_hook(lambda *_: pytest.fail("ran the third block")):
        assert_within(model(WAVEFORM[None], depth=2).last_hidden_state[0], ARRAYS["hidden_states"][1], 1e-4)
        assert_within(model.embed(WAVEFORM, 24_000, layers=[2])[2], ARRAYS["hidden_states"][1], 1e-4)


def test_every_weight_gets_a_finite_gradient_from_a_masked_batch(mert2_dir):
    model = MERT2.from_pretrained(mert2_dir, progress=False)
    model(*masked_batch()).last_hidden_state.square().sum().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close_and_keeps_the_front_end_in_float32(mert2_dir, dtype):
    loaded, cast = MERT2.from_pretrained(mert2_dir, dtype=dtype), MERT2.from_pretrained(mert2_dir).to(dtype)
    for model in (loaded, cast):
        assert_within(model.log_mel(WAVEFORM), ARRAYS["log_mel"], 1e-4)
        error = model.embed(WAVEFORM, 24_000)[3] - ARRAYS["hidden_states"][-1]
        assert 0 < error.norm() < 0.03 * ARRAYS["hidden_states"][-1].norm()


def test_a_new_model_has_the_released_front_end(model):
    fresh = MERT2(model.config).log_mel
    assert_within(fresh.window, model.log_mel.window, 1e-6)
    assert_within(fresh.filters, model.log_mel.filters, 1e-4)


def test_the_default_sizes_are_the_released_ones():
    with torch.device("meta"):
        model = MERT2(MERT2Config())
    assert (sum(weight.numel() for weight in model.parameters()), len(model.released_state())) == (632_295_808, 876)


@pytest.mark.parametrize(
    ("samples", "mask", "cause"),
    [
        (torch.zeros(2000), None, "shape"),
        (torch.zeros(1, 2000, dtype=torch.int16), None, "floats"),
        (torch.zeros(1, 1024), None, "1,025"),
        (torch.full((1, 2000), torch.nan), None, "finite"),
        (torch.zeros(1, 2000), torch.arange(2000)[None] > 5, "ones, then zeros"),
        (torch.zeros(1, 2000), torch.arange(2000)[None] < 1000, "1,025"),
        (torch.zeros(1, 2000), torch.ones(1, 3), "shape"),
    ],
)
def test_bad_batches_are_refused_with_the_cause(model, samples, mask, cause):
    with pytest.raises(InputError, match=cause):
        model(samples, mask)


def test_a_save_is_the_released_file_and_loads_from_a_folder_and_by_repo_id(model, mert2_dir, tmp_path):
    model.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved/model.safetensors").read_bytes() == (mert2_dir / "model.safetensors").read_bytes()
    saved, released = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path / "saved", mert2_dir))
    assert saved.items() <= released.items()
    assert MERT2.from_pretrained(tmp_path / "saved").config == model.config
    script = "import sys, mert2; mert2.MERT2.from_pretrained('someone/encoder').save_pretrained(sys.argv[1])"
    with stand_in_hub({"someone/encoder": tmp_path / "saved"}) as (address, _):
        hub = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "home")}
        subprocess.run([sys.executable, "-c", script, tmp_path / "again"], env=os.environ | hub, check=True)
    assert_within(
        *(load_file(tmp_path / name / "model.safetensors")["layers.0.ffn1.w_1.bias"] for name in ("saved", "again")), 0
    )
