"""Stage 3 (§3.3 of the paper): the causal encoder's states must tell the lyrics, the mel spectrum and the chroma."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert2.model import MERT2
from mert2.training.crops import Batch, Crops
from mert2.training.encoder import EncoderTask, adapted, load_heads, load_start, own_frames
from mert2.training.spectra import FRAME_SAMPLES, MELS, PITCH_CLASSES
from mert2.training.statistics import Standardize, excerpts, statistics
from yue2_base.layers import Linear
from yue2_base.training.shards import Shards
from yue2_base.training.task import Optimisation, Sound

SPECTRA = {"mel": MELS, "chroma": PITCH_CLASSES}
BYTES, BLANK = 256, 0  # No lyrics hold the byte 0.
SAMPLE_FRAMES = 500
REMEDY = "run `mert2 prepare`"


@dataclass
class Weights:
    """Of the three losses.

    Args:
        lyrics: CTC over UTF-8 bytes, for each frame.
        mel: The mean squared error, in units of the data's variance.
        chroma: Likewise.
        linear_mel: Measure amplitudes and not their logarithms, so that a few codes go to the loudest voice.
    """

    lyrics: float = 1.0
    mel: float = 1.0
    chroma: float = 1.0
    linear_mel: bool = False


class Readouts(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.lyrics = Linear(hidden, BYTES)
        self.spectra = nn.ModuleDict({name: Linear(hidden, width) for name, width in SPECTRA.items()})
        self.scales = nn.ModuleDict({name: Standardize(width) for name, width in SPECTRA.items()})

    def read_lyrics(self, states: Tensor) -> str:
        """The likeliest byte of each of the (frames, hidden) states, without repeats and blanks."""
        spelled = self.lyrics(states).argmax(-1).unique_consecutive()
        return bytes(spelled[spelled != BLANK].tolist()).decode(errors="replace")


class Supervised(EncoderTask):
    """The objectives of stages 3 and 4."""

    heads: Readouts

    def __init__(self, songs: Shards, optimisation: Optimisation, weights: Weights, model: MERT2) -> None:
        super().__init__(optimisation, model, Readouts(model.config.hidden_size))
        self.weights = weights
        self.examples(songs)
        load_heads(self.heads, model.checkpoint)
        for name, scale in self.heads.scales.items():  # The start's may be of other songs, or of the other kind of mel.
            scale.mean, scale.std = statistics(self.target(name, stored) for stored in excerpts(songs, name))

    def examples(self, songs: Shards) -> Crops:
        return Crops(songs.require("chroma", REMEDY), ["audio", *SPECTRA], self.model.config.context_seconds)

    def target(self, name: str, stored: Tensor) -> Tensor:
        return stored.float().expm1().sqrt() if name == "mel" and self.weights.linear_mel else stored

    def supervision(self, states: Tensor, batch: Batch) -> dict[str, Tensor]:
        """The losses of the last layer's (batch, frames, hidden) states."""
        frames, losses = own_frames(states, batch), {"lyrics": self._lyrics_loss(states, batch)}
        for name in SPECTRA:
            wanted = self.heads.scales[name](self.target(name, batch.frames[name]))
            errors = self.heads.spectra[name](frames).float() - wanted
            losses[name] = self.mean(errors.square().mean(1).sum(), len(frames))
        weighted = [getattr(self.weights, name) * loss for name, loss in losses.items()]
        return {"loss": torch.stack(weighted).sum(), **losses}

    def _lyrics_loss(self, states: Tensor, batch: Batch) -> Tensor:
        sung = {row: lyrics for row, lyrics in enumerate(batch.lyrics) if lyrics is not None and self.weights.lyrics}
        logits, lengths = self.heads.lyrics(states[list(sung)]).float(), [batch.lengths[row] for row in sung]
        if not sung:  # A gradient of zero, and not none: the other ranks may have lyrics.
            return self.mean(logits.sum(), 0)
        spelled, sizes = torch.cat(list(sung.values())).long(), [len(lyrics) for lyrics in sung.values()]
        # Lyrics of more bytes than the song has frames cannot be aligned, and count for nothing.
        total = F.ctc_loss(logits.log_softmax(-1).transpose(0, 1), spelled, lengths, sizes, BLANK, "sum", True)  # type: ignore[arg-type]
        return self.mean(total, sum(lengths))

    def samples(self, folder: Path, songs: Shards) -> dict[str, Sound | str | Tensor]:
        """What is read from the start of a song. Each image has the prediction above the truth."""
        model, song = type(self.model).from_pretrained(folder, verify_hashes=False, progress=False), songs[0]
        heads, frames = Readouts(model.config.hidden_size), min(SAMPLE_FRAMES, song.length("mel"))
        load_heads(heads, model.checkpoint)
        (states,) = model.embed(song.read("audio", 0, frames * FRAME_SAMPLES), model.config.sampling_rate).values()
        truths = {name: self.target(name, song.read(name, 0, frames)) for name in SPECTRA}
        pairs = {name: [heads.scales[name](truth), heads.spectra[name](states)] for name, truth in truths.items()}
        return {"lyrics": heads.read_lyrics(states)} | {
            name: torch.cat(pair, 1).T.flip(0) for name, pair in pairs.items()
        }


class FineTuning(Supervised):
    """Attention becomes causal, if it was not.

    Args:
        optimisation: The optimiser and its schedule.
        weights: Of the losses.
        start: The encoder to go on from.
        max_seconds: Longer songs are cropped, and then have no lyrics. This becomes the encoder's context.
    """

    def __init__(
        self,
        songs: Shards,
        optimisation: Optimisation,
        weights: Weights,
        start: str | None = None,
        max_seconds: float = 360,
    ) -> None:
        super().__init__(songs, optimisation, weights, adapted(load_start(start, "causal"), "causal", max_seconds))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        *_, states = self.model.states(batch.waveforms)
        return self.supervision(states, batch)
