"""The sizes of the VAE, and their form in `config.json`."""

import math
from dataclasses import dataclass
from typing import Any, Self

RELEASED = {"standard": "m-a-p/YuE2-Vae", "legacy": "m-a-p/YuE2-Vae-legacy"}

# Variants that the file format can describe, but that no released checkpoint uses.
ONLY_SUPPORTED = {
    "use_snake": True,
    "snake_type": "vanilla",
    "antialias_activation": False,
    "use_nearest_upsample": False,
    "use_filter": False,
}


@dataclass(frozen=True)
class OobleckConfig:
    """The defaults are the released model's. The decoder mirrors the encoder."""

    channels: int = 64
    c_mults: tuple[int, ...] = (1, 2, 4, 8, 16, 32)
    strides: tuple[int, ...] = (2, 2, 4, 4, 5, 6)
    latent_dim: int = 64
    audio_channels: int = 2
    sample_rate: int = 48_000
    final_tanh: bool = False
    release_variant: str = "standard"

    @property
    def widths(self) -> list[int]:
        """Channels between the blocks, from the audio side to the latent side."""
        return [self.channels * multiple for multiple in (1, *self.c_mults)]

    @property
    def hop(self) -> int:
        """Samples per latent frame."""
        return math.prod(self.strides)

    def decoded_samples(self, frames: int) -> int:
        """Each odd stride loses a step at the end: the released model gives 1920 · frames − 64."""
        for stride in reversed(self.strides):
            frames = frames * stride - stride % 2
        return frames

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        encoder, decoder = settings["encoder_config"], settings["decoder_config"]
        for key, supported in ONLY_SUPPORTED.items():
            if any(half.get(key, supported) != supported for half in (encoder, decoder)):
                raise ValueError(f"{key} must be {supported}")
        config = cls(
            channels=decoder["channels"],
            c_mults=tuple(decoder["c_mults"]),
            strides=tuple(decoder["strides"]),
            latent_dim=decoder["latent_dim"],
            audio_channels=decoder["out_channels"],
            sample_rate=settings["sample_rate"],
            final_tanh=decoder.get("final_tanh", True),
            release_variant=settings.get("release_variant", "standard"),
        )
        if settings["downsampling_ratio"] != config.hop:
            raise ValueError(f"downsampling_ratio must be the product of the strides, {config.hop}")
        return config

    def to_dict(self) -> dict[str, Any]:
        both = {"channels": self.channels, "c_mults": self.c_mults, "strides": self.strides, "use_snake": True}
        return {
            "architectures": ["YuE2VAE"],
            "encoder_config": both | {"in_channels": self.audio_channels, "latent_dim": 2 * self.latent_dim},
            "decoder_config": both
            | {"out_channels": self.audio_channels, "latent_dim": self.latent_dim}
            | {"final_tanh": self.final_tanh, "snake_type": "vanilla", "use_filter": False},
            "sample_rate": self.sample_rate,
            "audio_channels": self.audio_channels,
            "latent_dim": self.latent_dim,
            "downsampling_ratio": self.hop,
            "release_variant": self.release_variant,
        }
