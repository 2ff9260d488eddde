"""The multi-scale STFT discriminator of EnCodec, and the losses that come from it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils.parametrizations import weight_norm


class Verdict(NamedTuple):
    """Of one scale. All are (batch, channels, frames, bins)."""

    logits: Tensor  # Positive for real.
    features: list[Tensor]


class Discriminator(nn.Module):
    def __init__(self, filters: int, fft_sizes: Sequence[int]) -> None:
        super().__init__()
        self.scales = nn.ModuleList(Scale(size, filters) for size in fft_sizes)

    def forward(self, audio: Tensor) -> list[Verdict]:
        """Judge (batch, 2, samples) at every scale."""
        return [scale(audio) for scale in self.scales]

    def losses(self, audio: Tensor, decoded: Tensor) -> dict[str, Tensor]:
        """Each is summed over the scales. "hinge" trains only this network, and the others only the autoencoder."""
        held = {name: weight.detach() for name, weight in self.named_parameters()}
        real, fake, fooling = self(audio), self(decoded.detach()), functional_call(self, held, decoded)
        return {
            "hinge": torch.stack(list(map(hinge, real, fake))).sum(),
            "adversarial": -torch.stack([verdict.logits.mean() for verdict in fooling]).sum(),
            "feature_matching": torch.stack(list(map(feature_distance, real, fooling))).sum(),
        }


def hinge(real: Verdict, fake: Verdict) -> Tensor:
    return F.relu(1 - real.logits).mean() + F.relu(1 + fake.logits).mean()


def feature_distance(real: Verdict, fake: Verdict) -> Tensor:
    layers = zip(real.features, fake.features, strict=True)
    return torch.stack([F.l1_loss(features, target.detach()) for target, features in layers]).mean()


class Scale(nn.Module):
    def __init__(self, fft_size: int, filters: int) -> None:
        super().__init__()
        self.fft_size = fft_size
        dilated = [_conv(filters, filters, 9, dilation) for dilation in (1, 2, 4)]
        self.layers = nn.ModuleList([_conv(4, filters, 9), *dilated, _conv(filters, filters, 3)])
        self.head = _conv(filters, 1, 3)

    def forward(self, audio: Tensor) -> Verdict:
        window = torch.hann_window(self.fft_size, dtype=audio.dtype, device=audio.device)
        spectrum = torch.stft(
            audio.flatten(0, 1), self.fft_size, window=window / window.norm(), center=False, return_complex=True
        )
        x = rearrange(torch.view_as_real(spectrum), "(b side) bins frames part -> b (part side) frames bins", side=2)
        x, features = x.contiguous(memory_format=torch.channels_last), []
        for layer in self.layers:
            x = F.leaky_relu(layer(x), 0.2, inplace=True)
            features.append(x)
        return Verdict(self.head(x), features)


def _conv(inputs: int, outputs: int, bins: int, time_dilation: int = 1) -> nn.Module:
    """Spans three frames and `bins` bins, and keeps the size."""
    padding = (time_dilation, bins // 2)
    return weight_norm(nn.Conv2d(inputs, outputs, (3, bins), padding=padding, dilation=(time_dilation, 1)))
