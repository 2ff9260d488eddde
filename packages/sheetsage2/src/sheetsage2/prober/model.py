"""The calls that users make: load, `label`, and the pass that training takes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mert2 import MERT2, Recording, Source
from sheetsage2.backbone import OnMERT2
from sheetsage2.labels import TRACKS, Labels
from sheetsage2.network import mixture
from sheetsage2.prober.config import ProberConfig
from sheetsage2.prober.decoding import StructuredDecoder
from sheetsage2.prober.network import GridEncoder, Heads
from sheetsage2.prober.viterbi import Floats
from sheetsage2.transcriber import SILENT_PEAK
from yue2_base import InputError
from yue2_base.devices import exact_inference
from yue2_base.layers import Linear

MARGIN = 0.1  # Of a window. So much at each inner edge is heard only as context.


class Prober(OnMERT2, library_name="sheetsage2"):
    """audio → MERT2 → a mixture of its layers → a head for each attribute → structured decoding."""

    model_type = "sheetsage2_prober"
    config_class = ProberConfig
    float32_parts = ("encoder.log_mel", "layer_weight", "grid_encoder", "heads")
    config: ProberConfig

    def __init__(self, config: ProberConfig, encoder: MERT2 | None = None) -> None:
        super().__init__()
        self.config = config
        self.encoder = encoder or MERT2(config.backbone_config)
        self.layer_weight = nn.Parameter(torch.zeros(config.backbone_config.num_hidden_layers + 1))
        self.encoder_projection = Linear(config.backbone_config.hidden_size, config.hidden_size)
        self.grid_encoder = GridEncoder(config)
        self.heads = Heads(config.hidden_size)

    def forward(self, waveforms: Sequence[Tensor], grids: Sequence[Tensor]) -> dict[str, Tensor]:
        """Each row's (samples,) audio and (steps + 1,) grid in seconds → each head's logits, padded to a batch."""
        features = self.encode(waveforms)
        lengths = [len(waveform) // self.config.backbone_config.frame_samples for waveform in waveforms]
        steps = [self.grid_encoder(row[:size], grid) for row, size, grid in zip(features, lengths, grids, strict=True)]
        return self.heads.on_frames(features) | self.heads.on_steps(pad_sequence(steps, batch_first=True))

    def encode(self, waveforms: Sequence[Tensor]) -> Tensor:
        """(samples,) rows → the (batch, frames, hidden) features that all heads share."""
        return F.gelu(self.encoder_projection(mixture(self.layer_weight, self.encoder.states(waveforms)))).float()

    def label(self, audio: Source, sampling_rate: int | None = None) -> Labels:
        """A recording of any length → its labels. An attribute that training never saw annotated is None.

        `audio` is a file, its bytes, a stream, or (samples,) or (channels, samples) floats at `sampling_rate`.
        """
        trained = self.trained_heads()
        with exact_inference(self.encoder.device):
            with Recording(audio, self.config.backbone_config, sampling_rate) as recording:
                if recording.peak <= SILENT_PEAK:
                    raise InputError(f"{recording.name} is silent")
                features = torch.cat(list(self._windows(recording)))
            if not features.isfinite().all():
                raise InputError(f"the features of {recording.name} are not finite: it is too loud, or overflows dtype")
            logits = _arrays(self.heads.on_frames(features))
            decoder = StructuredDecoder.from_rhythm(logits, self.config.frame_rate)
            grid = torch.from_numpy(decoder.grid).to(features)
            logits |= _arrays(self.heads.on_steps(self.grid_encoder(features, grid)))
        labels = Labels(
            beats=decoder.beats.tolist(),
            counts=decoder.counts if "downbeat" in trained else None,
            keys=decoder.keys(logits["key"]) if "key" in trained else None,
            chords=decoder.chords(logits["chord"]) if "chord" in trained else None,
            sections=decoder.sections(logits["structure"], logits["boundary"]) if "structure" in trained else None,
        )
        vocal, instrumental = (
            decoder.notes(logits[voice], logits[f"{voice}_onset"], track) if voice in trained else None
            for voice, track in TRACKS.items()
        )
        return replace(labels, vocal=vocal, instrumental=instrumental)

    def trained_heads(self) -> set[str]:
        """The heads that training has taught. Without the beat's, there is no grid for any other."""
        if "beat" not in (trained := self.heads.trained()):
            raise InputError("this Prober was never trained on beats, and all its labels lie on their grid")
        return trained

    def _windows(self, recording: Recording) -> Iterator[Tensor]:
        """The features of each frame once, from windows that overlap. The last ends with the recording."""
        size, frame = self.config.window_frames, self.config.backbone_config.frame_samples
        frames, margin, done = recording.samples // frame, round(MARGIN * size), 0
        while done < frames:
            first = max(min(done - margin, frames - size), 0)
            stop = frames if first + size >= frames else first + size - margin
            samples = recording.read(first * frame, min(size * frame, recording.samples - first * frame))
            yield self.encode([samples])[0, done - first : stop - first]
            done = stop


def _arrays(logits: Mapping[str, Tensor]) -> dict[str, Floats]:
    return {name: tensor.numpy(force=True) for name, tensor in logits.items()}
