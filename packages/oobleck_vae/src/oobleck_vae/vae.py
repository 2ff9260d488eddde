"""The calls that users make. Audio is (batch, 2, samples) at 48 kHz; latents are (batch, 64, frames) at 25 Hz."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oobleck_vae import network, weights
from oobleck_vae.config import RELEASED, OobleckConfig
from oobleck_vae.tiling import run_in_tiles
from yue2_base import InputError
from yue2_base.checkpoints import Pretrained
from yue2_base.devices import exact_inference

TILE_FRAMES = 1024
CPU_TILE_VALUES = 2**19  # Keeps the narrow layers in the cache, and gives the wide ones enough work for their weights.


class Posterior(NamedTuple):
    """A normal distribution over latents."""

    mean: Tensor
    scale: Tensor

    @property
    def stdev(self) -> Tensor:
        return F.softplus(self.scale) + 1e-4

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        device = generator.device if generator else self.mean.device
        return self.at(torch.randn(self.mean.shape, generator=generator, device=device))

    def at(self, noise: Tensor) -> Tensor:
        """The sample that this standard normal noise stands for."""
        return self.mean + self.stdev * noise.to(self.mean)


class OobleckVAE(Pretrained, library_name="oobleck_vae", pipeline_tag="audio-to-audio"):
    """Every call takes tensors on any device and returns them on the model's. `forward` alone keeps gradients."""

    model_type = "yue2_vae"
    config_class = OobleckConfig
    nano = Path(__file__).parent / "nano"
    short_names = RELEASED
    config: OobleckConfig

    def __init__(self, config: OobleckConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = network.encoder(config)
        self.decoder = network.decoder(config)

    def forward(self, audio: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Posterior]:
        """`audio` rebuilt from a sample of its posterior (at `noise`, if given), and that posterior."""
        posterior = Posterior(*self.encoder(_channels_last(audio)).squeeze(2).chunk(2, dim=1))
        latents = posterior.sample() if noise is None else posterior.at(noise)
        return self.decoder(_channels_last(latents)).squeeze(2), posterior

    def posterior(self, audio: Tensor | Iterable[Tensor], tile_frames: int = TILE_FRAMES) -> Posterior:
        """The posterior of audio, given whole or in consecutive blocks: ⌊(samples + 64) / 1920⌋ frames."""
        blocks = self._checked(audio, "audio", self.config.audio_channels, self.config.hop)
        moments = torch.cat(list(self._run(self.encoder, blocks, tile_frames * self.config.hop)), dim=-1)
        return Posterior(*moments.chunk(2, dim=1))

    def encode(
        self,
        audio: Tensor | Iterable[Tensor],
        sample: bool = False,
        generator: torch.Generator | None = None,
        tile_frames: int = TILE_FRAMES,
    ) -> Tensor:
        """Latents: the posterior's mean, or a sample of it."""
        posterior = self.posterior(audio, tile_frames)
        return posterior.sample(generator) if sample else posterior.mean

    def decode(self, latents: Tensor) -> Tensor:
        """1920 · frames − 64 samples, not clipped, in one pass. Memory grows by 60 MB a second of audio."""
        (latents,) = self._checked(latents, "latents", self.config.latent_dim, 1)
        with exact_inference(self.device):
            audio = self.decoder(latents).squeeze(2)
        return _result(audio)

    def decode_tiled(self, latents: Tensor, tile_frames: int = TILE_FRAMES) -> Tensor:
        """As `decode`, but faster and in bounded memory."""
        audio, start = None, 0
        for block in self.decode_blocks(latents, tile_frames):
            if audio is None:
                audio = block.new_empty(*block.shape[:2], self.config.decoded_samples(latents.shape[-1]))
            audio[..., start : start + block.shape[-1]] = block
            start += block.shape[-1]
        assert audio is not None
        return audio

    def decode_blocks(self, latents: Tensor | Iterable[Tensor], tile_frames: int = TILE_FRAMES) -> Iterator[Tensor]:
        """As `decode_tiled`, yielding consecutive blocks of the audio."""
        return self._run(self.decoder, self._checked(latents, "latents", self.config.latent_dim, 1), tile_frames)

    @property
    def device(self) -> torch.device:
        return self._weight.device

    @property
    def _weight(self) -> Tensor:
        """One that has been read: a half that is not needed may have been deferred."""
        first, other = next(self.decoder.parameters()), next(self.encoder.parameters())
        return other if first.is_meta else first

    def released_state(self) -> dict[str, Tensor]:
        return weights.unfold(self.state_dict())

    def from_released(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        return weights.fold(name, read)

    def _run(self, stack: network.Stack, blocks: Iterable[Tensor], tile: int) -> Iterator[Tensor]:
        if tile < 1:
            raise InputError("tile_frames must be at least 1")
        max_steps = CPU_TILE_VALUES / max(self.config.channels, 8) if self.device.type == "cpu" else math.inf
        pieces = run_in_tiles(stack.layers, blocks, tile, max_steps)
        while True:
            with exact_inference(self.device):  # Left before each yield, or it would cover the caller's code too.
                piece = next(pieces, None)
            if piece is None:
                return
            yield _result(piece.squeeze(2))

    def _checked(self, signal: Tensor | Iterable[Tensor], name: str, channels: int, shortest: int) -> Iterator[Tensor]:
        """The signal's blocks as the network takes them."""
        length = 0
        for block in [signal] if hasattr(signal, "shape") else signal:
            block = torch.as_tensor(block)
            if block.ndim != 3 or block.shape[1] != channels or not block.is_floating_point():
                raise InputError(
                    f"{name} must be floats of shape (batch, {channels}, time), not {block.dtype} {tuple(block.shape)}"
                )
            if not block.isfinite().all():
                raise InputError(f"the {name} must be finite")
            length += block.shape[-1]
            yield block.to(self._weight)[:, :, None]
        if length < shortest:
            raise InputError(f"the {name} must be at least one frame long ({shortest} steps), not {length}")


def _channels_last(signal: Tensor) -> Tensor:
    """The layout then carries through the network, even if its weights lack it."""
    return signal[:, :, None].contiguous(memory_format=torch.channels_last)


def _result(output: Tensor) -> Tensor:
    """A copy, since callers could not change a tensor of inference mode in place."""
    if not output.isfinite().all():
        raise InputError("the VAE's output is not finite: its input is far out of range, or its weights are damaged")
    return output.clone(memory_format=torch.contiguous_format)
