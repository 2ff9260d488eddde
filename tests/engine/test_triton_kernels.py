"""Each Triton kernel, in the interpreter, against its plain torch version."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from oobleck_vae.network import snake
from tests.engine.sampler_cases import (
    CASES,
    COLUMN_IDS,
    VOCABULARY_SIZE,
    assert_reference_distribution,
    create_case,
    sample_batch,
    sample_case,
)
from yue2_base import layers
from yue2_base.inference.batch_sampler import MAX_FAST_TOP_K
from yue2_base.inference.decode_operators import DecodeOperators, PagedKeys
from yue2_base.operators import HeadEncoding, HeadLayout, RMSNorm, RotaryEmbedding

pytestmark = pytest.mark.triton

PLAIN = DecodeOperators()
PAGE_SIZE = 32
TOLERANCES = {torch.float32: {"atol": 2e-5, "rtol": 1e-4}, torch.float16: {"atol": 1e-2, "rtol": 1e-2}}


@pytest.fixture
def operators(triton_interpreter):
    from yue2_base.kernels.triton_operators import TritonOperators

    torch.manual_seed(0)
    with torch.inference_mode():
        yield TritonOperators(use_pdl=False)


def create_norm(width, dtype=torch.float32):
    norm = RMSNorm(width, 1e-3).to(dtype)
    norm.weight.uniform_(0.5, 2)
    return norm


def create_encoding(positions, head_dim, dtype):
    rotary = RotaryEmbedding(positions, head_dim, 10_000, 512, dtype)
    return HeadEncoding(create_norm(head_dim, dtype), create_norm(head_dim, dtype), rotary)


@pytest.mark.parametrize("row_count", [1, 3, 5, 70])
@pytest.mark.parametrize("weight_type", ["float32", "float16", "int8"])
@pytest.mark.parametrize(
    "features", ["", "norm", "residual", "norm swiglu", "bias gelu", "bias residual", "bias swiglu residual"]
)
def test_linear(operators, monkeypatch, row_count, weight_type, features):
    """The widths fill no tile, and the input takes several chunks."""
    monkeypatch.setattr("yue2_base.kernels.triton_linear.MAX_BLOCK_K", 32)
    monkeypatch.setattr(layers, "supports_vnni", lambda: False)
    if row_count == 70 and "norm" in features:
        row_count = 6  # The norm takes one program for each row.
    dtype = torch.float16 if weight_type == "float16" else torch.float32
    reference = layer = nn.Linear(72, 74, "bias" in features, dtype=dtype)
    if weight_type == "int8":
        layer = layers.Int8Linear(reference.weight, reference.bias)
        reference.weight.copy_(layer.quantized_weight * layer.scale[:, None])
    activation = next((name for name in ("swiglu", "gelu") if name in features), None)
    x, residual = torch.randn(row_count, 72, dtype=dtype), torch.randn(row_count, 37 if activation == "swiglu" else 74)
    options = {
        "norm": create_norm(72, dtype) if "norm" in features else None,
        "activation": activation,
        "residual": residual.to(dtype) if "residual" in features else None,
    }
    expected = PLAIN.linear(x, [reference], **options)
    assert_close(operators.linear(x, [layer], **options), expected, **TOLERANCES[dtype])


@pytest.mark.parametrize("row_count", [2, 5])
def test_linear_with_float32_activations_and_half_weights(operators, row_count):
    """As in SheetSage2, whose norms and residuals stay in float32."""
    x, layer = torch.randn(row_count, 40), layers.Linear(40, 40, dtype=torch.float16)
    for residual in (None, x):
        expected = PLAIN.linear(x, [layer], residual=residual)
        assert_close(operators.linear(x, [layer], residual=residual), expected, **TOLERANCES[torch.float16])


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_linear_of_separate_layers(operators, activation):
    x, projections = torch.randn(2, 24), [nn.Linear(24, 10), nn.Linear(24, 10)]
    options = {"norm": create_norm(24), "activation": activation}
    assert_close(operators.linear(x, projections, **options), PLAIN.linear(x, projections, **options))


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_head_encoding(operators, dtype):
    layout = HeadLayout(6, 3, 16, create_encoding(torch.tensor([0, 1, 77, 511]), 16, dtype))
    qkv = torch.randn(4, 12 * 16, dtype=dtype)
    assert_close(operators.split_heads(qkv, layout), PLAIN.split_heads(qkv, layout), **TOLERANCES[dtype])


def create_paged_keys(lengths, kv_head_count, head_dim, dtype):
    """Shuffled pages, with NaN in every slot beyond `lengths`."""
    row_count, page_count = len(lengths), max(lengths) // PAGE_SIZE + 1
    block_tables = (torch.randperm(row_count * page_count) + 1).view(row_count, page_count).int()
    pools = torch.full((2, block_tables.numel() + 1, PAGE_SIZE, kv_head_count, head_dim), torch.nan, dtype=dtype)
    for table, length in zip(block_tables, lengths, strict=True):
        positions = torch.arange(length)
        rows = torch.randn(2, length, kv_head_count, head_dim, dtype=dtype)
        pools[:, table[positions // PAGE_SIZE], positions % PAGE_SIZE] = rows
    return PagedKeys(tuple(pools), block_tables, torch.tensor(lengths, dtype=torch.int32))


@pytest.mark.parametrize(
    ("lengths", "head_counts", "has_encoding", "dtype"),
    [
        ([0], (2, 1), True, torch.float32),
        ([75], (3, 1), True, torch.float32),
        ([0, 1, 31, 32, 33, 64, 17, 300], (4, 2), True, torch.float32),
        ([0, 1, 31, 32, 33, 64, 17, 300], (2, 2), False, torch.float32),
        ([0, 63, 64, 400], (2, 1), True, torch.float16),
    ],
)
def test_self_attention(operators, lengths, head_counts, has_encoding, dtype):
    cached = create_paged_keys(lengths, head_counts[1], 16, dtype)
    expected_cache = cached._replace(pages=tuple(pool.clone() for pool in cached.pages))
    layout = HeadLayout(*head_counts, 16, create_encoding(cached.lengths, 16, dtype) if has_encoding else None)
    qkv = torch.randn(len(lengths), (head_counts[0] + 2 * head_counts[1]) * 16, dtype=dtype)
    expected = PLAIN.append_and_attend(qkv, layout, expected_cache)
    assert_close(operators.append_and_attend(qkv, layout, cached), expected, **TOLERANCES[dtype])
    assert_close(cached.pages, expected_cache.pages, equal_nan=True, **TOLERANCES[dtype])


def test_cross_attention_writes_nothing(operators):
    cached, queries = create_paged_keys([1, 32, 33, 150], 2, 32, torch.float32), torch.randn(4, 2, 32)
    original_pages = tuple(pool.clone() for pool in cached.pages)
    assert_close(operators.attend_to_pages(queries, cached), PLAIN.attend_to_pages(queries, cached))
    assert_close(cached.pages, original_pages, equal_nan=True, atol=0, rtol=0)


def assert_same_samples(operators, cases, *options):
    groups = [case.create_group(2**63 - 1 - 3**index) for index, case in enumerate(cases)]
    logits = torch.cat([case.logits for case in cases])
    (token_ids, state), (expected_ids, expected_state) = (
        sample_batch(backend, groups, logits, *options) for backend in (operators, PLAIN)
    )
    assert token_ids == expected_ids
    assert_close(state, expected_state, atol=0, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_the_sampler_gives_the_tokens_and_the_state_of_the_plain_sampler(operators, name):
    assert_same_samples(operators, [CASES[name]] * 6)


@pytest.mark.filterwarnings("ignore:invalid value")  # The non-finite logits.
@pytest.mark.parametrize("max_chunk_count", [32, 16])
def test_the_sampler_on_a_mixed_batch_of_rounded_logits_in_several_blocks(operators, monkeypatch, max_chunk_count):
    monkeypatch.setattr("yue2_base.kernels.triton_sampling.MAX_CHUNK_COUNT", max_chunk_count)
    monkeypatch.setattr("yue2_base.kernels.triton_sampling.SCORE_BLOCK", 128)
    cases = [
        create_case({20: 0}, top_k=top_k, top_p=top_p)._replace(
            logits=(4 * torch.randn(1, len(COLUMN_IDS))).round() / 4
        )
        for top_k in (1, 2, 19, 30, MAX_FAST_TOP_K)
        for top_p in (0.5, 1)
    ]
    assert_same_samples(operators, [*cases, *(create_case({20: value}) for value in (torch.nan, torch.inf))])


def test_the_sampler_with_a_top_k_beyond_its_capacity(operators):
    assert_same_samples(operators, [create_case({20: 0.1}, background=0.0, top_k=290)] * 8, VOCABULARY_SIZE)


@pytest.mark.parametrize("name", ["tie_at_top_k", "tie_at_top_p"])
def test_the_sampler_has_the_distribution_of_the_cpu_sampler(operators, name):
    assert_reference_distribution(sample_case(operators, CASES[name], 80), CASES[name])


@pytest.mark.usefixtures("operators")
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_snake(memory_format):
    from oobleck_vae.triton_snake import apply_snake

    x, (frequency, gain) = torch.randn(2, 6, 1, 101).to(memory_format=memory_format), torch.rand(2, 6, 1, 1) + 0.5
    assert_close(apply_snake(x, frequency, gain), snake(x, frequency, gain))
