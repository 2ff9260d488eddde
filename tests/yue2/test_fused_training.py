"""The GPU training path against the reference path. On a CPU, torch's CPU kernel stands in for cuDNN's."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from yue2 import YuE2Config, YuE2Model
from yue2.training import objective, packed_attention
from yue2.training.cues import IGNORED
from yue2.training.examples import Example
from yue2.training.fused_operators import CompiledFunction
from yue2.training.packed_attention import PackedKeyValues, attend_separately, attend_with_cudnn, verify_cudnn
from yue2_base.training.adapters import Adapters

CPU = torch.device("cpu")


@pytest.fixture
def forward_kernel(monkeypatch):
    def run_forward(queries, keys, values, causal):
        assert queries.shape[2] % 32 == keys.shape[2] % 32 == 0
        output, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(queries, keys, values, 0, causal)
        return output, logsumexp[..., None].contiguous(), None

    def run_backward(tensors, logsumexp, state, causal):
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(*tensors, logsumexp[..., 0], 0, causal)

    monkeypatch.setattr(packed_attention, "BUCKET_SIZE", 32)
    monkeypatch.setattr(packed_attention, "run_forward_kernel", kernel := Mock(side_effect=run_forward))
    monkeypatch.setattr(packed_attention, "run_backward_kernel", run_backward)
    return kernel


def build_model(hidden_size, has_adapters, device=CPU):
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden_size, "intermediate_size": 2 * hidden_size, "head_dim": hidden_size // 8}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 4, "max_latent_frames": 256}
    model = YuE2Model(YuE2Config(**sizes, text_vocab_size=300, codebook_size=50, vocab_size=640))
    if has_adapters:
        Adapters(4, 4).add(model, r".*_proj")
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.01)
    for layer in [*model.token_expert.layers, *model.acoustic_expert.layers]:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return model.to(device)


def compute_gradients(model, lengths, uses_bfloat16):
    torch.manual_seed(1)
    songs = []
    for token_count, frame_count in lengths:
        tokens = torch.randint(model.config.vocab_size, (token_count,), device=model.device)
        targets = tokens.roll(-1).masked_fill(tokens % 5 == 0, IGNORED)
        latents, noise = torch.randn(2, frame_count, model.config.latent_dim, device=model.device)
        songs.append(Example(tokens, targets, latents, noise, 0.3, 0, None))
    with torch.autocast(model.device.type, torch.bfloat16, uses_bfloat16):
        hidden, context = objective.run_token_expert(model, songs)
        losses = [*objective.compute_token_losses(model, songs, hidden).values()]
        losses.append(objective.compute_flow_loss(songs, objective.run_acoustic_expert(model, songs, context)[0]))
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    loss = sum(total / count for total, count in losses)
    return dict(zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True)) | {"loss": loss.detach()}


def assert_close_in_bfloat16(actual, expected):
    errors = {name: ((actual[name] - tensor).norm() / tensor.norm()).item() for name, tensor in expected.items()}
    assert not {name: error for name, error in errors.items() if not error < 0.05}


@pytest.mark.parametrize("has_prefix", [False, True])
@pytest.mark.parametrize("score_offset", [0, -60])
def test_bucket_padding_changes_neither_outputs_nor_gradients(forward_kernel, has_prefix, score_offset):
    torch.manual_seed(0)
    lengths, prefix_lengths = [33, 64, 2, 40], [1, 32, 1, 70]
    queries, own, prefix = torch.randn(139, 4, 16), torch.randn(2, 139, 2, 16), torch.randn(2, 104, 2, 16)
    queries[..., 0], own[0, ..., 0], prefix[0, ..., 0] = 4, score_offset, score_offset
    inputs, output_gradient = [x.requires_grad_() for x in (queries, own, prefix)], torch.randn(139, 64)
    arguments = PackedKeyValues(*own, lengths), PackedKeyValues(*prefix, prefix_lengths) if has_prefix else None
    actual, expected = (
        [output, *torch.autograd.grad(output, inputs[: 2 + has_prefix], output_gradient)]
        for output in (attend_with_cudnn(queries, *arguments), attend_separately(queries, *arguments))
    )
    torch.testing.assert_close(actual, expected, atol=1e-3 if score_offset else 1e-5, rtol=1e-4)


@pytest.mark.parametrize("has_adapters", [False, True])
def test_the_fused_path_gives_the_reference_gradients(forward_kernel, monkeypatch, has_adapters):
    model, lengths = build_model(64, has_adapters), [(70, 30), (45, 51)]
    expected = compute_gradients(model, lengths, uses_bfloat16=False)
    monkeypatch.setattr(objective, "can_fuse", lambda *_: True)
    monkeypatch.setattr(objective, "can_use_cudnn", lambda *_: True)
    monkeypatch.setattr(objective, "CHUNK_LOGITS", 2**11)
    monkeypatch.setattr(CompiledFunction, "is_enabled", False)
    assert_close_in_bfloat16(compute_gradients(model, lengths, uses_bfloat16=True), expected)
    # Two songs in four layers. Only adapter training runs the kernel again for activation checkpointing.
    assert forward_kernel.call_count == (16 if has_adapters else 8)


def test_a_wrong_or_failing_kernel_is_rejected(forward_kernel, caplog):
    verify, correct_kernel = partial(verify_cudnn.__wrapped__, CPU, 4, 2, 16), forward_kernel.side_effect
    assert verify()
    forward_kernel.side_effect = lambda queries, keys, values, causal: correct_kernel(queries, keys, values, False)
    assert not verify()
    forward_kernel.side_effect = RuntimeError("no execution plan")
    assert not verify()
    assert "no execution plan" in caplog.text


def test_a_compiler_error_falls_back_to_eager_execution(monkeypatch, caplog):
    monkeypatch.setattr(CompiledFunction, "is_enabled", True)
    function = CompiledFunction(lambda x: x + 1, 1)

    def fail_compilation(graph, inputs):
        raise RuntimeError("no C compiler")

    function.compiled = torch.compile(function.function, backend=fail_compilation)
    assert function(torch.zeros(3)).tolist() == [1, 1, 1]
    assert not CompiledFunction.is_enabled
    assert "no C compiler" in caplog.text


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_the_gpu_path_gives_the_float32_gradients():
    model, lengths = build_model(1024, False, torch.device("cuda")), [(700, 300), (450, 600)]
    assert_close_in_bfloat16(compute_gradients(model, lengths, True), compute_gradients(model, lengths, False))
