"""MERT2's ConvNeXt subsampler and Conformer block (§3.1 of the paper).

Signals are (batch, frames, channels), and `lengths` counts each row's own frames. Only three layers look along time:
the depthwise convolution, the response norm and attention. Each ignores the frames past a row's end, so that the row
comes out as it would alone. In half precision, the residual stream and the norms stay in float32.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from mert2.config import MERT2Config
from yue2_base.attention import batch_attention, frame_mask
from yue2_base.layers import LayerNorm, Linear, apply_in_row_chunks

Lengths = Sequence[int]


def zero_padding(x: Tensor, lengths: Lengths) -> Tensor:
    return x if min(lengths) == x.shape[1] else x.masked_fill(~frame_mask(lengths, x.device)[..., None], 0)


class Depthwise(nn.Conv1d):
    def __init__(self, width: int, kernel: int, bias: bool) -> None:
        super().__init__(width, width, kernel, groups=width, bias=bias)

    def forward(self, x: Tensor, lengths: Lengths) -> Tensor:  # type: ignore[override]
        # As an image of height one, the signal is already channels-last and needs no transposing.
        image = zero_padding(x, lengths).contiguous()[:, None].permute(0, 3, 1, 2)
        weight, bias = self.weight.to(x.dtype)[:, :, None], None if self.bias is None else self.bias.to(x.dtype)
        image = F.conv2d(image, weight, bias, padding=(0, self.kernel_size[0] // 2), groups=self.groups)
        return image[:, :, 0].mT


class ResponseNorm(nn.Module):
    """ConvNeXt V2's global response norm: channels compete by their energy over the whole clip."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, 1, width))
        self.bias = nn.Parameter(torch.zeros(1, 1, width))

    def forward(self, x: Tensor, lengths: Lengths) -> Tensor:
        blocks = zero_padding(x, lengths).split(256, dim=1)  # No float32 copy of the whole.
        energy = torch.stack([block.float().square().sum(1, keepdim=True) for block in blocks]).sum(0)
        response = energy.clamp(min=1e-30).sqrt()
        gain = 1 + self.weight * response / (response.mean(-1, keepdim=True) + 1e-6)
        return torch.addcmul(self.bias.to(x.dtype), x, gain.to(x.dtype))


class ConvNeXtLayer(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.depthwise = Depthwise(width, 7, bias=True)
        self.norm = LayerNorm(width, eps)
        self.up = Linear(width, 4 * width)
        self.response_norm = ResponseNorm(4 * width)
        self.down = Linear(4 * width, width)

    def forward(self, x: Tensor, lengths: Lengths) -> Tensor:
        wide = F.gelu(self.up(self.norm(self.depthwise(x, lengths))))
        return x + self.down(self.response_norm(wide, lengths))


class Halving(nn.Module):
    """A convolution of kernel and stride two, which is a linear layer on pairs of frames."""

    def __init__(self, inputs: int, outputs: int, eps: float) -> None:
        super().__init__()
        self.norm = LayerNorm(inputs, eps)
        self.pairs = Linear(2 * inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        even = self.norm(x[:, : x.shape[1] // 2 * 2])
        return self.pairs(rearrange(even, "batch (frames two) channels -> batch frames (channels two)", two=2)).float()


class Subsampler(nn.Module):
    """Mel frames at 100 Hz → frames at 25 Hz."""

    def __init__(self, config: MERT2Config) -> None:
        super().__init__()
        widths, eps = config.subsampling_channels, config.subsampling_layer_norm_eps
        self.halvings = nn.ModuleDict({str(stage): Halving(widths[stage - 1], widths[stage], eps) for stage in (1, 2)})
        self.stages = nn.ModuleList(
            nn.ModuleList(ConvNeXtLayer(width, eps) for _ in range(depth))
            for width, depth in zip(widths, config.subsampling_depths, strict=True)
        )

    def forward(self, x: Tensor, lengths: Lengths) -> Tensor:
        for stage, layers in enumerate(self.stages):
            if stage:
                x, lengths = self.halvings[str(stage)](x), [length // 2 for length in lengths]
            for layer in layers.children():
                x = layer(x, lengths)
        return x


class Rotary:
    """Turns channels i and i + dim/2 of each head by the angle frame / base^(2i/dim)."""

    def __init__(self, frames: int, config: MERT2Config, device: torch.device) -> None:
        dim = config.hidden_size // config.num_attention_heads
        rates = 1 / config.rotary_embedding_base ** (torch.arange(0, dim, 2, device=device).float() / dim)
        angles = torch.arange(frames, device=device)[:, None, None] * rates
        self.cos, self.sin = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], dim=-1)

    def __call__(self, x: Tensor) -> Tensor:
        """x: (batch, frames, heads, dim)."""
        return torch.addcmul(x * self.cos.to(x.dtype), x.roll(x.shape[-1] // 2, dims=-1), self.sin.to(x.dtype))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.query_proj, self.key_proj, self.value_proj, self.out_proj = (Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, rotary: Rotary, lengths: Lengths) -> Tensor:
        queries, keys, values = (
            project(x).unflatten(-1, (self.heads, -1)) for project in (self.query_proj, self.key_proj, self.value_proj)
        )
        return self.out_proj(batch_attention(rotary(queries), rotary(keys), values, lengths, self.causal))


class Convolution(nn.Module):
    def __init__(self, width: int, kernel: int, eps: float) -> None:
        super().__init__()
        self.gated = Linear(width, 2 * width, bias=False)
        self.depthwise = Depthwise(width, kernel, bias=False)
        self.norm = LayerNorm(width, eps)
        self.out = Linear(width, width, bias=False)

    def forward(self, x: Tensor, lengths: Lengths) -> Tensor:
        return self.out(F.gelu(self.norm(self.depthwise(F.glu(self.gated(x)), lengths))))


class FeedForward(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.w_1, self.w_2 = Linear(width, inner), Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.w_2(F.gelu(self.w_1(x)))


class ConformerBlock(nn.Module):
    def __init__(self, config: MERT2Config) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.layer_norm_eps
        self.ffn1_layer_norm, self.ffn1 = LayerNorm(width, eps), FeedForward(width, config.intermediate_size)
        self.attn_layer_norm = LayerNorm(width, eps)
        self.attn = Attention(width, config.num_attention_heads, config.is_causal)
        self.conv_layer_norm, self.conv = (
            LayerNorm(width, eps),
            Convolution(width, config.conv_depthwise_kernel_size, eps),
        )
        self.ffn2_layer_norm, self.ffn2 = LayerNorm(width, eps), FeedForward(width, config.intermediate_size)
        self.final_layer_norm = LayerNorm(width, eps)

    def forward(self, x: Tensor, rotary: Rotary, lengths: Lengths) -> Tensor:
        x = x.add(apply_in_row_chunks(self.ffn1, self.ffn1_layer_norm(x)), alpha=0.5)
        x = x + self.attn(self.attn_layer_norm(x), rotary, lengths)
        x = x + self.conv(self.conv_layer_norm(x), lengths)
        x = x.add(apply_in_row_chunks(self.ffn2, self.ffn2_layer_norm(x)), alpha=0.5)
        return self.final_layer_norm(x)
