import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support import assert_within
from yue2.lora import adapted
from yue2_base import InputError
from yue2_base.checkpoints import Checkpoint

RANDOM = torch.Generator().manual_seed(0)
DOWN, UP = torch.randn(4, 48, generator=RANDOM), torch.randn(128, 4, generator=RANDOM)
ROWS = {"q_proj": slice(64), "k_proj": slice(64, 96), "v_proj": slice(96, 128)}


def separate(start, down, up, scale=1.0):
    pairs = [(f"{start}{name}", UP[rows] * scale) for name, rows in ROWS.items()]
    return {key: value.clone() for name, factor in pairs for key, value in ((name + down, DOWN), (name + up, factor))}


def fused(start):
    return {f"{start}.lora_down.weight": DOWN, f"{start}.lora_up.weight": UP, f"{start}.alpha": torch.tensor(2.0)}


def layouts(expert):
    """Each holds half of UP @ DOWN, as its tensors, its metadata and the configuration beside it."""
    block, prefix = f"layers.1.{expert}self_attn.", "diffusion_model" if expert else "text_encoders"
    ours = separate(f"model.{block}", ".lora_A.weight", ".lora_B.weight")
    peft = separate(f"base_model.model.model.{block}", ".lora_A.default.weight", ".lora_B.default.weight")
    yield ours, {"rank": "4", "alpha": "2"}, None
    yield peft, {}, {"r": 4, "lora_alpha": 1, "use_rslora": True}
    yield separate(block, ".lora_A", ".lora_B", 0.5), {}, None
    yield separate(f"adapters.{block.replace('.', '-')}", ".A", ".B"), {}, {"rank": 4, "alpha": 2}
    yield fused(f"{prefix}.model.layers.1.self_attn.qkv_proj"), {"alpha": "99"}, None
    yield {f"{prefix}.model.layers.1.self_attn.qkv_proj.diff": UP @ DOWN / 2}, {}, None


@pytest.mark.parametrize(("expert", "strength"), [("", 0.8), ("nar_", 0.3)])
def test_one_delta_gives_the_same_weights_in_every_layout(model_dir, tmp_path, expert, strength):
    base = Checkpoint(model_dir)
    for number, (tensors, metadata, beside) in enumerate(layouts(expert)):
        (folder := tmp_path / str(number)).mkdir()
        save_file(tensors, folder / "a.safetensors", metadata)
        if beside:
            (folder / "adapter_config.json").write_text(json.dumps(beside))
        merged = adapted(base, folder / "a.safetensors", 0.8, 0.3)
        assert len(merged.changes) == 3
        for projection, rows in ROWS.items():
            name = f"model.layers.1.{expert}self_attn.{projection}.weight"
            assert_within(merged.read(name), base.read(name) + strength * UP[rows] @ DOWN / 2, 1e-5)


def test_a_replaced_layer_is_blended_in_by_the_acoustic_strength(model_dir, tmp_path):
    save_file({"llm2vae.weight": torch.zeros(64, 48), "llm2vae.bias": torch.ones(64)}, tmp_path / "a")
    base = Checkpoint(model_dir)
    assert_within(
        adapted(base, tmp_path / "a", 1, 0.25).read("llm2vae.bias"), 0.75 * base.read("llm2vae.bias") + 0.25, 1e-6
    )


def test_an_adapter_changes_the_song_and_unloading_restores_it(make_pipe, tmp_path):
    save_file(fused("diffusion_model.model.layers.1.self_attn.qkv_proj"), tmp_path / "a")
    pipe = make_pipe()
    before = pipe("folk", "la")
    pipe.load_lora(tmp_path / "a")
    during = pipe("folk", "la")
    assert during.semantic.tokens == before.semantic.tokens
    assert np.abs(during.latents - before.latents).max() > 0.01
    assert (during.weights["lora"][0]["strengths"], "lora" in before.weights) == ([1, 1], False)
    pipe.unload_lora()
    with pytest.raises(InputError, match="other adapters"):
        pipe.retake(during, 0, 0.2)
    after = pipe("folk", "la")
    assert (after.request_identity, np.array_equal(after.audio, before.audio)) == (before.request_identity, True)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"hum_proj.0.weight": DOWN}, r"hum_proj\.0, which matches nothing"),
        ({"layers.9.mlp.up_proj.lora_A": DOWN, "layers.9.mlp.up_proj.lora_B": UP}, "matches nothing"),
        ({"layers.1.mlp.up_proj.lora_A": DOWN}, "lacks one of the two factors"),
        ({"layers.1.mlp.up_proj.lora_A": DOWN, "layers.1.mlp.up_proj.lora_B": UP}, r"shape \(128, 4\)"),
        ({"layers.1.mlp.up_proj.lokr_w1": DOWN}, "no part of a LoRA adapter"),
        ({"layers.1.mlp.up_proj.weight": torch.zeros(80, 48)}, "does not fit"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(model_dir, tmp_path, tensors, cause):
    save_file(tensors, tmp_path / "a")
    with pytest.raises(InputError, match=cause):
        adapted(Checkpoint(model_dir), tmp_path / "a", 1, 1)
