"""The Oobleck encoder and decoder.

Signals are (batch, channels, 1, time). The extra axis lets the convolutions run channels-last, which torch
offers only in two dimensions and which is much the faster layout on a CPU.
"""

import logging
import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from oobleck_vae.config import OobleckConfig
from yue2_base.commands import describe
from yue2_base.inference.execution import list_execution_modes

DILATIONS = (1, 3, 9)

logger = logging.getLogger(__name__)


def snake(x: Tensor, frequency: Tensor, gain: Tensor) -> Tensor:
    return torch.addcmul(x, (x * frequency).sin_().square_(), gain)


@cache
def select_snake(device: torch.device, dtype: torch.dtype) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """The fused kernel, if it runs on this CUDA device and agrees with `snake`."""
    if not list_execution_modes(device)[0].uses_triton:
        return snake
    try:
        from oobleck_vae.triton_snake import apply_snake

        x = torch.linspace(-4, 4, 64 * 50, device=device, dtype=dtype).view(1, 64, 1, 50)
        factors = torch.linspace(0.5, 2, 64, device=device, dtype=dtype)[:, None, None]
        tolerance = 64 * torch.finfo(dtype).eps
        torch.testing.assert_close(apply_snake(x, factors, factors), snake(x, factors, factors), atol=tolerance, rtol=0)
    except Exception as error:
        logger.warning(f"warning: the fused Snake kernel failed ({describe(error):.200}); using plain torch")
        return snake
    return apply_snake


class Snake(nn.Module):
    """x + sin²(αx) / β, with α and β learned for each channel as logarithms."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(channels))
        self.beta = nn.Parameter(torch.zeros(channels))
        self.function = snake  # Training wraps it in a cheaper gradient.

    def forward(self, x: Tensor) -> Tensor:
        frequency, gain = self.alpha.exp(), 1 / (self.beta.exp() + 1e-9)
        function = select_snake(x.device, x.dtype) if x.is_cuda and torch.is_inference_mode_enabled() else self.function
        return function(x, frequency[:, None, None], gain[:, None, None])


class Stack(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class ResidualUnit(Stack):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__(Snake(width), conv(width, width, 7, dilation), Snake(width), conv(width, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x).add_(x)


def conv(inputs: int, outputs: int, kernel: int, dilation: int = 1, bias: bool = True) -> nn.Conv2d:
    """A convolution that keeps the length."""
    padding = dilation * (kernel // 2)
    return nn.Conv2d(inputs, outputs, (1, kernel), padding=(0, padding), dilation=(1, dilation), bias=bias)


def encoder_block(inputs: int, outputs: int, stride: int) -> Stack:
    down = nn.Conv2d(inputs, outputs, (1, 2 * stride), (1, stride), (0, math.ceil(stride / 2)))
    return Stack(*(ResidualUnit(inputs, dilation) for dilation in DILATIONS), Snake(inputs), down)


def decoder_block(inputs: int, outputs: int, stride: int) -> Stack:
    up = nn.ConvTranspose2d(inputs, outputs, (1, 2 * stride), (1, stride), (0, math.ceil(stride / 2)))
    return Stack(Snake(inputs), up, *(ResidualUnit(outputs, dilation) for dilation in DILATIONS))


def encoder(config: OobleckConfig) -> Stack:
    """Audio → the posterior's mean and scale, stacked on the channel axis."""
    widths = config.widths
    return Stack(
        conv(config.audio_channels, widths[0], 7),
        *map(encoder_block, widths, widths[1:], config.strides),
        Snake(widths[-1]),
        conv(widths[-1], 2 * config.latent_dim, 3),
    )


def decoder(config: OobleckConfig) -> Stack:
    """Latents → audio."""
    widths = config.widths[::-1]
    return Stack(
        conv(config.latent_dim, widths[0], 7),
        *map(decoder_block, widths, widths[1:], config.strides[::-1]),
        Snake(widths[-1]),
        conv(widths[-1], config.audio_channels, 7, bias=False),
        *([nn.Tanh()] if config.final_tanh else []),
    )
