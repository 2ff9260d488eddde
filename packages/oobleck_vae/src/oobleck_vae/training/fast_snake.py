"""Snake's gradient by hand. Autograd's own takes half of a narrow VAE's step, and keeps three more activations."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oobleck_vae.network import Snake, snake

ROW = 64  # Values side by side. Rows of a few channels would leave most of a CPU's vector lanes empty.


def speed_up(network: nn.Module, compile: bool = False) -> None:
    """Change how the network's Snakes are computed, and not what they give."""
    function = torch.compile(snake, dynamic=True) if compile else _Snake.apply
    for layer in network.modules():
        if isinstance(layer, Snake):
            layer.function = partial(_in_rows, function)


def _in_rows(function: Callable[..., Tensor], x: Tensor, frequency: Tensor, gain: Tensor) -> Tensor:
    batch, channels, _, time = x.shape
    steps = math.gcd(batch * time, max(1, ROW // channels))
    rows = x.permute(0, 2, 3, 1).reshape(-1, steps * channels)  # No copy, since x is channels-last.
    frequency, gain = (each.view(1, -1).expand(steps, -1).flatten() for each in (frequency, gain))
    return function(rows, frequency, gain).view(batch, 1, time, channels).permute(0, 3, 1, 2)


class _Snake(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, frequency: Tensor, gain: Tensor) -> Tensor:
        y = snake(x, frequency, gain)
        context.save_for_backward(x, y, frequency, gain)  # The next convolution keeps y anyway.
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, y, frequency, gain = context.saved_tensors
        slope = (x * (2 * frequency)).sin_().mul_(dy)  # The derivative of sin²u is sin 2u.
        dx = torch.addcmul(dy, slope, frequency * gain)
        dfrequency = slope.mul_(x).sum(0) * gain
        dgain = torch.sub(y, x, out=slope).mul_(dy).sum(0) / gain
        return dx, dfrequency, dgain
