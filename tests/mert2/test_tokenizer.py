import json
from dataclasses import asdict, replace

import pytest
import torch
from safetensors.torch import load_file

from mert2 import MERT2, MERT2Config, SemanticTokenizer, TokenizerConfig, load_tokenizer
from mert2.network import Rotary
from tests.manual import command
from tests.support import MERT2 as CASE, assert_within, repeated
from yue2_base import InputError
from yue2_base.audio import write_audio

SIZES = MERT2Config(32, 48, 3, 2, 1, subsampling_channels=(128, 32, 32), subsampling_depths=(1, 1, 1))
CONFIG = TokenizerConfig(
    **asdict(replace(SIZES, variant="causal", context_seconds=2)), quantizer_layer=2, codebook_size=64, codebook_dim=8
)
WAVEFORM = repeated(CASE.arrays["waveform"], 36_500)


@pytest.fixture(scope="module")
def whole():
    torch.manual_seed(0)
    return SemanticTokenizer(CONFIG).eval()


@pytest.fixture(scope="module")
def folder(whole, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    whole.deployed().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("variant", ["causal", "fs"])
def test_only_causal_attention_sees_no_later_frame(variant, gradients):
    config = replace(SIZES, variant=variant)  # Its convolution is one frame wide.
    block, x = MERT2(config).layers[0], torch.randn(1, 40, 32)
    changed = torch.cat([x[:, :25], torch.randn(1, 15, 32)], dim=1)
    with torch.set_grad_enabled(gradients):
        before, after = (block(each, Rotary(40, config, x.device), [40]) for each in (x, changed))
    assert torch.allclose(before[:, :25], after[:, :25], atol=1e-6) == (variant == "causal")


def test_the_deployed_tokenizer_gives_the_nearest_entry_by_cosine_without_the_upper_layers(whole, folder):
    tokenizer = load_tokenizer(folder, progress=False)
    features = whole.quantizer.project(whole.embed(WAVEFORM, 24_000, layers=2)[2])
    nearest = torch.cosine_similarity(features[:, None], whole.quantizer.codebook, dim=-1).argmax(-1)
    assert (len(tokenizer.layers), tokenizer.config.codebook_size, len(nearest)) == (2, 64, 38)
    assert len(nearest.unique()) > 1
    assert_within(tokenizer.tokenize(WAVEFORM, 24_000), nearest, 0)


def test_the_layers_above_the_quantizer_see_only_the_codes(whole):
    entries = torch.nn.functional.normalize(whole.quantizer.codebook)[whole.tokenize(WAVEFORM, 24_000)]
    (from_codes,) = whole.above(whole.quantizer.restore(entries)[None], [len(entries)])
    assert_within(whole.embed(WAVEFORM, 24_000)[3], from_codes[0], 1e-5)


def test_audio_beyond_the_context_is_tokenized_in_equal_pieces(whole):
    piece = WAVEFORM[: 38 * 960]
    assert_within(whole.tokenize(piece.repeat(3), 24_000), whole.tokenize(piece, 24_000).repeat(3), 0)


def test_what_gives_no_codes_is_refused_with_the_cause(whole, mert2_dir):
    with pytest.raises(InputError, match="'mert2' model, which gives no codes"):
        load_tokenizer(mert2_dir)
    with pytest.raises(InputError, match="too loud"):
        whole.tokenize(WAVEFORM * 1e30, 24_000)


@pytest.mark.slow
def test_the_command_tokenizes_a_folder_and_lists_bad_files(whole, folder, tmp_path):
    write_audio(tmp_path / "in/song.wav", WAVEFORM.expand(2, -1).numpy(), 24_000)
    (tmp_path / "in/broken.mp3").write_text("not audio")
    result = command(f"mert2 tokenize in --model {folder} --output out", tmp_path)
    assert result.returncode == 1, result.stderr
    assert [row["status"] for row in json.loads(result.stdout)["results"]] == ["failed", "complete"]
    assert_within(load_file(tmp_path / "out/song.safetensors")["codes"], whole.tokenize(WAVEFORM, 24_000), 0)
