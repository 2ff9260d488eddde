import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from mert2 import MERT2, CodeHead, MERT2Config, load_tokenizer
from mert2.code_head import CodeHeadConfig
from tests.support import run, stand_in_hub
from yue2_base import InputError
from yue2_base.audio import write_audio

RATE, WINDOW = 24_000, 64
DEEP = MERT2Config(16, 16, 22, 2, 3, n_fft=256, win_length=256, num_mel_bins=8, subsampling_channels=(8, 8, 16))


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    torch.manual_seed(0)
    MERT2(replace(DEEP, subsampling_depths=(1, 1, 1))).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def stock():
    torch.manual_seed(1)
    block = nn.TransformerEncoderLayer(32, 8, 48, activation="gelu", batch_first=True, norm_first=True)
    enc = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
    head = nn.ModuleDict({"inp": nn.Linear(16, 32), "enc": enc, "norm": nn.LayerNorm(32), "head": nn.Linear(32, 300)})
    head.pos = nn.Parameter(torch.empty(1, WINDOW, 32))
    for weight in head.parameters():
        nn.init.normal_(weight, std=0.3)
    return head.eval()


@pytest.fixture(scope="module")
def community_file(stock, tmp_path_factory):
    path = tmp_path_factory.mktemp("community") / "tokenizer_head_joint_v9.safetensors"
    save_file(stock.state_dict(), path)
    return path


@pytest.fixture(scope="module")
def head(community_file, parent):
    return load_tokenizer(community_file, parent, progress=False)


