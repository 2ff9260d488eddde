from .config import RELEASED as RELEASED, OobleckConfig as OobleckConfig
from .latents import as_latent_frames as as_latent_frames
from .vae import OobleckVAE as OobleckVAE, Posterior as Posterior

__version__: str
