import logging
import shutil
from functools import partial

import pytest
import torch

from tests.support import assert_within
from yue2 import YuE2Config, YuE2Model
from yue2.inference.token_decoder import Phase, TokenDecoder, get_cache_layout
from yue2_base import layers
from yue2_base.inference import compiled_runner
from yue2_base.inference.compiled_runner import MIN_TOKEN_BUDGET, CompiledModelRunner, should_compile
from yue2_base.inference.eager_runner import EagerModelRunner
from yue2_base.inference.kv_cache import ContiguousKVCache
from yue2_base.inference.model_runner import Prefill
from yue2_base.inference.sequence import SamplingParams, Sequence, SequenceGroup
from yue2_base.kernels import cpu_decode

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield


@pytest.fixture(autouse=True)
def unpacked_weights(monkeypatch):
    """As on a CPU with AVX2 only."""
    supports_matmul = layers.supports_onednn_matmul
    monkeypatch.setattr(
        layers, "supports_onednn_matmul", lambda dtype: dtype == torch.float32 and supports_matmul(dtype)
    )
    monkeypatch.setattr(layers, "supports_vnni", lambda: False)


@pytest.fixture
def graphs(monkeypatch):
    """The traced graphs, which run without code generation."""
    traced_graphs = []

    def record_graph(graph, _):
        traced_graphs.append(graph)
        return graph

    torch.compiler.reset()
    compile_function = partial(torch.compile, backend=record_graph, fullgraph=True, dynamic=False)
    monkeypatch.setattr(compiled_runner, "compile_function", compile_function)
    return traced_graphs


def create_runner(runner_class, int8=False):
    int8_modules = ["token_expert", "code_head"] if int8 else []
    model = YuE2Model.from_pretrained(
        "nano", device=CPU, dtype="bfloat16", frozen=True, int8=int8_modules, progress=False
    )
    return runner_class(TokenDecoder(model), ContiguousKVCache(get_cache_layout(model.config, model.dtype, CPU)))


def compute_forced_logits(runner, row_count=1, max_tokens=MIN_TOKEN_BUDGET):
    """Of four steps, during which the cache of the first sequence grows."""
    sequences = [Sequence() for _ in range(row_count)]
    for index, sequence in enumerate(sequences):
        assert runner.prefill_chunk(Prefill(sequence, list(range(254 // (index + 1)))))
    group = SequenceGroup(sequences, [1] * row_count, SamplingParams(end_id=0, max_tokens=max_tokens), Phase.CODES)
    steps = []
    for token_id in range(4):
        for sequence in sequences:
            runner.cache.reserve(sequence, 1)
        steps.append(runner.compute_logits([group])[0][0].float())
        group.append_token(token_id, Phase.CODES)
    return torch.stack(steps)


def assert_matches_eager(runner, row_count=1, int8=False):
    expected = compute_forced_logits(create_runner(EagerModelRunner, int8), row_count)
    assert torch.dist(compute_forced_logits(runner, row_count), expected) < 0.03 * expected.norm()


@pytest.mark.parametrize("row_count", [1, 2])
@pytest.mark.parametrize("output_count", [3, 64, 70])
@pytest.mark.parametrize("layer_class", [layers.PackedLinear, layers.Int8Linear])
def test_gemv_matches_the_layer(layer_class, output_count, row_count):
    torch.manual_seed(0)
    layer = layer_class(torch.randn(output_count, 256).bfloat16() / 16, torch.randn(output_count).bfloat16())
    x = (torch.randn(row_count, 256) + 1).bfloat16()
    assert_within(cpu_decode.apply_linear(layer, x).float(), layer(x).float(), 0.04)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("row_count", [1, 3])
@pytest.mark.parametrize(("output_count", "has_bias"), [(64, True), (128, False), (70, True)])
def test_single_row_linear_matches_the_layer(dtype, row_count, output_count, has_bias):
    torch.manual_seed(0)
    bias = torch.randn(output_count).to(dtype) if has_bias else None
    layer, x = layers.PackedLinear(torch.randn(output_count, 256).to(dtype) / 16, bias), torch.randn(row_count, 256)
    assert_within(layers.SingleRowLinear(layer)(x).float(), layer(x).float(), 1e-5 if dtype == torch.float32 else 0.04)


@pytest.mark.parametrize(("row_count", "int8"), [(1, False), (2, True)])
def test_all_layers_and_lengths_share_one_graph(graphs, row_count, int8):
    runner = create_runner(CompiledModelRunner, int8)
    assert_matches_eager(runner, row_count, int8)
    assert runner.execution_mode == "torch-compile"
    assert len(graphs) == 2  # The layer and the head.


@pytest.mark.parametrize(("row_count", "max_tokens"), [(1, MIN_TOKEN_BUDGET - 1), (3, MIN_TOKEN_BUDGET)])
def test_short_requests_and_large_batches_stay_eager_after_a_compilation(graphs, row_count, max_tokens):
    runner = create_runner(CompiledModelRunner)
    compute_forced_logits(runner)
    expected = compute_forced_logits(create_runner(EagerModelRunner), row_count, max_tokens)
    assert torch.equal(compute_forced_logits(runner, row_count, max_tokens), expected)
    assert runner.execution_mode == "eager"


def raise_compiler_error(*_):
    raise RuntimeError("no compiler\nand its output")


@pytest.mark.parametrize(
    ("compile_function", "cause"),
    [(raise_compiler_error, "no compiler"), (lambda function: lambda *arguments: function(*arguments) / 2, "differ")],
)
def test_a_failure_logs_one_line_and_continues_eagerly(monkeypatch, caplog, compile_function, cause):
    monkeypatch.setattr(compiled_runner, "compile_function", compile_function)
    monkeypatch.setattr(compiled_runner.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(compiled_runner.logger, "propagate", False)
    runner = create_runner(CompiledModelRunner)
    with caplog.at_level(logging.WARNING):
        assert torch.equal(compute_forced_logits(runner), compute_forced_logits(create_runner(EagerModelRunner)))
    (message,) = caplog.messages
    assert cause in message
    assert "\n" not in message
    assert runner.execution_mode == "eager"


def test_only_large_emulated_models_are_compiled(monkeypatch):
    monkeypatch.setattr(compiled_runner, "supports_onednn_matmul", lambda dtype: dtype == torch.float32)
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "missing" else name)
    layout = get_cache_layout(YuE2Config(), torch.bfloat16, CPU)
    assert should_compile(layout)
    assert not should_compile(layout._replace(dtype=torch.float32))
    assert not should_compile(layout._replace(device=torch.device("mps")))
    assert not should_compile(create_runner(EagerModelRunner).cache.layout)
    for name, value in {"CXX": "missing", "YUE2_EXECUTION": "torch-eager"}.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert not should_compile(layout)


@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
def test_generated_code_matches_the_eager_step(int8):
    if not should_compile(get_cache_layout(YuE2Config(), torch.bfloat16, CPU)):
        pytest.skip("this machine does not compile decode steps")
    torch.compiler.reset()
    runner = create_runner(CompiledModelRunner, int8)
    assert_matches_eager(runner, 2, int8)
    assert runner.execution_mode == "torch-compile"
