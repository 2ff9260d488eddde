"""Training the VAE. This module stays light, since the command imports it."""

from yue2_base.training.stages import Stage

STAGES = {
    "vae": Stage(
        "vae",
        "Train the VAE on recordings, prepared or not.",
        "oobleck_vae.training.task:Autoencoding",
        prepare="oobleck_vae.training.prepare:prepare",
    )
}
