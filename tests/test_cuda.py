"""What must hold on a GPU: `pytest -m cuda`. A fallback that no test forces is a failure."""

import subprocess
import sys
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from benchmarks.synthetic import build
from mert2 import MERT2
from oobleck_vae import OobleckVAE
from sheetsage2 import SheetSage2
from tests import support
from tests.engine.support import compute_forced_logits
from tests.support import SHEETSAGE2, VAE, assert_within, repeated
from yue2 import BatchError, GenerationConfig, SongRequest, Worker, YuE2Pipeline, create_job
from yue2.inference.memory import GIB, SongSize
from yue2.inference.token_decoder import Phase
from yue2_base.inference import execution

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]

MODE_NAMES = ["triton-pdl-graph", "triton-graph", "torch-graph", "torch-eager"]


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture(autouse=True)
def forbid_fallbacks(caplog):
    yield
    assert not [record.message for record in caplog.get_records("call") if "); using " in record.message]


def get_fixed_length(token_count):
    return {"min_tokens": token_count, "max_tokens": token_count}


def get_relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - np.asarray(expected)) / np.linalg.norm(expected)


@pytest.fixture
def load(model_dir, vae_dir):
    def load(device="cuda", dtype="float32", temperature=1, **options):
        short = {"min_tokens": 20, "max_tokens": 40, "temperature": temperature}
        options |= {"generation_config": GenerationConfig(short, short, 4), "progress": False}
        return YuE2Pipeline.from_pretrained(model_dir, vae=vae_dir, device=device, dtype=dtype, **options)

    return load


@pytest.fixture(scope="module")
def load_wide(tmp_path_factory):
    """Four layers of the released width, which get the released model's kernels."""
    build(directory := tmp_path_factory.mktemp("wide"), layers=4)
    return partial(YuE2Pipeline.from_pretrained, directory / "model", vae=directory / "vae", progress=False)


def assert_same_song(song, expected):
    assert (song.abc, song.semantic.tokens) == (expected.abc, expected.semantic.tokens)
    assert_within(song.latents, expected.latents, 1e-3)
    assert_within(song.audio, expected.audio, 1e-3)


@pytest.mark.parametrize("mode_name", MODE_NAMES)
def test_each_execution_mode_gives_the_cpus_greedy_song_retake_and_extension(load, monkeypatch, mode_name):
    if mode_name not in [mode.name for mode in execution.list_execution_modes(torch.device("cuda"))]:
        pytest.skip(f"this GPU does not support {mode_name}")
    monkeypatch.setenv("YUE2_EXECUTION", mode_name)
    gpu, cpu = load(temperature=0), load("cpu", temperature=0)
    song, expected = (pipe("folk", "la " * 230, cfg_scale=1.5) for pipe in (gpu, cpu))
    assert song.timing["semantic"]["execution"] == mode_name
    assert_same_song(song, expected)
    assert_same_song(*(pipe.retake(expected, 0.2, 0.5) for pipe in (gpu, cpu)))
    assert_same_song(*(pipe.extend(expected) for pipe in (gpu, cpu)))


@pytest.mark.parametrize("top_k", [100, 1000])
def test_graphs_sample_the_tokens_of_the_plain_path(load, monkeypatch, top_k):
    song = load()("folk", "la", semantic_sampling={"top_k": top_k})
    monkeypatch.setenv("YUE2_EXECUTION", "torch-eager")
    assert_same_song(song, load()("folk", "la", semantic_sampling={"top_k": top_k}))


def raise_error(*_, **__):
    raise RuntimeError("injected fault")


@pytest.mark.parametrize(
    ("target", "replacement", "expected_mode"),
    [
        ("yue2_base.kernels.triton_operators.apply_gemv", raise_error, "torch-graph"),
        ("yue2_base.kernels.triton_operators.apply_swiglu", lambda x: x.chunk(2, -1)[0].clone(), "torch-graph"),
        ("yue2_base.kernels.triton_sampling.sample_tokens", lambda *_: None, "torch-graph"),
        ("torch.cuda.CUDAGraph.replay", raise_error, "torch-eager"),
    ],
)
def test_a_faulty_path_falls_back_and_gives_the_same_song(
    load, monkeypatch, caplog, target, replacement, expected_mode
):
    expected = load()("folk", "la")
    monkeypatch.setattr(target, replacement)
    song = load()("folk", "la")
    assert song.timing["semantic"]["execution"] == expected_mode
    assert f"using {expected_mode}" in caplog.text
    assert_same_song(song, expected)
    caplog.clear()


