"""Running a convolutional stack over a signal of any length in bounded memory, with the same result.

Each layer of the stack takes the signal in tiles, with just the context that it needs on both sides, and hands
its output straight to the next. Narrow layers thus work inside the CPU's cache, and under 2% of the work is
done twice.
"""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction

import torch
from torch import Tensor, nn


def run_in_tiles(layers: nn.Sequential, pieces: Iterable[Tensor], tile: int, max_steps: float) -> Iterator[Tensor]:
    """Yield `layers(signal)` in pieces, given the signal in pieces of any size along the last axis.

    A tile spans `tile` steps of the input, but never much more than `max_steps` at any one layer's own rate.
    """
    steps = Fraction(tile)
    for layer in layers:
        scale, reach = geometry(layer)
        pieces = _run_layer(layer, pieces, scale, reach, min(float(steps), max_steps / max(float(scale), 1)))
        steps *= scale
    return iter(pieces)


def geometry(layer: nn.Module) -> tuple[Fraction, Fraction]:
    """Output steps per input step, and how many input steps to either side can affect an output."""
    scale, reach = Fraction(1), Fraction(0)
    for module in layer.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            span, padding = module.dilation[1] * (module.kernel_size[1] - 1), int(module.padding[1])
            if module.transposed:
                scale *= module.stride[1]
            reach += max(padding, span - padding) / scale
            if not module.transposed:
                scale /= module.stride[1]
    return scale, reach


def _run_layer(
    layer: nn.Module, pieces: Iterable[Tensor], scale: Fraction, reach: Fraction, steps: float
) -> Iterator[Tensor]:
    # Cuts must fall on whole output steps.
    core, halo = (max(1, math.ceil(size / scale.denominator)) * scale.denominator for size in (steps, reach))
    held, start = None, 0  # held[..., :start] is context: its output has been yielded.
    for piece in pieces:
        held = piece if held is None else torch.cat([held, piece], dim=-1)
        while held.shape[-1] >= (end := start + core) + halo:
            yield layer(held[..., : end + halo])[..., int(start * scale) : int(end * scale)]
            start = min(halo, end)
            held = held[..., end - start :]
    if held is not None:
        yield layer(held)[..., int(start * scale) :]
