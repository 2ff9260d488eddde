"""YuE2's audio VAE: 48 kHz stereo ⇄ 64 latent channels at 25 Hz."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from oobleck_vae.config import RELEASED, OobleckConfig
from oobleck_vae.latents import as_latent_frames

if TYPE_CHECKING:
    from oobleck_vae.vae import OobleckVAE, Posterior

__version__ = "0.1.0"
__all__ = ["RELEASED", "OobleckConfig", "OobleckVAE", "Posterior", "as_latent_frames"]


def __getattr__(name: str) -> Any:
    """Import torch only when a name needs it, so that the command starts at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("oobleck_vae.vae"), name)
