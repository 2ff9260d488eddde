import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support import YUE2, assert_within, read_json
from yue2 import GenerationConfig, Sampling, SemanticResult, SongRequest, SymbolicPlan, YuE2Model
from yue2.storage import identity, verify_result
from yue2_base.audio import read_audio

STYLE, LYRICS = "folk, 民谣", "[Verse]\nCarry on"
SCORE = YUE2.facts["prompts"]["en_full_score"]["request"]["abc"]


@pytest.fixture(scope="module")
def song(pipe):
    return pipe(STYLE, LYRICS, seed=7)


@pytest.fixture
def folder(song, tmp_path):
    song.save_artifacts(tmp_path / "song")
    return tmp_path / "song"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("fields", [{}, {"abc": SCORE, "cfg_scale": 2}, {"cot": "off"}])
def test_a_seed_gives_one_song_whole_or_in_stages_and_whatever_came_before(make_pipe, dtype, fields):
    pipe = make_pipe(dtype=dtype)
    whole = pipe(STYLE, LYRICS, **fields)
    pipe.generate_semantic(pipe.plan(STYLE, LYRICS, seed=1, **fields))
    plan = pipe.plan(tags=STYLE, lyrics=LYRICS, **fields)
    for _ in range(2):
        assert np.array_equal(pipe.decode(pipe.synthesize(pipe.generate_semantic(plan))), whole.audio)


def test_no_token_is_run_twice(pipe):
    rows = []
    with pipe.model.token_embedding.register_forward_hook(lambda _, inputs, output: rows.append(len(output))):
        song = pipe(STYLE, LYRICS)
    assert sum(rows) == len(song.semantic.plan.prefix) + len(song.semantic.tokens) + 1


def test_a_saved_plan_leads_to_the_same_song(pipe, song, folder):
    plan = SymbolicPlan.load(folder)
    assert plan == song.semantic.plan
    semantic = SemanticResult(plan, np.load(folder / "semantic.npy").tolist(), {}, True)
    assert pipe.generate_semantic(plan).tokens == semantic.tokens
    assert_within(pipe.synthesize(semantic), song.latents, 1e-4)


def test_the_folder_has_the_official_files_and_fields(pipe, song, folder):
    result = verify_result(folder, song.request_identity)
    names = "abc_tokens.npy audio.flac config.json latent.npy plan.json plan_manifest.json prefix.npy request.json"
    assert list(result["artifacts"]) == [*names.split(), "score.abc", "semantic.npy"]
    request, config = read_json(folder / "request.json"), read_json(folder / "config.json")
    assert list(request) == ["style", "lyrics", "cot", "seed", "abc", "cfg_scale", "id"]
    assert config == pipe.effective_config(SongRequest(**request))
    assert set(config["overrides"]) == {"abc", "semantic", "ode_steps"}
    assert result["identity"] == identity({"request": request, "config": config, "weights": pipe.weights})
    assert set(result["timing"]) == {
        "abc",
        "semantic",
        "nar_seconds",
        "vae_seconds",
        "execution",
        "load",
        "e2e_seconds",
    }
    assert result["audio_seconds"] == len(song.audio) / 48_000
    assert (np.load(folder / "semantic.npy").dtype, np.load(folder / "latent.npy").dtype) == (np.int32, np.float32)
    assert (folder / "score.abc").read_bytes() == song.abc.encode()
    assert_within(read_audio(folder / "audio.flac", 48_000).T, song.audio, 2e-7)


def test_identity_is_the_digest_of_compact_sorted_json():
    assert identity({"b": [1, None], "a": "歌"}) == "64b08e08b773c6edbaade20f8237c705681014f67cee34a04517ae0834e25c89"


@pytest.mark.parametrize("name", ["audio.flac", "score.abc", "latent.npy"])
def test_verification_finds_a_changed_or_missing_file(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[::-1])
    with pytest.raises(ValueError, match=name):
        verify_result(folder)
    (folder / name).unlink()
    with pytest.raises(ValueError, match=name):
        verify_result(folder)


