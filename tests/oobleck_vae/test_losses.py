import math

import numpy as np
import pytest
import torch
from torch.distributions import Normal, kl_divergence as divergence
from torch.testing import assert_close

from oobleck_vae import Posterior
from oobleck_vae.training.discriminator import Discriminator, Verdict, feature_distance, hinge
from oobleck_vae.training.losses import SpectralLoss, a_weighting, convolve, kl_divergence

REAL, NOISE = torch.tensor(np.random.RandomState(0).uniform(-0.5, 0.5, (2, 2, 2, 4000)), dtype=torch.float32)
DECODED = REAL * torch.tensor([[[0.5], [1.0]], [[3.0], [0.2]]]) + 0.3 * NOISE.cumsum(-1) / 20


def test_the_spectral_loss_matches_auraloss():
    """From its MultiResolutionSTFTLoss (0.4.0) with perceptual weighting and the decoded signal as the target."""
    losses = SpectralLoss(48_000)(REAL, DECODED)
    assert losses["sum_difference"].item() == pytest.approx(1.145287, rel=1e-4)
    assert losses["left_right"].item() == pytest.approx(2.252599, rel=1e-4)


def test_only_sum_and_difference_notice_a_side_of_the_wrong_polarity():
    losses = SpectralLoss(48_000, [256])(REAL, REAL * torch.tensor([[1], [-1]]))
    assert losses["left_right"] == 0
    assert losses["sum_difference"] > 0.5


def test_silence_and_mono_give_finite_gradients():
    real = torch.stack([torch.zeros(2, 4000), REAL[0, :1].expand(2, -1)])
    for decoded in (real.clone().requires_grad_(), REAL.clone().requires_grad_()):
        sum(SpectralLoss(48_000, [256])(real, decoded).values()).backward()
        assert decoded.grad.isfinite().all()


@pytest.mark.parametrize(("hertz", "decibels"), [(500, -3.2), (1000, 0), (2000, 1.2), (4000, 1.0)])
def test_the_filter_follows_the_table_of_a_weighting_without_delay(hertz, decibels):
    tone = torch.sin(2 * math.pi * hertz * torch.arange(2000) / 48_000)
    assert_close(
        convolve(tone, a_weighting(48_000))[100:-100], tone[100:-100] * 10 ** (decibels / 20), atol=0.04, rtol=0
    )


def test_the_kl_term_is_twice_the_divergence_of_a_frame():
    posterior = Posterior(REAL * 4, NOISE * 4)
    expected = divergence(Normal(posterior.mean, posterior.stdev), Normal(0, 1)).sum(1).mean()
    assert_close(kl_divergence(posterior), 2 * expected)


def test_hinge_and_feature_distance_on_worked_numbers():
    real = Verdict(torch.tensor([2.0, 0.5]), [torch.tensor([1.0, 3]), torch.zeros(5)])
    fake = Verdict(torch.tensor([-3.0, 1.0]), [torch.tensor([2.0, 0]), torch.ones(5)])
    assert hinge(real, fake) == (0 + 0.5) / 2 + (0 + 2) / 2
    assert feature_distance(real, fake) == (2 + 1) / 2


def test_each_adversarial_loss_trains_one_side_only():
    discriminator, decoded = Discriminator(2, [256, 64]), DECODED.clone().requires_grad_()
    for name, loss in discriminator.losses(REAL, decoded).items():
        audio, *weights = torch.autograd.grad(
            loss, [decoded, *discriminator.parameters()], retain_graph=True, allow_unused=True
        )
        assert (audio is None) == (name == "hinge")
        assert all((weight is None) != (name == "hinge") for weight in weights)


def test_the_discriminator_learns_to_tell_noise_from_its_dull_copy():
    torch.manual_seed(0)
    discriminator = Discriminator(4, [32])
    real, dull = REAL[..., :200], REAL[..., :200] / 10
    optimiser = torch.optim.Adam(discriminator.parameters(), 0.02)
    for _ in range(30):
        optimiser.zero_grad()
        discriminator.losses(real, dull)["hinge"].backward()
        optimiser.step()
    unseen = NOISE[..., :200]
    assert discriminator.losses(unseen, unseen / 10)["adversarial"] > 0.5
    assert discriminator.losses(unseen, unseen)["adversarial"] < -0.5