def test_a_host_read_during_capture_falls_back_to_eager_execution(load, model_dir, vae_dir):
    """In a process of its own: in some torch versions, a failed capture leaves the random generator unusable."""
    script = f"""
from yue2 import YuE2Pipeline
pipe = YuE2Pipeline.from_pretrained({str(model_dir)!r}, vae={str(vae_dir)!r}, dtype="float32")
pipe.model.token_embedding.register_forward_hook(lambda _, inputs, output: output * (1 + 0 * output[0, 0].item()))
plan = pipe.plan("folk", "la", abc_sampling={get_fixed_length(30)})
print(plan.timing["execution"], plan.abc_ids)
"""
    output = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True).stdout
    expected = load().plan("folk", "la", abc_sampling=get_fixed_length(30) | {"temperature": 0.7})
    assert output == f"torch-eager {expected.abc_ids}\n"


@pytest.mark.parametrize("position", [100, 5000, 12_000])
def test_half_precision_and_int8_logits_stay_near_float32(load_wide, monkeypatch, position):
    token_ids = torch.randint(151_853, 184_621, (position + 4,), generator=torch.Generator().manual_seed(0)).tolist()

    def compute_logits(**options):
        runner = load_wide(**options)._models.runner
        return compute_forced_logits(runner, token_ids[:position], token_ids[position:], Phase.CODES)

    logits = [compute_logits(), compute_logits(dtype="float16"), compute_logits(preset="fast")]
    monkeypatch.setenv("YUE2_EXECUTION", "torch-eager")
    expected = compute_logits(dtype="float32")
    bfloat16_error, float16_error, int8_error = (get_relative_error(actual, expected) for actual in logits)
    assert bfloat16_error < 1.2 * get_relative_error(compute_logits(), expected) < 0.05
    assert float16_error < 0.005
    assert int8_error < 0.05


def test_the_bfloat16_flow_stays_near_float32(load_wide, monkeypatch):
    generation = GenerationConfig(get_fixed_length(300), get_fixed_length(2000), 2)
    song = load_wide(generation_config=generation)("folk", "la")
    monkeypatch.setenv("YUE2_EXECUTION", "torch-eager")
    expected = load_wide(generation_config=generation, dtype="float32").synthesize(song.semantic)
    assert get_relative_error(song.latents, expected) < 0.03


def test_a_song_is_the_same_alone_in_a_batch_streamed_and_planned_in_another_thread(load):
    pipe = load()
    requests = [
        SongRequest("folk", "la " * 90 * seed, cot, seed) for seed, cot in enumerate(["full", "off", "melody"] * 3)
    ]
    for request, song in zip(requests, pipe.batch(requests, batch_size=6), strict=True):
        assert_same_song(song, alone := pipe(**request.to_dict()))
    assert_within(np.concatenate(list(pipe.stream(**request.to_dict()))), alone.audio, 1e-3)
    with closing(Worker(pipe)) as worker:
        assert worker.submit_plan(partial(create_job, request, pipe.generation_config)).result(60).abc == alone.abc


def test_a_cancelled_song_returns_its_pages_and_leaves_the_others_unchanged(load):
    pipe, token_counts = load(), [0, 0]
    requests = [SongRequest("folk", "la", seed=seed) for seed in range(2)]

    def count_token(index, *_):
        token_counts[index] += 1

    with pytest.raises(BatchError) as failure:
        pipe.batch(requests, on_token=count_token, cancelled=lambda index: index == 0 and token_counts[0] > 45)
    assert isinstance(failure.value.outcomes[0], InterruptedError)
    assert_same_song(failure.value.outcomes[1], pipe(**requests[1].to_dict()))
    assert pipe._models.runner.cache.allocator.min_page_count == 1


