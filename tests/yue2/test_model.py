import hashlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from safetensors.torch import load_file

from oobleck_vae import OobleckVAE
from tests.engine.support import compute_next_logits, prefill
from tests.yue2.runners import compute_cached_velocity, create_runner, get_sampler_inputs
from yue2 import Sampling, SongRequest, YuE2Config, YuE2Model
from yue2.inference.token_decoder import Phase, TokenDecoder, build_sampling_params
from yue2.model import FullSequenceContext
from yue2_base.inference.sampler import compute_distribution, sample_token
from yue2_base.inference.sequence import SamplingParams, SequenceGroup

SMALL = {"text_vocab_size": 256, "codebook_size": 64, "vocab_size": 576, "num_hidden_layers": 2}
SMALL |= {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 256}


class StockAttention(FullSequenceContext):
    """Torch's own causal attention, with none of our routes."""

    def attend(self, layer_index, queries, keys, values, causal):
        keys, values = self.append(layer_index, keys, values)[:, None]
        attended = F.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, is_causal=causal, enable_gqa=True
        )
        return attended[0].transpose(0, 1).flatten(1)


def random_ids(count, limit):
    return torch.randint(limit, [count], generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def small_dir(tmp_path_factory):
    """The released head size, and attention sharp enough for rounded scores to matter."""
    torch.manual_seed(0)
    model = YuE2Model(YuE2Config(**SMALL))
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 2:
            tensor.normal_(std=1 if "embedding" in name else tensor.shape[1] ** -0.5)
        elif "q_norm" in name:
            tensor.fill_(3)
    folder = tmp_path_factory.mktemp("small")
    model.bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("length", [2, 5, 300])
@torch.inference_mode()
def test_changing_the_last_token_never_moves_an_earlier_logit(small_dir, dtype, length):
    model = YuE2Model.from_pretrained(small_dir, dtype=dtype, frozen=True)

    runner = create_runner(model)

    def compute_logits(last_id, is_cached):
        tokens = torch.cat([random_ids(length - 1, 256), torch.tensor([last_id])])

        def forward(context):
            return model.code_head(model.compute_hidden_states(tokens, torch.arange(length), context))

        with runner.cache.open_sequence() as sequence:
            runner.cache.reserve(sequence, length)
            return runner.run_forward("prefill", forward, sequence) if is_cached else forward(FullSequenceContext())

    for is_cached in (False, True):
        first, second = compute_logits(1, is_cached), compute_logits(2, is_cached)
        assert torch.equal(first[:-1], second[:-1])
        assert not torch.equal(first[-1], second[-1])


@pytest.mark.parametrize("checkpoint", ["model_dir", "small_dir"])
@torch.inference_mode()
@pytest.mark.slow
def test_tuned_bfloat16_is_within_twice_the_error_of_plain_bfloat16(request, checkpoint):
    folder, steps = request.getfixturevalue(checkpoint), 8
    tuned = YuE2Model.from_pretrained(folder, dtype="bfloat16", frozen=True)
    tokens = random_ids(12_000 + steps, tuned.config.vocab_size)
    exact, plain = (YuE2Model.from_pretrained(folder, dtype=dtype) for dtype in ("float32", "bfloat16"))
    states = {
        model: model.compute_hidden_states(tokens, torch.arange(len(tokens)), StockAttention())
        for model in (exact, plain)
    }
    runner, params = create_runner(tuned), SamplingParams(end_id=0, max_tokens=1)
    with runner.cache.open_sequence() as sequence:
        for position in (100, 5_000, 12_000):
            span, rows = slice(position, position + steps), []
            prefill(runner, sequence, tokens[:position].tolist())
            for token_id in tokens[span].tolist():
                rows.append(compute_next_logits(runner, SequenceGroup([sequence], [token_id], params, Phase.CODES)))
                sequence.token_ids.append(token_id)
            truth, stock = (model.code_head(states[model][span]) for model in (exact, plain))
            assert torch.dist(torch.cat(rows), truth) <= 2 * torch.dist(stock.float(), truth)


@torch.inference_mode()
def test_the_tuned_bfloat16_flow_is_within_twice_the_error_of_plain_bfloat16(small_dir):
    tokens, latents = random_ids(1500, 576), torch.randn(700, 64, generator=torch.Generator().manual_seed(0))

    def velocity(dtype, frozen):
        model = YuE2Model.from_pretrained(small_dir, dtype=dtype, frozen=frozen)
        if frozen:
            return compute_cached_velocity(model, tokens.tolist(), latents.to(model.dtype), 0.5).float()
        model.compute_hidden_states(tokens, torch.arange(1500), context := StockAttention())
        return model.compute_velocity(latents.to(model.dtype), 0.5, 1500, context).float()

    truth = velocity("float32", False)
    assert torch.dist(velocity("bfloat16", True), truth) <= 2 * torch.dist(velocity("bfloat16", False), truth)


def test_the_network_trains_and_no_token_sees_a_latent():
    model, latents = YuE2Model(YuE2Config(**SMALL)), torch.randn(40, 64, requires_grad=True)
    logits, velocity = model(random_ids(50, 576), latents, 0.3)
    assert torch.autograd.grad(logits.sum(), latents, allow_unused=True, retain_graph=True) == (None,)
    (logits.logsumexp(-1).mean() + velocity.square().mean()).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


def test_the_default_sizes_give_the_released_names_and_shapes():
    with torch.device("meta"):
        state = YuE2Model(YuE2Config()).released_state()
    entries = [*state, *(f"{name}:{'_'.join(map(str, tensor.shape))}" for name, tensor in state.items())]
    # DiffSynth's fingerprint of the released file.
    assert hashlib.md5(",".join(sorted(entries)).encode()).hexdigest() == "bbf2429c299689138aaea6cd6a9b80ab"


def test_a_saved_and_reloaded_model_gives_the_same_song(pipe, make_pipe, model_dir, tmp_path):
    pipe.model.save_pretrained(tmp_path / "model")
    OobleckVAE.from_pretrained(pipe.vae_dir).save_pretrained(tmp_path / "vae")
    saved, original = (load_file(folder / "model.safetensors") for folder in (tmp_path / "model", model_dir))
    torch.testing.assert_close(saved, original, atol=0, rtol=0)
    again = make_pipe(tmp_path / "model", vae=tmp_path / "vae")
    assert (again("folk", "la la").audio == pipe("folk", "la la").audio).all()


@pytest.fixture(scope="module")
def small_decoder():
    return TokenDecoder(YuE2Model(YuE2Config(**SMALL)))


@given(seed=st.integers(0, 2**63 - 1), top_k=st.integers(1, 600), cot=st.sampled_from(["full", "off"]))
def test_a_draw_is_that_of_multinomial_over_the_whole_vocabulary(small_decoder, seed, top_k, cot):
    config, sampling = small_decoder.model.config, Sampling(top_k=top_k).with_default_penalty(1.2)
    params = build_sampling_params(config, Phase.CODES, sampling, SongRequest("", "", cot, seed=seed))
    group, token_ids, forbidden_columns = get_sampler_inputs(small_decoder, Phase.CODES, params)
    generator = torch.Generator().manual_seed(seed)
    for logits in torch.randn(5, 1, len(token_ids), generator=torch.Generator().manual_seed(top_k)).bfloat16():
        ids, probabilities = compute_distribution(group, logits, token_ids, forbidden_columns)
        row = probabilities.new_zeros(1, 576).index_copy(1, ids, probabilities[None])
        token_id = sample_token(group, logits, token_ids, forbidden_columns, 576)
        assert token_id == torch.multinomial(row, 1, generator=generator)
        assert token_id in config.vocabulary.codes
        group.append_token(token_id, Phase.CODES)
