"""Folders as the official package lays them out, written here without our code, around the released code's outputs."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.support import YUE2
from yue2 import GenerationConfig, SongResult, prompts
from yue2.cli import app
from yue2.protocol import SongRequest
from yue2_base.audio import write_audio

PHASE = "seconds prefill_seconds ttft_seconds output_tokens content_tokens output_tps prefix_tokens cfg_branches"
PHASE_TIMING = dict.fromkeys(PHASE.split(), 1) | {"execution": "cuda_graph", "attention": "sdpa"}
SETTINGS = {
    **{"overrides": {}, "cfg_scale": 1.0, "cfg_negative": "same_instruction_and_exact_abc", "backend": "torch"},
    **{"quantization": "none", "model_dtype": "bfloat16", "vae_dtype": "float32", "vae_decode": "halo_crop"},
    **{"vae_core_frames": 1024, "vae_halo_frames": 16, "device": "cuda", "memory_budget_gib": 24, "offload_ar": False},
    **{"runtime_sha256": "0" * 64, "decoder_release": "standard", "validation_status": "unvalidated"},
}
SHORT = {"abc": {"min_tokens": 2, "max_tokens": 3}, "semantic": {"min_tokens": 4, "max_tokens": 5}, "ode_steps": 1}


def record(path):
    return {"sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "bytes": path.stat().st_size}


def write_official(folder, name, pipe):
    def write(file, value):
        (folder / file).write_bytes((json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())

    def weights(model):
        files = {"model.safetensors": record(model / "model.safetensors")}
        return {"files": files, "config_sha256": record(model / "config.json")["sha256"]}

    folder.mkdir()
    case, latents = YUE2.facts["songs"][name], YUE2.arrays[f"songs.{name}.latents"].numpy()
    request, abc, ids = case["request"] | {"id": "song"}, case["abc"], case["abc_ids"]
    prefix, timing = prompts.build_prefix(SongRequest(**request), pipe.tokenizer, ids), PHASE_TIMING if abc else {}
    if abc:
        (folder / "score.abc").write_bytes(abc.encode())
    np.save(folder / "abc_tokens.npy", np.array(ids, np.int32))
    np.save(folder / "prefix.npy", np.array(prefix, np.int32))
    plan = {"request": request, "timing": timing, "truncated": case["truncated"]["abc"]}
    write("plan.json", plan | {"prefix": prefix, "abc_ids": ids, "abc": abc})
    write("plan_manifest.json", {path.name: record(path)["sha256"] for path in folder.iterdir()})
    write_audio(folder / "audio.flac", pipe.decode(latents).T, 48_000)
    np.save(folder / "semantic.npy", np.array(case["codes"], np.int32))
    np.save(folder / "latent.npy", latents)
    write("request.json", request)
    write("config.json", {"generation": GenerationConfig().to_dict(), "cot": request["cot"]} | SETTINGS)
    timings = {
        "abc": timing,
        "semantic": PHASE_TIMING,
        "nar_seconds": 1,
        "vae_seconds": 1,
        "load": {},
        "e2e_seconds": 4,
    }
    result = {"status": "complete", "identity": "1" * 64, "truncated": case["truncated"], "sample_rate": 48_000}
    result |= {"audio_seconds": case["samples"] / 48_000, "timing": timings}
    result["weights"] = {"mot": weights(pipe.model_dir), "vae": weights(pipe.vae_dir)}
    write("result.json", result | {"artifacts": {path.name: record(path) for path in folder.iterdir()}})
    return case


# The model wrote the score of `planned`, which is not legal ABC. That of `cover` was supplied, and `direct` has none.
@pytest.mark.slow
@pytest.mark.parametrize("name", ["planned", "cover", "direct"])
def test_an_official_folder_is_edited_extended_and_retaken(pipe, tmp_path, name):
    def made(verb, *arguments):
        arguments += ("--model", pipe.model_dir, "--vae", pipe.vae_dir, "--dtype", "float32", "--device", "cpu")
        arguments += (source, "--config", tmp_path / "short.json", "--output", tmp_path)
        printed = CliRunner().invoke(app, [verb, *map(str, arguments)], catch_exceptions=False).stdout
        song = SongResult.load(Path(json.loads(printed)["output"]))
        assert (song.parent["identity"], song.parent["operation"]) == ("1" * 64, verb)
        return song

    case = write_official(source := tmp_path / "official", name, pipe)
    (tmp_path / "short.json").write_text(json.dumps(SHORT))
    files, codes = {path: record(path) for path in source.iterdir()}, case["codes"]
    edited = made("edit", "--style", "jazz")
    assert (edited.request.style, edited.semantic.plan.abc_ids) == ("jazz", case["abc_ids"])
    longer = made("extend")
    assert (longer.abc or "").startswith(case["abc"] or "")
    assert len(longer.semantic.tokens) > len(codes)
    retaken = made("retake", "--from", 0.2, "--to", 0.32).semantic.tokens
    assert (retaken[:5], retaken[8:]) == (codes[:5], codes[8:])
    assert retaken != codes
    assert {path: record(path) for path in source.iterdir()} == files