def test_verification_refuses_another_song_a_file_outside_and_an_unfinished_folder(folder):
    with pytest.raises(ValueError, match="another request"):
        verify_result(folder, "0" * 64)
    result = read_json(folder / "result.json")
    shutil.copy(folder / "audio.flac", folder.parent)
    result["artifacts"]["../audio.flac"] = result["artifacts"]["audio.flac"]
    (folder / "result.json").write_text(json.dumps(result))
    with pytest.raises(ValueError, match="outside"):
        verify_result(folder)
    (folder / "result.json").unlink()
    with pytest.raises(ValueError, match="no finished song"):
        verify_result(folder)


def test_an_edited_score_is_never_silently_ignored(pipe, song, folder):
    (folder / "score.abc").write_text(SCORE)
    with pytest.raises(ValueError, match="abc="):
        SymbolicPlan.load(folder)
    with pytest.raises(ValueError, match="abc="):
        pipe.generate_semantic(replace(song.semantic.plan, abc=SCORE))


def test_a_song_without_a_score_does_not_inherit_the_one_that_it_replaces(pipe, folder):
    assert "score.abc" not in pipe(STYLE, LYRICS, cot="off").save_artifacts(folder)["artifacts"]
    assert SymbolicPlan.load(folder).abc is None


def test_stages_refuse_what_the_stage_before_cannot_have_made(pipe, song):
    plan = song.semantic.plan
    with pytest.raises(TypeError, match="SymbolicPlan"):
        pipe.generate_semantic(plan.abc)
    with pytest.raises(TypeError, match="SemanticResult"):
        pipe.synthesize(plan)
    with pytest.raises(ValueError, match="prefix"):
        pipe.generate_semantic(replace(plan, prefix=plan.prefix[1:]))
    for codes in ([], [-1], [32768], [0.5]):
        with pytest.raises(ValueError, match="code"):
            pipe.synthesize(replace(song.semantic, tokens=codes))


def test_decoding_takes_both_layouts_and_another_decoder(pipe, song, vae_dir):
    assert np.array_equal(pipe.decode(torch.from_numpy(song.latents).T[None]), song.audio)
    assert np.array_equal(pipe.decode(song.latents, vae=vae_dir), song.audio)
    assert_within(pipe.decode(song.latents, full=True), song.audio, 2e-5)
    with pytest.raises(ValueError, match="not finite"):
        pipe.decode(song.latents * np.nan)


def test_on_token_hears_every_id_and_the_end(pipe):
    heard = []
    case = YUE2.facts["songs"]["cover"]
    pipe(**case["request"], on_token=lambda *token: heard.append(token))
    assert heard == [("semantic", 151853 + code) for code in [*case["codes"], -1]]


@pytest.mark.parametrize(("polls", "stage"), [(0, "score"), (20, "codes"), (41, "latents"), (48, "audio")])
def test_any_stage_can_be_cancelled_and_the_next_song_is_whole(pipe, song, polls, stage):
    answers = iter([False] * polls + [True])
    with pytest.raises(InterruptedError, match=stage):
        pipe(STYLE, LYRICS, seed=7, cancelled=lambda: next(answers))
    assert np.array_equal(pipe(STYLE, LYRICS, seed=7).audio, song.audio)


def test_a_budget_beyond_the_context_is_cut_to_fit_and_announced(make_pipe, model_dir, tmp_path, caplog):
    folder = shutil.copytree(model_dir, tmp_path / "short")
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | {"max_position_embeddings": 90}))
    pipe, endless = make_pipe(folder), {"min_tokens": 9000, "max_tokens": 9000}
    song = pipe(STYLE, LYRICS, semantic_sampling=endless)
    assert len(song.semantic.plan.prefix) + len(song.latents) == 90
    assert "cut short" in caplog.text
    assert len(pipe(STYLE, LYRICS, abc_sampling=endless).latents) == 5


@pytest.mark.parametrize("lyrics", ["la " * 25_000, "a" * 499_000, " " * 499_000 + "1" * 999, "\n" * 10**7], ids=len)
def test_a_prompt_that_leaves_no_room_is_refused_before_the_model_loads(make_pipe, lyrics):
    pipe = make_pipe()
    with pytest.raises(ValueError, match="exceeds the context length"):
        pipe("1" * 21_000, lyrics)
    assert not pipe.load_timing