def noise(seconds):
    generator = torch.Generator().manual_seed(2)
    levels = torch.rand(int(seconds * 10) + 1, generator=generator).repeat_interleave(RATE // 10)
    return torch.randn(int(seconds * RATE), generator=generator) * levels[: int(seconds * RATE)] / 8


@torch.no_grad()
def published(stock, encoder, audio):
    pieces = [piece for piece in audio.split(30 * RATE) if len(piece) >= RATE]
    x = torch.cat([encoder(piece[None], output_hidden_states=True).hidden_states[20][0] for piece in pieces])
    x = F.interpolate(x.T[None], round(25 * len(audio) / RATE), mode="linear")[0].T.numpy()
    x = torch.tensor((x - x.mean(0)) / (x.std(0) + 1e-5))
    codes, last = torch.full([len(x)], -1), max(0, len(x) - WINDOW)
    for start in sorted({*range(0, last + 1, WINDOW // 2), last}):
        window = x[start : start + WINDOW]
        padded = F.pad(window, (0, 0, 0, WINDOW - len(window)))[None]
        guess = stock.head(stock.norm(stock.enc(stock.inp(padded) + stock.pos)))[0].argmax(-1)
        kept = slice(WINDOW // 4 if start else 0, len(window) if start == last else WINDOW * 3 // 4)
        codes[start:][kept] = guess[kept]
    return codes


@pytest.mark.parametrize("seconds", [1.5, 7.03, *(pytest.param(s, marks=pytest.mark.slow) for s in (30.6, 33.3))])
def test_the_communitys_file_gives_the_codes_of_stock_layers_under_the_published_procedure(
    head, stock, parent, seconds
):
    codes = head.tokenize(noise(seconds), RATE)
    assert codes.dtype == torch.int64
    assert codes.tolist() == published(stock, MERT2.from_pretrained(parent, progress=False), noise(seconds)).tolist()
    assert len(codes.unique()) > 5
    assert head.config.codebook_size == 300


@pytest.mark.slow
def test_the_default_sizes_fill_the_published_file():
    with torch.device("meta"):
        state = CodeHead(CodeHeadConfig()).state_dict()
    header = 171_278_808 - sum(tensor.nbytes for tensor in state.values())
    assert len(state) == 103
    assert 0 < header < 12_000


def test_the_shortest_recording_and_silence_get_codes(head):
    assert head.tokenize(noise(0.045), RATE).shape == (1,)
    assert head.tokenize(np.zeros((2, 44_100)), 44_100).shape == (25,)


@pytest.mark.slow
def test_a_saved_head_names_its_parent_and_layer(head, parent, mert2_dir, tmp_path):
    own = CodeHead(replace(head.config, base_model_name_or_path=str(parent), base_model_sha256=head.parent.sha256))
    own.load_state_dict(head.state_dict())
    own.save_pretrained(tmp_path / "head")
    loaded = load_tokenizer(tmp_path / "head", progress=False)
    assert loaded.tokenize(noise(1), RATE).equal(head.tokenize(noise(1), RATE))
    assert not loaded.state_dict().keys() - head.state_dict().keys()
    MERT2(head.parent.encoder.config).save_pretrained(tmp_path / "other")
    with pytest.raises(InputError, match=r"not this head's parent.*SHA-256"):
        load_tokenizer(tmp_path / "head", tmp_path / "other")
    with pytest.raises(InputError, match=r"reads layer 21, but .* has only 3"):
        load_tokenizer(tmp_path / "head", mert2_dir)
    with pytest.raises(InputError, match="name the folder"):
        load_tokenizer(tmp_path / "head/model.safetensors", parent)


def test_a_half_precision_file_loads(community_file, parent, tmp_path):
    save_file({k: v.bfloat16() for k, v in load_file(community_file).items()}, tmp_path / "v9.bf16.safetensors")
    head = CodeHead.from_pretrained(tmp_path / "v9.bf16.safetensors", parent, dtype="bfloat16", progress=False)
    assert head.tokenize(noise(0.4), RATE).shape == (10,)


def test_bad_files_are_refused_with_the_cause(community_file, parent, tmp_path):
    tensors = load_file(community_file)
    save_file({"lora": torch.ones(2)}, tmp_path / "lora.safetensors")
    save_file({k: v for k, v in tensors.items() if k != "norm.bias"}, tmp_path / "partial.safetensors")
    save_file(tensors | {"inp.weight": torch.ones(32, 24)}, tmp_path / "wide.safetensors")
    (tmp_path / "cut.safetensors").write_bytes(community_file.read_bytes()[:5000])
    torch.save({"model": tensors}, tmp_path / "v4.pt")
    causes = {
        "lora.safetensors": "is not a code head",
        "partial.safetensors": "1 missing, such as norm.bias",
        "wide.safetensors": "16 wide, not 24",
        "cut.safetensors": "cut short",
        "v4.pt": "is a pickle",
        "absent.safetensors": "there is no file",
    }
    for name, cause in causes.items():
        with pytest.raises((InputError, FileNotFoundError), match=cause):
            load_tokenizer(tmp_path / name, parent, progress=False)
    with pytest.raises(InputError, match="is a pickle"):
        load_tokenizer("owner/repo/v4.pt", parent)


@pytest.mark.slow
def test_the_command_fetches_only_the_named_file_of_a_repo(community_file, head, parent, tmp_path):
    repo = shutil.copytree(community_file.parent, tmp_path / "repo")
    (repo / "tokenizer_head_joint_v4.pt").write_bytes(b"a pickle")
    write_audio(tmp_path / "a.wav", noise(2).expand(2, -1).numpy(), RATE)
    with stand_in_hub({"someone/heads": repo}) as (address, fetched):
        env = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hub")}
        line = ["mert2", "tokenize", tmp_path / "a.wav", "--base-model", parent, "--output", tmp_path, "--quiet"]
        result = run(*line, "--model", f"someone/heads/{community_file.name}", env=env)
        absent = run(*line, "--model", "someone/heads/v1.safetensors", env=env)
    assert absent.returncode == 2
    assert absent.stderr.endswith("error: someone/heads has no file v1.safetensors\n")  # After the Hub's own warning.
    assert json.loads(result.stdout)["complete"] == 1, result.stderr
    assert fetched == [community_file.name]
    assert load_file(tmp_path / "a.safetensors")["codes"].equal(head.tokenize(tmp_path / "a.wav"))
