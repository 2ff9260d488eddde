from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st

from tests.support import assert_within
from yue2_base import attention, layers
from yue2_base.kernels import onednn

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 0.04, torch.float16: 0.005}


def compute_reference_attention(queries, keys, values, causal):
    """In float64, from (length, heads, dim) inputs. The queries are the last positions."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (x.double().repeat_interleave(group, dim=1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) / queries.shape[-1] ** 0.5
    if causal:
        scores[:, torch.arange(len(keys)) > torch.arange(len(keys) - len(queries), len(keys))[:, None]] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1)


def clear_probe_caches():
    for probe in (onednn.supports_onednn_matmul, onednn.supports_vnni, onednn.supports_weight_only_int8):
        probe.cache_clear()


@pytest.fixture(params=["native", "AVX2 only", "no oneDNN", "missing operators", "changed operators"])
def any_cpu(request, monkeypatch):
    if request.param == "AVX2 only":
        capabilities = {"avx2": torch.cpu.get_capabilities().get("avx2")}
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    elif request.param == "no oneDNN":
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    elif request.param == "missing operators":
        monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
        monkeypatch.delattr(torch, "_weight_int8pack_mm")
    elif request.param == "changed operators":
        monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", lambda weight: weight)
        monkeypatch.setattr(torch, "_weight_int8pack_mm", lambda x, weight, scale: x)
    clear_probe_caches()
    yield
    clear_probe_caches()


@pytest.mark.usefixtures("any_cpu")
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("rows", [1, 2, 8, 100])
def test_packed_linear_matches_linear(dtype, rows):
    torch.manual_seed(0)
    plain, x = torch.nn.Linear(1100, 2000).to(dtype).requires_grad_(False), torch.randn(rows, 1100).to(dtype)
    packed = layers.PackedLinear(plain.weight, plain.bias)
    assert_within(
        packed(x).double(), F.linear(x.double(), plain.weight.double(), plain.bias.double()), TOLERANCES[dtype]
    )
    torch.testing.assert_close(packed.state_dict(), plain.state_dict(), atol=0, rtol=0)


@pytest.mark.usefixtures("any_cpu")
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("rows", [1, 3, 100])
def test_int8_rounds_the_weights_but_not_an_input_with_outliers(dtype, rows):
    torch.manual_seed(0)
    weight, x = (torch.randn(700, 256) / 16).to(dtype), torch.randn(rows, 256).to(dtype)
    x[:, 0], weight[:, 0], weight[0] = 300, 0, 0
    expected = F.linear(x.double(), weight.double())
    assert 0.003 < torch.dist(layers.Int8Linear(weight)(x).double(), expected) / expected.norm() < 0.012


@pytest.mark.parametrize("rows", [1, 100])
@torch.inference_mode()
def test_an_offset_that_all_scores_share_costs_no_precision(rows):
    def measure_error(offset):
        torch.manual_seed(0)
        queries, (keys, values) = torch.randn(rows, 4, 128).bfloat16(), torch.randn(2, 1000, 2, 128).bfloat16()
        queries[..., 0] = keys[..., 0] = (offset * 128**0.5) ** 0.5
        cache = attention.LayerKVCache(2, 128, torch.bfloat16, torch.device("cpu"))
        cache.store(0, keys, values)
        return torch.dist(
            cache.attend(queries, False).double(), compute_reference_attention(queries, keys, values, False)
        )

    assert measure_error(100) < 1.5 * measure_error(0)


@pytest.mark.usefixtures("any_cpu")
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_cached_attention_matches_the_reference(dtype):
    @given(st.lists(st.tuples(st.sampled_from([1, 1, 3, 40, 300]), st.booleans(), st.integers(0, 50)), max_size=4))
    def check_steps(steps):
        torch.manual_seed(0)
        cache, history = (
            attention.LayerKVCache(2, 16, dtype, torch.device("cpu")),
            torch.empty(2, 0, 2, 16, dtype=dtype),
        )
        for rows, causal, discarded_count in steps:
            queries, new = torch.randn(rows, 4, 16).to(dtype), torch.randn(2, rows, 2, 16).to(dtype)
            start = max(0, history.shape[1] - discarded_count)
            history = torch.cat([history[:, :start], new], dim=1)
            cache.store(start, *new)
            expected = compute_reference_attention(queries, *history, causal)
            assert_within(cache.attend(queries, causal).double(), expected, TOLERANCES[dtype])

    with torch.inference_mode():
        check_steps()


@pytest.mark.usefixtures("any_cpu")
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("query_count", [5, 70, 600])
@torch.inference_mode()
def test_each_row_of_a_batch_attends_to_its_own_keys_only(dtype, query_count):
    torch.manual_seed(0)
    queries, (keys, values), lengths = torch.randn(2, query_count, 2, 16), torch.randn(2, 2, 90, 2, 16), [90, 33]
    queries, keys, values = (x.to(dtype) for x in (queries, keys, values))
    attended = attention.batch_attention(queries, keys, values, lengths)
    for row, length in enumerate(lengths):
        expected = compute_reference_attention(queries[row], keys[row, :length], values[row, :length], False)
        assert_within(attended[row].double(), expected, TOLERANCES[dtype])


@pytest.mark.parametrize("peak", [10, 45, 60, 200])
@torch.inference_mode()
def test_scores_far_above_the_estimated_maximum_get_correct_weights(peak):
    torch.manual_seed(0)
    queries, (keys, values) = torch.randn(40, 1, 16).bfloat16(), torch.zeros(2, 300, 1, 16).bfloat16()
    queries[..., 0], keys[100, 0, 0], keys[101, 0, 0], values[100], values[101] = 4, peak, peak - 1, 1, -1
    attended = attention.batch_attention(queries[None], keys[None], values[None])[0]
    assert_within(attended.double(), compute_reference_attention(queries, keys, values, False), 0.01)


@pytest.mark.usefixtures("any_cpu")
def test_row_chunks_match_one_pass_and_do_not_modify_the_module():
    torch.manual_seed(0)
    module, x = torch.nn.Sequential(layers.Linear(8, 32), torch.nn.GELU(), layers.Linear(32, 8)), torch.randn(3, 900, 8)
    with torch.no_grad():
        chunked = layers.apply_in_row_chunks(module, x)
    assert_within(chunked, module(x), 1e-5)
    assert module(x).requires_grad


@torch.no_grad()
def test_forward_hook_receives_all_rows():
    module, shapes = torch.nn.Sequential(layers.Linear(8, 8)), []
    module[0].register_forward_hook(lambda _, inputs, output: shapes.append(output.shape))
    layers.apply_in_row_chunks(module, torch.zeros(1, 3000, 8))
    assert shapes == [(1, 3000, 8)]
