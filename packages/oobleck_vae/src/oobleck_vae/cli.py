"""The `oobleck-vae` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from oobleck_vae import __version__
from oobleck_vae.latents import as_latent_frames
from oobleck_vae.training import STAGES
from yue2_base import InputError, commands
from yue2_base.commands import Loading, Overwrite, Quiet
from yue2_base.files import read_array, write_array
from yue2_base.training.stages import add_train_command

app = commands.application("Turn audio into YuE2's latents, and latents into audio.")

Model = Annotated[str, Option(help="standard, legacy, nano, a checkpoint folder or a Hub repo.")]


@app.command()
@commands.spread
def encode(
    audio: Annotated[Path, Argument(exists=True, dir_okay=False, help="Any common audio or video file.")],
    output: Annotated[Path, Argument(help="The .npy file to write: float32 (frames, 64).")],
    loading: Loading,
    seed: Annotated[
        int | None, Option(min=0, max=2**63 - 1, help="Sample the posterior with this seed, not its mean.")
    ] = None,
    model: Model = "standard",
    overwrite: Overwrite = False,
) -> None:
    """Encode a recording of any length."""
    from yue2_base.audio import read_blocks

    if output.suffix.lower() != ".npy":
        raise InputError(f"cannot write latents to {output}: the name must end in .npy")
    commands.check_output(output, overwrite)
    next(read_blocks(audio, 48_000))  # What is not audio is refused before the weights are fetched.
    import torch

    from oobleck_vae.vae import OobleckVAE

    vae = OobleckVAE.from_pretrained(model, defer=["decoder"], **loading.options)
    rate = vae.config.sample_rate
    with commands.progress("encode", None, "seconds", not loading.quiet) as advance:

        def blocks() -> Iterator[torch.Tensor]:
            for block in read_blocks(audio, rate):
                yield torch.from_numpy(block)[None]
                advance(block.shape[1] / rate)

        latents = vae.encode(blocks(), sample=seed is not None, generator=torch.Generator().manual_seed(seed or 0))
    write_array(output, latents[0].T.cpu().numpy(), np.float32)
    commands.print_result({"output": str(output), "frames": latents.shape[-1]})


@app.command()
@commands.spread
def decode(
    latents: Annotated[Path, Argument(exists=True, dir_okay=False, help="A .npy file, such as a song's latent.npy.")],
    output: Annotated[Path, Argument(help="The .flac, .wav or .mp3 file to write.")],
    loading: Loading,
    model: Model = "standard",
    overwrite: Overwrite = False,
) -> None:
    """Decode latents of any length."""
    from yue2_base.audio import Audio, check_audio_name, write_audio

    check_audio_name(output)
    commands.check_output(output, overwrite)
    stored = read_array(latents)
    import torch

    from oobleck_vae.vae import OobleckVAE

    vae = OobleckVAE.from_pretrained(model, defer=["encoder"], **loading.options)
    frames = as_latent_frames(stored, vae.config.latent_dim)
    rate = vae.config.sample_rate
    seconds = vae.config.decoded_samples(len(frames)) / rate
    with commands.progress("decode", seconds, "seconds", not loading.quiet) as advance:

        def blocks() -> Iterator[Audio]:
            for block in vae.decode_blocks(torch.from_numpy(frames).T[None]):
                yield block[0].clamp(-1, 1).cpu().numpy()
                advance(block.shape[-1] / rate)

        write_audio(output, blocks(), rate)
    commands.print_result({"output": str(output), "seconds": seconds})


@app.command()
def prepare(
    recordings: Annotated[Path, Argument(help="A folder of recordings, or a manifest with an audio column.")],
    output: Annotated[Path, Option(help="The folder of shards to make, or to bring up to date.")],
    quiet: Quiet = False,
) -> None:
    """Store recordings as 48 kHz stereo shards, for training."""
    from oobleck_vae.training.prepare import prepare

    commands.print_result(prepare(recordings, output, progress=not quiet))


add_train_command(app, "Train the VAE.", list(STAGES.values()))


def main() -> None:
    commands.run(app, __version__)