@pytest.mark.parametrize(("name", "cause"), [("velocity_head", "latents"), ("score_head", "logits")])
def test_numbers_that_are_not_finite_stop_the_song(make_pipe, model_dir, tmp_path, name, cause):
    model = YuE2Model.from_pretrained(model_dir)
    model.get_submodule(name).weight.data[3] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{cause} are not finite"):
        make_pipe(tmp_path)(STYLE, LYRICS)


def test_weights_replaced_midway_are_not_mixed_with_the_old_ones(make_pipe, model_dir, tmp_path):
    folder = shutil.copytree(model_dir, tmp_path / "model")
    pipe = make_pipe(folder)
    semantic = pipe.generate_semantic(pipe.plan(STYLE, LYRICS))
    YuE2Model.from_pretrained(folder).save_pretrained(folder)
    with pytest.raises(ValueError, match="has changed since it was opened"):
        pipe.synthesize(semantic)


def test_a_closed_pipeline_loads_again(make_pipe, song):
    with make_pipe() as pipe:
        model = pipe.model
    assert pipe.model is not model
    assert np.array_equal(pipe(STYLE, LYRICS, seed=7).audio, song.audio)


def test_torch_is_left_as_it_was_and_cannot_change_the_song(make_pipe, song):
    random_state = torch.get_rng_state()
    with torch.autocast("cpu"):
        assert np.array_equal(make_pipe()(STYLE, LYRICS, seed=7).audio, song.audio)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.is_grad_enabled()


def test_a_song_needs_no_av(model_dir, vae_dir):
    program = f"""
import sys; sys.modules["av"] = None
from yue2 import YuE2Pipeline
pipe = YuE2Pipeline.from_pretrained({str(model_dir)!r}, vae={str(vae_dir)!r}, device="cpu")
print(pipe("", "", cot="off", semantic_sampling={{"min_tokens": 2, "max_tokens": 2}}).audio.shape)"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "(3776, 2)"


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"lyric": ""}, TypeError, "Did you mean 'lyrics'"),
        ({"style": 3}, TypeError, "style must be a string"),
        ({"lyrics": None}, ValueError, "needs lyrics"),
        ({"lyrics": "\udc80"}, ValueError, "Unicode"),
        ({"tags": "rock"}, ValueError, "differ"),
        ({"cot": "none"}, ValueError, "full, melody or off"),
        ({"cot": "off", "abc": SCORE}, ValueError, "when a score is given"),
        ({"abc": " \n"}, ValueError, "abc"),
        ({"seed": True}, ValueError, "seed"),
        ({"seed": 2**63}, ValueError, "seed"),
        ({"cfg_scale": float("nan")}, ValueError, "cfg_scale"),
        ({"id": "../up"}, ValueError, "id"),
        ({"semantic_sampling": {"max_tokens": 5}}, ValueError, "min_tokens"),
        ({"semantic_sampling": {"topk": 5}}, ValueError, "did you mean 'top_k'"),
        ({"abc_sampling": {"top_p": 0}}, ValueError, "top_p"),
    ],
)
def test_a_bad_request_is_refused_before_any_token(pipe, fields, error, cause):
    with pytest.raises(error, match=cause):
        pipe(**{"style": STYLE, "lyrics": LYRICS} | fields, on_token=pytest.fail)


@pytest.mark.parametrize("options", [{"device": "cuda:99"}, {"device": "gpu"}, {"dtype": "int8"}, {"preset": "best"}])
def test_a_bad_option_is_named(make_pipe, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_pipe(**options)


def test_the_default_settings_are_the_released_ones(model_dir):
    assert GenerationConfig().to_dict() == read_json(model_dir / "yue2_generation_config.json")
    assert GenerationConfig.from_dict({"abc": {"top_k": 5}}).abc == Sampling(0.7, 0.9, 5, 1.005, 100, 32, 4096)
