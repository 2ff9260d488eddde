"""A start for a narrow VAE: the linear filter bank that keeps most of some audio's energy.

From random weights, a decoder takes very long to learn pitch. So the residual units and Snakes are all but switched
off, and each convolution between them is solved for: the encoder's keeps the principal components of its windowed
input, and the decoder's, its transpose, adds them up again.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from oobleck_vae.network import ResidualUnit, Snake
from oobleck_vae.vae import OobleckVAE

Convolution = nn.Conv2d | nn.ConvTranspose2d

QUIET = 1e-3  # The gain of what is switched off. With zero, it could not begin to learn.
LATENT_RMS, POSTERIOR_STDEV = 0.5, 0.05  # At the start. The KL term then brings the latents to about unit scale.


@torch.no_grad()
def fit(vae: OobleckVAE, audio: Tensor) -> None:
    """Set a new VAE's weights for (batch, 2, samples) of audio, which should be a few minutes in all."""
    *analyses, to_latents = _linear_path(vae.encoder)
    from_latents, *syntheses = _linear_path(vae.decoder)
    signal = audio[:, :, None]
    for analysis, synthesis in zip(analyses, reversed(syntheses), strict=True):
        filters = _principal_filters(analysis, signal, analysis.out_channels)
        analysis.weight[: len(filters)] = filters
        if isinstance(synthesis, nn.ConvTranspose2d):
            synthesis.weight[: len(filters)] = filters
        else:
            synthesis.weight[:, : len(filters)] = filters.transpose(0, 1)
        signal = analysis(signal)

    size = vae.config.latent_dim
    filters = _principal_filters(to_latents, signal, size)
    to_latents.weight[: len(filters)] = filters
    to_latents.weight[:size] *= LATENT_RMS / to_latents(signal)[:, :size].square().mean().sqrt().clamp(min=QUIET)
    assert to_latents.bias is not None
    to_latents.bias[size:] = math.log(math.expm1(POSTERIOR_STDEV))
    from_latents.weight.copy_(_least_squares(from_latents, to_latents(signal)[:, :size], signal))


def _linear_path(module: nn.Module) -> Iterator[Convolution]:
    """Quieten every layer, and yield the convolutions through which the signal must pass."""
    if isinstance(module, ResidualUnit):
        for parameter in module.layers[-1].parameters():
            parameter.mul_(QUIET)
    elif isinstance(module, Snake):
        module.alpha.fill_(math.log(QUIET) / 2)
    elif isinstance(module, Convolution):
        for parameter in module.parameters():
            parameter.mul_(QUIET if parameter.ndim > 1 else 0)
        yield module
    else:
        for child in module.children():
            yield from _linear_path(child)


def _principal_filters(layer: Convolution, signal: Tensor, count: int) -> Tensor:
    """At most `count` filters in the shape of the layer's, the strongest first."""
    taps, stride = layer.kernel_size[1], layer.stride[1]
    # Either window's squares add up to 1 at this stride, so with all components the transpose is the inverse.
    steps = torch.arange(taps)
    window = torch.sin(math.pi * (steps + 0.5) / taps) if stride > 1 else (steps == taps // 2).float()
    is_used = window.repeat(layer.in_channels) > 0
    patches = (_patches(layer, signal) * window).flatten(1)[:, is_used]
    components = torch.linalg.eigh((patches.T @ patches).double()).eigenvectors.T.flip(0)[:count]
    filters = torch.zeros(len(components), len(is_used))
    filters[:, is_used] = components.float()
    return filters.view(len(filters), -1, 1, taps) * window


def _least_squares(layer: Convolution, latents: Tensor, wanted: Tensor) -> Tensor:
    """The weight with which the layer best turns samples of the posterior into `wanted`."""
    patches, targets = _patches(layer, latents).flatten(1).double(), rearrange(wanted, "b c 1 t -> (b t) c").double()
    covariance = patches.T @ patches + len(patches) * POSTERIOR_STDEV**2 * torch.eye(patches.shape[1])
    solution: Tensor = torch.linalg.solve(covariance, patches.T @ targets)
    return solution.T.reshape(layer.weight.shape)


def _patches(layer: Convolution, signal: Tensor) -> Tensor:
    """(places, channels, taps): what the layer sees at each place."""
    padded = F.pad(signal, (int(layer.padding[1]),) * 2)
    return rearrange(padded.unfold(-1, layer.kernel_size[1], layer.stride[1]), "b c 1 t taps -> (b t) c taps")
