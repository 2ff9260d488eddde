"""We compute what the released code computes, from the tokenizer to whole songs."""

import pytest
import torch

from tests.engine.support import compute_forced_logits, decode_group, run_task, run_tasks
from tests.support import YUE2, assert_within
from tests.yue2.runners import compute_cached_velocity, create_runner, get_sampler_inputs
from yue2 import Sampling, SemanticResult, SongRequest, SymbolicPlan, YuE2Model, prompts
from yue2.inference import flow
from yue2.inference.token_decoder import Phase, TokenDecoder, build_sampling_params
from yue2.inference.token_generation import get_content_ids
from yue2.model import FullSequenceContext, compute_model_time
from yue2_base.inference.sampler import compute_distribution

FACTS, ARRAYS, ATOL = YUE2.facts, YUE2.arrays, YUE2.facts["atol"]
ACOUSTIC = FACTS["acoustic"]
PREFIX = FACTS["prompts"][ACOUSTIC["prompt"]]["prefix"]
CODE_IDS = [151853 + code for code in ACOUSTIC["codes"]]
CONDITION = [*PREFIX, *CODE_IDS, 151852]
PHASES = {"abc": Phase.SCORE, "semantic": Phase.CODES}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.inference_mode():
        yield


def decode_case(runner, case):
    prompt, phase = FACTS["prompts"][case["prompt"]], PHASES[case["phase"]]
    branches = [prompt["prefix"], prompt["negative_prefix"]][: 1 + (case["cfg_scale"] != 1)]
    request = SongRequest("", "", prompt["request"]["cot"], seed=case["seed"], cfg_scale=case["cfg_scale"])
    params = build_sampling_params(runner.decoder.model.config, phase, Sampling(**case["sampling"]), request)
    return decode_group(runner, branches, params, phase)


def test_tokenizer(pipe):
    for case in FACTS["tokenizer"]["encode"]:
        assert pipe.tokenizer.encode(case["text"]) == case["ids"]
    for case in FACTS["tokenizer"]["decode"]:
        assert pipe.tokenizer.decode(case["ids"]) == case["text"]


@pytest.mark.parametrize("name", FACTS["prompts"])
def test_prompts(pipe, name):
    case = FACTS["prompts"][name]
    request = SongRequest(**case["request"])
    if case["negative_prefix"] is None:
        assert prompts.build_planning_prompt(request, pipe.tokenizer) == case["prefix"]
    else:
        plan = pipe.plan(request=request)
        assert (plan.prefix, plan.abc_ids) == (case["prefix"], case["abc_ids"])
        assert prompts.build_negative_prefix(request, pipe.tokenizer, plan.abc_ids) == case["negative_prefix"]


@pytest.mark.parametrize("name", FACTS["logits"])
@pytest.mark.parametrize("frozen", [False, True])
def test_logits(model_dir, name, frozen):
    model = YuE2Model.from_pretrained(model_dir, frozen=frozen)
    logits, _ = model(torch.tensor(FACTS["prompts"][name]["prefix"]), ARRAYS["noise"], 1.0)
    logits = logits[FACTS["logits"][name]["positions"]]
    assert logits.argmax(-1).tolist() == FACTS["logits"][name]["argmax"]
    assert_within(logits[:, ARRAYS["logits.vocab_ids"]], ARRAYS[f"logits.{name}"], ATOL["logits"])


def test_logits_token_by_token(pipe):
    runner = create_runner(pipe.model)
    logits = torch.cat([compute_forced_logits(runner, PREFIX, CODE_IDS[:8], phase) for phase in Phase], dim=-1)
    assert_within(logits[:, ARRAYS["logits.vocab_ids"]], ARRAYS["logits.decode_steps"], ATOL["logits"])


@pytest.mark.parametrize("name", FACTS["sampler"])
def test_sampling_distribution(pipe, name):
    case = FACTS["sampler"][name]
    phase, request = PHASES[case["phase"]], SongRequest("", "", "off" if case["mode_off"] else "full")
    params = build_sampling_params(pipe.model.config, phase, Sampling(**case["sampling"]), request)
    group, token_ids, forbidden_columns = get_sampler_inputs(TokenDecoder(pipe.model), phase, params, case["history"])
    logits = torch.full([184704], -100.0).index_put_([ARRAYS[f"sampler.{name}.ids"]], ARRAYS[f"sampler.{name}.logits"])
    logits = logits.to(getattr(torch, case["dtype"]))[None, token_ids]
    ids, probabilities = compute_distribution(group, logits, token_ids, forbidden_columns)
    assert ids[probabilities > 0].tolist() == ARRAYS[f"sampler.{name}.kept_ids"].tolist()
    tolerance = ATOL["probabilities_bfloat16" if case["dtype"] == "bfloat16" else "probabilities"]
    assert_within(probabilities[probabilities > 0].float(), ARRAYS[f"sampler.{name}.probabilities"], tolerance)


