"""The autoencoder and its discriminator, trained together on crops of audio."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from oobleck_vae.config import OobleckConfig
from oobleck_vae.network import Stack
from oobleck_vae.training import fast_snake, filter_bank, weight_norm
from oobleck_vae.training.crops import Crop, Crops, excerpt
from oobleck_vae.training.discriminator import Discriminator
from oobleck_vae.training.losses import FFT_SIZES, SpectralLoss, kl_divergence
from oobleck_vae.training.prepare import FIELD, SAMPLE_RATE
from oobleck_vae.training.settings import Adversary, LossWeights, Schedule
from oobleck_vae.vae import OobleckVAE
from yue2_base import InputError
from yue2_base.checkpoints import write_tensors
from yue2_base.training.optimisers import primed
from yue2_base.training.shards import Shards
from yue2_base.training.task import Sound, State, Task, part

DISCRIMINATOR = "discriminator.safetensors"
SAMPLE_SONGS, SAMPLE_FRAMES = 2, 125


class Autoencoding(Task):
    """Each batch updates both networks.

    Args:
        optimisation: Learning rates, and the average of the weights.
        network: The VAE's sizes. With a start, that one's apply.
        loss_weights: How the autoencoder's losses add up.
        discriminator: Its size, and when it joins.
        start: A VAE to go on from, with its discriminator if that lies beside it.
        freeze_encoder: Train only the decoder, so that the start's latents keep their meaning.
        crop_frames: The length of an example, in latent frames.
        aligned_crops: Cut only between frames, for audio whose notes begin there.
        fft_sizes: Of the spectral loss.
        filter_bank_crops: Begin a new VAE as the best linear filter bank for so many crops, and not at random.
    """

    optimisation: Schedule

    def __init__(
        self,
        optimisation: Schedule,
        network: OobleckConfig,
        loss_weights: LossWeights,
        discriminator: Adversary,
        start: str | None = None,
        freeze_encoder: bool = False,
        crop_frames: int = 34,
        aligned_crops: bool = False,
        fft_sizes: tuple[int, ...] = FFT_SIZES,
        filter_bank_crops: int = 0,
        songs: Shards | None = None,
    ) -> None:
        super().__init__(optimisation)
        if freeze_encoder and not start:
            raise InputError("model.freeze_encoder needs a trained encoder; name its VAE with --start")
        vae = OobleckVAE.from_pretrained(start, progress=False) if start else _new_vae(network)
        self.config, self.crop_frames, self.aligned_crops = vae.config, crop_frames, aligned_crops
        if songs and filter_bank_crops > 0 and not start:
            filter_bank.fit(vae, self.examples(songs).some(filter_bank_crops))
        self.vae = weight_norm.normalised(vae)
        self.vae.encoder.requires_grad_(not freeze_encoder)
        self.average = deepcopy(self.vae).requires_grad_(False)
        self.loss_weights, self.joins_at = asdict(loss_weights), discriminator.from_step or 0
        self.spectral = self.discriminator = None
        if loss_weights.sum_difference or loss_weights.left_right:
            self.spectral = SpectralLoss(self.config.sample_rate, self._fitting(fft_sizes))
        if discriminator.from_step is not None and (loss_weights.adversarial or loss_weights.feature_matching):
            self.discriminator = Discriminator(discriminator.filters, self._fitting(discriminator.fft_sizes))
            if vae.checkpoint and (path := vae.checkpoint.folder / DISCRIMINATOR).exists():
                _restore(self.discriminator, path)
        fast_snake.speed_up(self.vae, optimisation.compile)
        if self.spectral and optimisation.compile:
            self.spectral.distance.compile(dynamic=True)

    def examples(self, songs: Shards) -> Crops:
        usable = songs.require(FIELD, "prepare the recordings with `oobleck-vae prepare`")
        if (self.config.sample_rate, self.config.audio_channels) != (SAMPLE_RATE, 2) or self.crop_frames < 2:
            raise InputError(f"training needs a stereo VAE at {SAMPLE_RATE} Hz, and crop_frames of at least 2")
        return Crops(usable, self.config, self.crop_frames, self.aligned_crops)

    def forward(self, crops: Crop) -> dict[str, Tensor]:
        """Held-out songs are measured on the average, which is what is exported."""
        decoded, posterior = (self.vae if self.training else self.average)(crops.audio, crops.noise)
        decoded = decoded.to(crops.audio.dtype)  # Out of mixed precision.
        losses = {
            "kl": kl_divergence(posterior),
            "waveform_l1": F.l1_loss(decoded, crops.audio),
            "waveform_l2": F.mse_loss(decoded, crops.audio),
        }
        if self.spectral:
            losses |= self.spectral(crops.audio, decoded)
        if self.discriminator and self.global_step >= self.joins_at:
            losses |= self.discriminator.losses(crops.audio, decoded)
        total = torch.stack([self.loss_weights.get(name, 1) * loss for name, loss in losses.items()]).sum()
        if self.discriminator and "hinge" not in losses:  # DDP waits for a gradient of every weight.
            total = total + 0 * sum(weight.sum() for weight in self.discriminator.parameters())
        return {"loss": total} | losses

    def setup(self, stage: str) -> None:
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise InputError("audio and the average need more than 16 bits; choose a mixed trainer.precision, or 32")

    def configure_optimizers(self) -> Optimizer:
        """A group for each network. Adam's weights share nothing, so these are two optimisers in one."""
        groups = [{"params": list(network.parameters())} for network in (self.vae, self.discriminator) if network]
        return primed(torch.optim.AdamW(groups, fused=self.trainer.precision != "16-mixed"))

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        for group in optimizer.param_groups if gradient_clip_val else ():
            nn.utils.clip_grad_norm_(group["params"], gradient_clip_val or 0)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """The discriminator's schedule begins when it joins."""
        schedule, step, last = self.optimisation, self.global_step, self.trainer.max_steps
        if self.discriminator and step < self.joins_at:
            self.discriminator.zero_grad()  # Adam passes over weights without a gradient.
        late = schedule.rate(max(0, step - self.joins_at), max(1, last - self.joins_at))
        rates = schedule.rate(step, last), schedule.discriminator_rate * late
        for group, rate in zip(optimizer.param_groups, rates, strict=False):
            group.update(lr=rate, betas=tuple(schedule.betas), weight_decay=schedule.weight_decay)
        self.log("learning_rate", rates[0], batch_size=1)

    def optimizer_step(self, *args: Any, **options: Any) -> None:
        decay = self.optimisation.average_decay(self.global_step)
        super().optimizer_step(*args, **options)
        get_ema_multi_avg_fn(decay)(list(self.average.parameters()), list(self.vae.parameters()), None)

    def blocks(self) -> Iterable[nn.Module]:
        """The average is one too, or FSDP would gather it for every step."""
        layers = (*self.vae.encoder.layers, *self.vae.decoder.layers)
        return [*(layer for layer in layers if isinstance(layer, Stack)), self.average]

    def unsaved(self) -> State:
        """Nothing: the average has no gradient, but it changes."""
        return {}

    def export(self, state: State, folder: Path, final: bool) -> None:
        weight_norm.folded(self.config, part(state, "average")).save_pretrained(folder)
        if self.discriminator:
            write_tensors(folder / DISCRIMINATOR, part(state, "discriminator"), {})

    def samples(self, folder: Path, songs: Shards) -> dict[str, Sound | str | Tensor]:
        vae = OobleckVAE.from_pretrained(folder, device=self.device, progress=False)
        samples, sounds = self.config.decoded_samples(SAMPLE_FRAMES), dict[str, Sound | str | Tensor]()
        for song in self.examples(songs).songs[:SAMPLE_SONGS]:
            audio = excerpt(song, max(0, song.length(FIELD) - samples) // 2, samples)
            decoded = vae.decode_tiled(vae.encode(audio[None]))[0].cpu()
            sounds[f"{song.name}/original"] = Sound(audio, SAMPLE_RATE)
            sounds[f"{song.name}/reconstruction"] = Sound(decoded, SAMPLE_RATE)
        return sounds

    def _fitting(self, fft_sizes: tuple[int, ...]) -> tuple[int, ...]:
        samples = self.config.decoded_samples(self.crop_frames)
        if not fft_sizes or not all(4 <= size <= samples for size in fft_sizes):
            raise InputError(f"fft_sizes must be from 4 to the {samples} samples of crop_frames, not {list(fft_sizes)}")
        return fft_sizes


def _new_vae(config: OobleckConfig) -> OobleckVAE:
    if len(config.c_mults) != len(config.strides) or min(config.strides, default=0) < 2:
        raise InputError("model.network needs as many c_mults as strides, and strides of at least 2")
    if min(config.latent_dim, config.audio_channels, *config.widths) < 1:
        raise InputError("the sizes in model.network must be at least 1")
    return OobleckVAE(config)


def _restore(discriminator: Discriminator, path: Path) -> None:
    try:
        discriminator.load_state_dict(load_file(path))
    except RuntimeError, SafetensorError:
        raise InputError(f"{path} is damaged or does not fit model.discriminator; move it away to begin anew") from None