def test_a_lora_adapter_gives_the_cpus_greedy_song(load, tmp_path):
    generator, name = torch.Generator().manual_seed(0), "model.layers.0.self_attn.v_proj"
    shapes = {f"{name}.lora_A.weight": (2, 48), f"{name}.lora_B.weight": (32, 2)}
    save_file({key: torch.randn(shape, generator=generator) / 3 for key, shape in shapes.items()}, tmp_path / "a")
    gpu, cpu = load(temperature=0), load("cpu", temperature=0)
    original = gpu("folk", "la")
    for pipe in (gpu, cpu):
        pipe.load_lora(tmp_path / "a")
    assert_same_song(song := gpu("folk", "la"), cpu("folk", "la"))
    assert song.semantic.tokens != original.semantic.tokens


def test_the_half_precision_vae_stays_near_float32(load):
    song = load()("folk", "la")
    assert get_relative_error(load(dtype="bfloat16", preset="fast").decode(song.latents), song.audio) < 0.05


def test_vae_mert2_and_sheetsage2_match_the_released_code(device, vae_dir, mert2_dir, adapter_dir):
    vae = OobleckVAE.from_pretrained(vae_dir, device=device)
    decoded = vae.decode_tiled(VAE.arrays["latent"][..., :3]).cpu()
    assert_within(decoded, VAE.arrays["decode.three_frames"], VAE.facts["atol"])
    encoder, arrays = MERT2.from_pretrained(mert2_dir, device=device), support.MERT2.arrays
    assert_within(
        encoder.embed(arrays["waveform"] / 32768, 24_000, layers=[2])[2].cpu(), arrays["hidden_states"][1], 1e-3
    )
    audio = repeated(SHEETSAGE2.arrays["clip"], SHEETSAGE2.facts["audio"]["song"])
    heard = SheetSage2.from_pretrained(adapter_dir, mert2_dir, device=device).transcribe(audio, sampling_rate=24_000)
    assert heard["tokens"] == [SHEETSAGE2.facts["greedy"]["song"]["tokens"]]


def test_nano_transcriptions_in_a_batch_are_the_cpus():
    """Unlike the reference case, nano has a head size for which there are Triton kernels."""
    recordings = [repeated(SHEETSAGE2.arrays["clip"], 24_000 * seconds) for seconds in (4, 9, 6)]
    models = (SheetSage2.from_pretrained("nano", device=device, progress=False) for device in ("cuda", "cpu"))
    results, expected = (
        dict(model.transcribe_many(recordings, sampling_rate=24_000, progress=False)) for model in models
    )
    assert [results[index]["tokens"] for index in range(3)] == [expected[index]["tokens"] for index in range(3)]


@pytest.mark.parametrize("preset", ["exact", "fast"])
def test_the_smallest_accepted_budget_holds_and_changes_no_token(load_wide, preset):
    generation = GenerationConfig(get_fixed_length(1000), get_fixed_length(3000), 2)
    with load_wide(generation_config=generation, preset=preset) as pipe:
        budget_bytes = pipe._models.memory.estimate_song_bytes(SongSize(1100, 3000))
        expected = pipe("folk", "la")
    torch.cuda.reset_peak_memory_stats()
    song = load_wide(generation_config=generation, preset=preset, memory_budget_gib=budget_bytes / GIB)("folk", "la")
    assert torch.cuda.max_memory_reserved() <= budget_bytes
    assert song.semantic.tokens == expected.semantic.tokens
    assert get_relative_error(song.latents, expected.latents) < 1e-3


def test_twenty_songs_leave_memory_flat(load_wide):
    pipe, allocated_bytes, reserved_bytes = load_wide(generation_config=GenerationConfig(ode_steps=1)), [], []
    for index in range(20):
        lengths = {
            "abc_sampling": get_fixed_length(200 - index),
            "semantic_sampling": get_fixed_length(600 - 7 * index),
        }
        pipe("folk", "la", seed=index, cfg_scale=1 + index % 2, **lengths)
        allocated_bytes.append(torch.cuda.memory_allocated())
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert max(allocated_bytes[2:]) <= allocated_bytes[1] + 2**20
    assert max(reserved_bytes[2:]) <= 1.1 * reserved_bytes[1]
