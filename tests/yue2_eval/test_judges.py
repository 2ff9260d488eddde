import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.profiler import ProfilerActivity, profile

from yue2_base import InputError
from yue2_eval.judges import JUDGES, require, settings
from yue2_eval.judges.head import Head


def test_looking_at_the_judges_imports_nothing_slow():
    program = "import sys, yue2_eval.judges as j; j.require('q3o'); j.settings('q3o'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "scipy", "mir_eval", "pypinyin", "av"} & set(modules)


def test_what_cannot_run_is_named_with_its_remedy(monkeypatch, tmp_path):
    with pytest.raises(InputError, match="no judge 'clap'; choose from lyrics, songbench"):
        require("clap")
    with pytest.raises(InputError, match=r"there is no \./whisper"):
        require("lyrics", "./whisper")
    monkeypatch.setattr(JUDGES["songbench"], "modules", ("not_installed",))
    with pytest.raises(InputError, match=r'needs not_installed: pip install "\.\[songbench\]"'):
        require("songbench")
    monkeypatch.setattr(JUDGES["songbench"], "modules", ())
    for model in (None, "absent.safetensors", str(tmp_path)):
        with pytest.raises(InputError, match=r"needs the weights file ckpt/songbench\.safetensors"):
            require("songbench", model)


def test_the_amcaps_install_hint_includes_the_packages_outside_its_extra(monkeypatch):
    monkeypatch.setattr(JUDGES["amcaps"], "modules", ("not_installed",))
    with pytest.raises(InputError, match=r'"\.\[amcaps\]" && pip install --no-deps amclap\S* omar-rq'):
        require("amcaps")


def test_results_are_known_by_the_weights_that_gave_them(tmp_path):
    for name, content in {"a": "one", "b": "one", "c": "two"}.items():
        (tmp_path / name).write_text(content)
    a, b, c = (settings("songeval", str(tmp_path / name)) for name in "abc")
    assert a == b != c
    assert settings("lyrics") == settings("lyrics", JUDGES["lyrics"].default_model) != settings("lyrics", "a/b")
    before = settings("lyrics", str(tmp_path))
    (tmp_path / "a").write_text("trained further")
    assert settings("lyrics", str(tmp_path)) != before


def released_head(path, outputs, width=16):
    """Torch's own layers under the released names."""
    torch.manual_seed(0)
    parts = nn.ModuleDict(
        {
            "ffd": nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)),
            "attn": nn.ModuleList(nn.MultiheadAttention(width, 8, batch_first=True) for _ in range(4)),
            "fc": nn.Linear(2 * width, outputs),
        }
    )
    for weight in parts.parameters():
        nn.init.normal_(weight, std=0.2)
    save_file(parts.state_dict(), path)
    return parts


@pytest.mark.parametrize(("name", "outputs", "spread", "middle"), [("songeval", 5, 2, 3), ("songbench", 7, 4.5, 5.5)])
def test_the_head_is_what_torchs_own_layers_compute(tmp_path, name, outputs, spread, middle):
    parts, features = released_head(tmp_path / "head", outputs).double(), torch.randn(1, 1100, 16).double()
    mixed = fed = parts.ffd(features)
    for layer in parts.attn:
        mixed, _ = layer(mixed, mixed, mixed)
    expected = spread * parts.fc(torch.cat([mixed.mean(1), fed.amax(1)], 1)).tanh() + middle
    head = Head.from_file(tmp_path / "head", len(JUDGES[name].dimensions), JUDGES[name].scale)
    torch.testing.assert_close(head.double()(features), expected)


def test_the_head_never_holds_a_score_for_every_pair_of_frames():
    head, frames = Head(16, 5, (1, 5)).eval(), 3000
    with torch.inference_mode(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        head(torch.zeros(1, frames, 16))
    assert 0 < max(event.cpu_memory_usage for event in record.events()) < frames**2


def test_a_wrong_weights_file_is_explained(tmp_path):
    path = tmp_path / "head"
    tensors = released_head(path, 5).state_dict()
    cases = {
        "gives 5 scores, not 7": lambda: None,
        "not whole safetensors": lambda: path.write_bytes(path.read_bytes()[:-9]),
        "git lfs pull": lambda: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
        "no fc.weight": lambda: save_file({"other": torch.ones(1)}, path),
        "does not fit.*fc.bias": lambda: save_file(tensors | {"fc.weight": torch.ones(7, 32)}, path),
    }
    for cause, spoil in cases.items():
        spoil()
        with pytest.raises(InputError, match=cause):
            Head.from_file(path, 7, (1, 10))
