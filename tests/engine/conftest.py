import os
import re
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.engine import imitated_capture
from yue2 import GenerationConfig, YuE2Config, YuE2Model, YuE2Pipeline
from yue2_base import checkpoints, layers
from yue2_base.inference import execution

TINY_CONFIG = YuE2Config(
    hidden_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    intermediate_size=80,
    max_position_embeddings=2048,
    max_latent_frames=1024,
    text_vocab_size=512,  # That of the nano tokenizer.
    codebook_size=256,
    vocab_size=1024,
)


def pytest_configure(config):
    """Triton reads the variable when it is imported, and collecting other tests may import it."""
    if re.search(r"(?<!not )triton", config.getoption("markexpr")):
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    """A small vocabulary, and weights large enough for every cached token to affect the next one."""
    generator, model = torch.Generator().manual_seed(0), YuE2Model(TINY_CONFIG)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 2:
            tensor.normal_(std=1 if "token_embedding" in name else tensor.shape[1] ** -0.5, generator=generator)
        else:
            tensor.uniform_(0.5, 2, generator=generator)
    directory = tmp_path_factory.mktemp("tiny_model")
    model.save_pretrained(directory)
    shutil.copyfile(YuE2Model.nano / "qwen.tiktoken", directory / "qwen.tiktoken")
    return directory


@pytest.fixture(scope="session")
def tiny_model(tiny_model_directory):
    return YuE2Model.from_pretrained(tiny_model_directory, progress=False).requires_grad_(False)


@pytest.fixture(scope="session")
def create_pipeline(tiny_model_directory, vae_dir):
    def create(score_tokens=6, code_tokens=10, **options):
        """A greedy pipeline. Its runner is created on first use, with the execution modes of that time."""
        score, codes = ({"temperature": 0, "min_tokens": n, "max_tokens": n} for n in (score_tokens, code_tokens))
        return YuE2Pipeline.from_pretrained(
            tiny_model_directory,
            vae=vae_dir,
            device="cpu",
            dtype="float32",
            progress=False,
            generation_config=GenerationConfig(score, codes, ode_steps=1),
            **options,
        )

    return create


class UnpackedLinear:
    def __new__(cls, weight, bias=None):
        layer = layers.Linear(weight.shape[1], len(weight), bias is not None, device="meta").requires_grad_(False)
        state = {"weight": weight.clone()} | ({} if bias is None else {"bias": bias.clone()})
        layer.load_state_dict(state, assign=True)
        return layer


@pytest.fixture
def use_execution_modes(monkeypatch):
    """Returns a function after which new runners and models on the CPU are those of CUDA, with these modes."""

    def use(*modes):
        monkeypatch.setattr(execution, "list_execution_modes", lambda _: list(modes))
        monkeypatch.setattr(execution, "capture_graph", imitated_capture.capture_graph)
        monkeypatch.setattr(layers, "supports_vnni", lambda: False)
        for module in (checkpoints, layers):
            monkeypatch.setattr(module, "PackedLinear", UnpackedLinear)

    return use


@pytest.fixture
def triton_interpreter(monkeypatch):
    """Triton's interpreter, without two costs that dominate small kernels."""
    from triton.runtime import interpreter

    from yue2_base.kernels.triton_launch import wait_for_inputs

    assert isinstance(wait_for_inputs, interpreter.InterpretedFunction), "run pytest -m triton in its own process"
    builder = interpreter.interpreter_builder

    @cache
    def get_patched_function(function):
        """A nested call would patch the whole language again."""
        interpreter._patch_lang(function.fn)
        return function.rewrite()

    def call_function(function, *args, **kwargs):
        return get_patched_function(function)(*args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_function)
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