@pytest.mark.parametrize("name", FACTS["generation"])
def test_generated_tokens(pipe, name):
    case = FACTS["generation"][name]
    runner = create_runner(pipe.model)
    group = run_task(runner, decode_case(runner, case))
    assert (get_content_ids(group), not group.has_ended) == (case["tokens"], case["truncated"])


def test_generated_tokens_in_one_batch_of_mixed_phases_modes_and_lengths(pipe):
    runner, cases = create_runner(pipe.model), FACTS["generation"].values()
    groups = run_tasks(runner, [decode_case(runner, case) for case in cases])
    assert [get_content_ids(group) for group in groups] == [case["tokens"] for case in cases]


def test_noise():
    assert_within(flow.sample_noise(20, 64, ACOUSTIC["seed"]), ARRAYS["noise"], 1e-6)


def test_time_in_bfloat16():
    times = torch.stack([compute_model_time(1 - index / 64, 3.0, torch.bfloat16) for index in range(64)])
    assert torch.equal(times.float(), ARRAYS["time.bfloat16"])


def test_velocity_with_and_without_a_cache(pipe):
    for time, expected in zip(ACOUSTIC["velocity_times"], ARRAYS["velocity"], strict=True):
        assert_within(compute_cached_velocity(pipe.model, CONDITION, ARRAYS["noise"], time), expected, ATOL["velocity"])
        assert_within(pipe.model(torch.tensor(CONDITION), ARRAYS["noise"], time)[1], expected, ATOL["velocity"])


def test_velocity_when_slots_see_only_the_text(pipe):
    context, case = FullSequenceContext(), ACOUSTIC["text_only"]
    pipe.model.compute_hidden_states(torch.tensor(CONDITION[: case["visible"]]), torch.arange(case["visible"]), context)
    velocity = pipe.model.compute_velocity(ARRAYS["noise"], case["time"], len(CONDITION), context)
    assert_within(velocity, ARRAYS["velocity_text_only"], ATOL["velocity"])


@pytest.mark.parametrize(
    ("name", "steps", "context"), [("steps32", 32, 24576), ("steps3", 3, 24576), ("chunked", 4, 203)]
)
def test_latents(make_pipe, name, steps, context):
    pipe = make_pipe(ode_steps=steps)
    pipe._models.context_length = context
    plan = pipe.plan(
        request=SongRequest(**FACTS["prompts"][ACOUSTIC["prompt"]]["request"] | {"seed": ACOUSTIC["seed"]})
    )
    assert plan.prefix == PREFIX
    latents = pipe.synthesize(SemanticResult(plan, ACOUSTIC["codes"], {}, False))
    assert_within(latents, ARRAYS[f"latents.{name}"], ATOL["latents"])


@pytest.mark.slow
def test_latents_in_chunks_at_the_full_context(make_pipe):
    case = ACOUSTIC["full_context"]
    pipe = make_pipe(ode_steps=case["steps"])
    request = SongRequest(**FACTS["prompts"][case["prompt"]]["request"], seed=ACOUSTIC["seed"])
    ids = [(7919 * index + 13) % 151643 for index in range(case["abc_length"])]
    plan = SymbolicPlan(request, pipe.tokenizer.decode(ids), ids, prompts.build_prefix(request, pipe.tokenizer, ids))
    latents = pipe.synthesize(SemanticResult(plan, ACOUSTIC["codes"], {}, False))
    assert_within(latents, ARRAYS["latents.full_context"], ATOL["latents"])


@pytest.mark.parametrize("name", FACTS["songs"])
def test_whole_songs(make_pipe, name):
    case = FACTS["songs"][name]
    pipe = make_pipe(ode_steps=case["ode_steps"])
    song = pipe(**case["request"], abc_sampling=case["abc_sampling"], semantic_sampling=case["semantic_sampling"])
    assert (song.semantic.plan.abc_ids, song.abc) == (case["abc_ids"], case["abc"])
    assert (song.semantic.tokens, song.truncated) == (case["codes"], case["truncated"])
    assert (song.audio.shape, song.sample_rate) == ((case["samples"], 2), 48_000)
    assert_within(song.latents, ARRAYS[f"songs.{name}.latents"], ATOL["latents"])
    assert_within(song.audio[::7], ARRAYS[f"songs.{name}.audio_strided"], ATOL["audio"])
