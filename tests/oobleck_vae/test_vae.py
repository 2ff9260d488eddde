import pytest
import torch
from hypothesis import given, settings, strategies as st
from safetensors.torch import load_file

from oobleck_vae import OobleckConfig, OobleckVAE
from tests.support import VAE, assert_within

AUDIO, LATENT, ATOL, STRIDE = VAE.arrays["audio"], VAE.arrays["latent"], VAE.facts["atol"], VAE.facts["stride"]


@pytest.fixture(scope="module")
def vae(vae_dir):
    return OobleckVAE.from_pretrained(vae_dir)


def test_encoding_matches_the_released_code(vae):
    posterior = vae.posterior(AUDIO)
    for name in ("mean", "scale", "stdev"):
        assert_within(getattr(posterior, name), VAE.arrays[f"encode.{name}"], ATOL)
    generator = torch.Generator().manual_seed(VAE.facts["sample_seed"])
    assert_within(vae.encode(AUDIO, sample=True, generator=generator), VAE.arrays["encode.sample"], ATOL)
    assert_within(vae.encode(AUDIO[..., :1920]), VAE.arrays["encode.mean_one_frame"], ATOL)


@pytest.mark.parametrize("method", ["decode", "decode_tiled"])
def test_decoding_matches_the_released_code(vae, method):
    decode = getattr(vae, method)
    assert_within(decode(LATENT[..., :1]), VAE.arrays["decode.one_frame"], ATOL)
    assert_within(decode(LATENT[..., :3]), VAE.arrays["decode.three_frames"], ATOL)
    assert_within(decode(LATENT)[..., ::STRIDE], VAE.arrays["decode.whole_strided"], ATOL)
    assert_within(decode(LATENT)[..., -512:], VAE.arrays["decode.whole_tail"], ATOL)
    assert_within(decode(vae.encode(AUDIO))[..., ::STRIDE], VAE.arrays["round_trip_strided"], ATOL)


def test_seams_match_the_released_code(vae):
    audio = vae.decode_tiled(LATENT, VAE.facts["tiling"]["core_frames"])
    seams = torch.cat([audio[..., seam - 128 : seam + 128] for seam in VAE.facts["seam_samples"]])
    assert_within(seams, VAE.arrays["decode.tiled_seams"], ATOL)
    assert_within(audio[..., ::STRIDE], VAE.arrays["decode.tiled_strided"], ATOL)


def test_lengths_are_the_released_ones(vae):
    for frames, samples in VAE.facts["decoded_length"].items():
        assert vae.config.decoded_samples(int(frames)) == samples
    for samples, frames in VAE.facts["encoded_frames"].items():
        assert vae.encode(torch.zeros(1, 2, int(samples))).shape[-1] == frames


@settings(max_examples=15)
@given(frames=st.integers(1, 45), tile=st.integers(1, 50), pieces=st.integers(1, 5))
def test_tiling_leaves_audio_unchanged(vae, frames, tile, pieces):
    latents = torch.cat([LATENT, -LATENT])[..., :frames]
    assert_within(vae.decode_tiled(latents, tile), vae.decode(latents), 2e-5)
    assert_within(torch.cat(list(vae.decode_blocks(latents.chunk(pieces, -1), tile)), -1), vae.decode(latents), 2e-5)


@settings(max_examples=15)
@given(samples=st.integers(1920, 80_000), tile=st.integers(1, 50), pieces=st.integers(1, 40))
def test_tiling_leaves_latents_unchanged(vae, samples, tile, pieces):
    audio = torch.randn(2, 2, samples, generator=torch.Generator().manual_seed(0)) / 4
    with torch.no_grad():
        whole = vae.encoder(audio[:, :, None])[:, :64, 0]
    assert_within(vae.encode(audio.chunk(pieces, -1), tile_frames=tile), whole, 2e-5)


def test_no_layer_sees_more_of_a_longer_song(vae):
    def longest_input(frames):
        lengths = []
        with torch.nn.modules.module.register_module_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[-1])):
            vae.encode(vae.decode_blocks(torch.zeros(1, 64, frames)))
        return max(lengths)

    assert longest_input(400) < 1.1 * longest_input(40)


def test_what_is_saved_has_the_released_layout_and_the_same_sound(vae, tmp_path):
    vae.save_pretrained(tmp_path)
    shapes = {name: list(tensor.shape) for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    assert shapes == {name: entry["shape"] for name, entry in VAE.layout["tensors"].items()}
    assert torch.equal(OobleckVAE.from_pretrained(tmp_path).decode(LATENT), vae.decode(LATENT))


def test_a_new_model_trains_and_reloads(tmp_path):
    vae = OobleckVAE(OobleckConfig(channels=2, c_mults=(1, 2), strides=(2, 3), latent_dim=4, final_tanh=True))
    vae(AUDIO)[0].square().mean().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in vae.parameters())
    vae.decoder.layers[0].weight.data[0] = 0
    vae.save_pretrained(tmp_path)
    torch.testing.assert_close(OobleckVAE.from_pretrained(tmp_path).state_dict(), vae.state_dict(), atol=0, rtol=0)


def test_the_callers_code_keeps_its_gradients_between_blocks(vae):
    assert all(torch.is_grad_enabled() for _ in vae.decode_blocks(LATENT))


@pytest.mark.parametrize(
    ("method", "signal", "cause"),
    [
        ("encode", AUDIO[..., :1919], "one frame"),
        ("encode", AUDIO[:, :1], r"\(batch, 2, time\)"),
        ("encode", AUDIO.to(torch.int16), "floats"),
        ("encode", AUDIO / 0, "finite"),
        ("decode", LATENT[0], r"\(batch, 64, time\)"),
        ("decode_tiled", LATENT[..., :0], "one frame"),
        ("decode_tiled", LATENT * torch.nan, "finite"),
    ],
)
def test_bad_signals_are_refused(vae, method, signal, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(vae, method)(signal)
