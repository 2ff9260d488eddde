"""The Snake activation in one pass over memory. `network.snake` is its reference."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from yue2_base.kernels.triton_launch import get_launch_options

BLOCK = 1024


@triton.jit(do_not_specialize=["step_count"])
def snake_kernel(x_ptr, frequency_ptr, gain_ptr, output_ptr, step_count, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_inside, channels = offsets < step_count.to(tl.int64) * CHANNELS, offsets % CHANNELS
    x = tl.load(x_ptr + offsets, is_inside).to(tl.float32)
    sine = tl.sin(x * tl.load(frequency_ptr + channels).to(tl.float32))
    tl.store(output_ptr + offsets, x + sine * sine * tl.load(gain_ptr + channels).to(tl.float32), is_inside)


def apply_snake(x: Tensor, frequency: Tensor, gain: Tensor) -> Tensor:
    """x: (batch, channels, 1, time), fastest if channels-last. `frequency` and `gain` are (channels, 1, 1)."""
    steps = x.permute(0, 2, 3, 1).contiguous()
    output, channel_count = torch.empty_like(steps), x.shape[1]
    snake_kernel[(triton.cdiv(x.numel(), BLOCK),)](
        steps, frequency, gain, output, x.numel() // channel_count, channel_count, BLOCK, **get_launch_options()
    )
    return output.permute(0, 3, 1, 2)
