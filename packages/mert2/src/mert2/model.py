"""The calls that users make: the encoder on a batch of waveforms, and `embed` on recordings of any kind."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mert2 import weights
from mert2.config import RELEASED, MERT2Config
from mert2.features import Embedder, Features
from mert2.mel import LogMel
from mert2.network import ConformerBlock, Rotary, Subsampler, zero_padding
from mert2.recording import Source
from yue2_base import InputError
from yue2_base.attention import frame_mask
from yue2_base.checkpoints import HUB_OPTIONS, Pretrained


class Encoded(NamedTuple):
    """Float32 (batch, frames, hidden) states, zero past each row's end. `hidden_states[i]` is layer i + 1."""

    last_hidden_state: Tensor
    hidden_states: tuple[Tensor, ...] | None
    feature_attention_mask: Tensor


def download_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of `from_pretrained`'s options that `find` takes too."""
    return {name: options[name] for name in (*HUB_OPTIONS, "progress") if name in options}


class MERT2(Pretrained, library_name="mert2", pipeline_tag="feature-extraction"):
    """Layers are numbered as in the paper: 1 is the first block's output. 0 is the subsampler's."""

    model_type = "mert2"
    config_class = MERT2Config
    nano = Path(__file__).parent / "nano/encoder"
    short_names = RELEASED
    extra_files = ("preprocessor_config.json",)
    float32_parts = ("log_mel",)
    config: MERT2Config

    def __init__(self, config: MERT2Config) -> None:
        super().__init__()
        self.config = config
        self.log_mel = LogMel(config)
        self.subsampler = Subsampler(config)
        self.layers = nn.ModuleList(ConformerBlock(config) for _ in range(config.num_hidden_layers))

    def forward(
        self,
        input_values: Tensor,
        attention_mask: Tensor | None = None,
        output_hidden_states: bool = False,
        depth: int | None = None,
    ) -> Encoded:
        """Encode (batch, samples) at 24 kHz, up to layer `depth`. The mask has ones on each row's own samples."""
        waveforms = self._rows(torch.as_tensor(input_values), attention_mask)
        depth = len(self.layers) if depth is None else depth
        if not 1 <= depth <= len(self.layers):
            raise InputError(f"depth must be from 1 to {len(self.layers)}, not {depth}")
        lengths = [len(waveform) // self.config.frame_samples for waveform in waveforms]
        wanted = islice(self.states(waveforms), 1 if output_hidden_states else depth, depth + 1)
        states = tuple(zero_padding(state, lengths) for state in wanted)
        return Encoded(states[-1], states if output_hidden_states else None, frame_mask(lengths, self.device))

    def states(self, waveforms: Sequence[Tensor]) -> Iterator[Tensor]:
        """Layers 0, 1, 2 … as (batch, frames, hidden). Each is computed only when it is asked for."""
        mels = [self.log_mel(waveform.to(self.device)) for waveform in waveforms]
        x = self.subsampler(pad_sequence(mels, batch_first=True), [len(mel) for mel in mels])
        yield x
        lengths = [len(waveform) // self.config.frame_samples for waveform in waveforms]
        rotary = Rotary(x.shape[1], self.config, x.device)
        for block in self.layers:
            x = block(x, rotary, lengths)
            yield x

    def embed(
        self,
        audio: Source,
        sampling_rate: int | None = None,
        *,
        layers: int | Iterable[int] | Literal["all"] | None = None,
        pool: bool = False,
        window_seconds: float | None = None,
    ) -> Features:
        """Layer number → float32 (frames, hidden) features on the CPU, or with `pool` their (hidden,) mean.

        By default only the last layer is given. Audio longer than `window_seconds`, by default the model's context,
        is encoded in equal pieces.
        """
        (features,) = Embedder(self, layers, pool, window_seconds).run([audio], sampling_rate)
        if isinstance(features, Exception):
            raise features
        return features

    def embed_many(
        self,
        recordings: Iterable[Source],
        sampling_rate: int | None = None,
        *,
        layers: int | Iterable[int] | Literal["all"] | None = None,
        pool: bool = False,
        window_seconds: float | None = None,
    ) -> Iterator[Features | InputError]:
        """As `embed`, with short recordings batched. Yields in order, and for a bad recording its error."""
        if isinstance(recordings, str | bytes):
            raise TypeError("embed_many takes a list of recordings; embed takes one")
        return Embedder(self, layers, pool, window_seconds).run(recordings, sampling_rate)

    @property
    def device(self) -> torch.device:
        return self.log_mel.window.device

    def released_state(self) -> dict[str, Tensor]:
        state = self.state_dict()
        return {weights.released_name(name): weights.to_released(name, tensor) for name, tensor in state.items()}

    def from_released(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        return weights.from_released(name, read(weights.released_name(name)))

    def _rows(self, samples: Tensor, attention_mask: Tensor | None) -> list[Tensor]:
        """Each row without its padding."""
        if samples.ndim != 2 or not samples.is_floating_point() or not len(samples):
            given = f"{samples.dtype} {tuple(samples.shape)}"
            raise InputError(f"input_values must be floats of shape (batch, samples), not {given}")
        rows = list(samples)
        if attention_mask is not None:
            mask = torch.as_tensor(attention_mask)
            is_binary = mask.shape == samples.shape and ((mask == 0) | (mask == 1)).all()
            if not is_binary or (mask[:, 1:] > mask[:, :-1]).any():
                raise InputError("attention_mask must have the shape of input_values, and in each row ones, then zeros")
            rows = [row[:length] for row, length in zip(rows, mask.count_nonzero(1).tolist(), strict=True)]
        if (shortest := min(map(len, rows))) < self.config.min_samples:
            raise InputError(f"each row needs at least {self.config.min_samples:,} samples, but one has {shortest:,}")
        if not all(row.isfinite().all() for row in rows):
            raise InputError("input_values holds samples that are not finite numbers")
        return rows
