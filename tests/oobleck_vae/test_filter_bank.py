import pytest
import torch

from oobleck_vae import OobleckConfig, OobleckVAE
from oobleck_vae.training import filter_bank

# The odd stride, and a first block with more filters than its input has components.
CONFIG = OobleckConfig(channels=3, c_mults=(5, 4, 8), strides=(2, 5, 6), latent_dim=12)


def chords(count, seed):
    """Three tones between 200 and 1,000 Hz, each with its own level on either side."""
    generator = torch.Generator().manual_seed(seed)
    hertz = 200 + 800 * torch.rand(count, 3, 1, generator=generator)
    tones = torch.sin(2 * torch.pi * hertz * torch.arange(CONFIG.decoded_samples(40)) / CONFIG.sample_rate)
    return 0.3 * torch.rand(count, 2, 3, generator=generator) @ tones


def test_the_filter_bank_gives_back_unheard_chords_before_any_step():
    vae, unheard = OobleckVAE(CONFIG), chords(8, seed=1)
    filter_bank.fit(vae, chords(24, seed=0))
    posterior = vae.posterior(unheard)
    error = vae.decode(posterior.mean) - unheard
    assert 10 * torch.log10(unheard.square().sum() / error.square().sum()) > 20
    assert posterior.mean.square().mean().sqrt() == pytest.approx(filter_bank.LATENT_RMS, rel=0.3)
    assert posterior.stdev.mean() == pytest.approx(filter_bank.POSTERIOR_STDEV, rel=0.05)


def test_silence_gives_a_start_that_is_finite():
    vae = OobleckVAE(CONFIG)
    filter_bank.fit(vae, 0 * chords(1, seed=0))
    assert all(weight.isfinite().all() for weight in vae.parameters())
