"""The sections of a recipe. The defaults are those of Stable Audio's VAE, which the paper follows."""

from dataclasses import astuple, dataclass

from yue2_base import InputError
from yue2_base.training.task import Optimisation


@dataclass
class Schedule(Optimisation):
    """AdamW for both networks. The rate rises exponentially, and falls with the inverse square root of the step.

    Args:
        learning_rate: The autoencoder's base rate.
        warmup_steps: The time constant of the rise.
        final_learning_rate: With one, the rate rises in a line and falls to it on a cosine, which suits a short run.
        decay_steps: The step at which the rate is down by √2, or at final_learning_rate. By default the last.
        betas: Adam's.
        weight_decay: Of every weight.
        discriminator_rate: As a multiple of the autoencoder's.
        ema_decay: The highest decay of the average that is exported. 0 exports the last weights.
        compile: Fuse Snake and the spectral loss with torch.compile, which needs a C++ compiler.
    """

    learning_rate: float = 1.5e-4
    warmup_steps: int = 1000
    betas: tuple[float, float] = (0.8, 0.99)
    weight_decay: float = 1e-3
    discriminator_rate: float = 2.0
    ema_decay: float = 0.9999
    compile: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.muon:
            raise InputError("muon is for linear layers, and the VAE has none")
        if not 0 <= self.ema_decay < 1 or min(self.discriminator_rate, self.decay_steps or 0) < 0:
            raise InputError("ema_decay must be from 0 to below 1; discriminator_rate and decay_steps at least 0")

    def rate(self, step: int, last_step: int) -> float:
        if self.final_learning_rate is not None:
            return super().rate(step, last_step)
        rise = 1 - (1 - 1 / max(1, self.warmup_steps)) ** (step + 1)
        return self.learning_rate * rise * (1 + step / (self.decay_steps or last_step)) ** -0.5

    def average_decay(self, step: int) -> float:
        """Low at first, so that the average forgets the random start."""
        return min(self.ema_decay, 1 - (1 + step) ** -0.75)


@dataclass
class LossWeights:
    """Of the autoencoder's losses. Spectrograms and a discriminator that no weight asks for are not computed.

    Args:
        sum_difference: The mean spectral distance of L + R and L − R.
        left_right: The mean spectral distance of L and R.
        adversarial: Minus the discriminator's logits.
        feature_matching: The distance between the discriminator's features.
        kl: Twice the posterior's divergence from the standard normal, in nats a frame.
        waveform_l1: The mean absolute error of the samples.
        waveform_l2: Their mean squared error.
    """

    sum_difference: float = 1.0
    left_right: float = 1.0
    adversarial: float = 0.1
    feature_matching: float = 5.0
    kl: float = 1e-4
    waveform_l1: float = 0.0
    waveform_l2: float = 0.0

    def __post_init__(self) -> None:
        if min(astuple(self)) < 0 or not any(astuple(self)):
            raise InputError("loss_weights cannot be negative, nor all zero")


@dataclass
class Adversary:
    """The discriminator.

    Args:
        from_step: How many steps the autoencoder takes alone before it joins. null means never.
        filters: The width of its layers.
        fft_sizes: Its scales.
    """

    from_step: int | None = 0
    filters: int = 64
    fft_sizes: tuple[int, ...] = (2048, 1024, 512, 256, 128)

    def __post_init__(self) -> None:
        if (self.from_step or 0) < 0 or self.filters < 1:
            raise InputError("discriminator.from_step must be at least 0, and discriminator.filters at least 1")
