from math import log

import pytest
import torch
from hypothesis import given, strategies as st

from yue2_base import InputError
from yue2_eval.reconstruction import evaluate, mel_distance, si_sdr, stft_distance

RATE = 48_000
NOISE = torch.randn(3, 2, 6000, generator=torch.Generator().manual_seed(0))


def tone(hertz):
    return torch.sin(2 * torch.pi * hertz * torch.arange(4800)[None] / RATE)


@pytest.mark.parametrize("rate", [16_000, RATE, 192_000])
@pytest.mark.parametrize("gain", [1, -1, 0.5, 3])
def test_a_gain_costs_its_difference_plus_its_logarithm(gain, rate):
    scores = evaluate(NOISE, gain * NOISE, rate)
    expected = abs(1 - abs(gain)) + abs(log(abs(gain)))
    assert scores["stft_distance"] == pytest.approx(expected, abs=1e-4)
    assert scores["mel_distance"] == pytest.approx(expected, abs=1e-4)
    assert scores["si_sdr"] > 90


def test_si_sdr_is_the_level_of_what_is_orthogonal_whatever_the_gain_and_offset():
    assert si_sdr(tone(440), 3 * (tone(440) + 0.1 * tone(1000)) + 0.2) == pytest.approx(20, abs=1e-3)


def test_the_mel_distance_hears_a_shift_less_in_the_treble():
    floor = NOISE[0, :1, :4800] / 100  # Or the logarithms would measure the window's leakage.
    bass, treble = (mel_distance(tone(hertz) + floor, tone(hertz + 100) + floor, RATE) for hertz in (300, 15_000))
    assert treble < bass / 2


def test_items_and_channels_are_scored_alone():
    reference = NOISE * torch.tensor([1, 0.1, 10])[:, None, None]
    estimate = reference + NOISE.flip(2)
    alone = [evaluate(*pair, RATE) for pair in zip(reference.view(6, 1, -1), estimate.view(6, 1, -1), strict=True)]
    for name, score in evaluate(reference, estimate, RATE).items():
        assert score == pytest.approx(sum(each[name] for each in alone) / 6, abs=1e-4)


@given(st.integers(1, 3000), st.sampled_from([0, 1]), st.sampled_from([0, 1, 2]))
def test_gradients_are_finite_at_any_length_and_in_silence(samples, level, other_level):
    reference, estimate = level * NOISE[0, :, :samples], (other_level * NOISE[0, :, :samples]).requires_grad_()
    loss = stft_distance(reference, estimate) + mel_distance(reference, estimate, RATE) - si_sdr(reference, estimate)
    loss.backward()
    assert loss.isfinite()
    assert estimate.grad.isfinite().all()


@pytest.mark.parametrize("loss", [stft_distance, lambda *x: mel_distance(*x, RATE), lambda *x: -si_sdr(*x)])
def test_a_step_down_the_gradient_helps(loss):
    estimate = (NOISE[0] + NOISE[1]).requires_grad_()
    before = loss(NOISE[0], estimate)
    before.backward()
    assert loss(NOISE[0], estimate - 0.1 * estimate.grad / estimate.grad.norm()) < before


def test_half_precision_is_measured_in_full():
    reference, estimate = NOISE[0].bfloat16(), NOISE[1].bfloat16()
    with torch.autocast("cpu"):
        scores = evaluate(reference, estimate, RATE)
    assert scores == evaluate(reference.float(), estimate.float(), RATE)


@pytest.mark.parametrize(
    "pair", [(NOISE, NOISE[..., 1:]), [NOISE[0, 0]] * 2, [NOISE[..., :0]] * 2, [NOISE.short()] * 2]
)
def test_signals_that_cannot_be_compared_are_refused(pair):
    with pytest.raises(InputError, match="the signals must"):
        evaluate(*pair, RATE)
