"""The calls that users make: load, `transcribe`, and the teacher-forced pass."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert2 import MERT2, Source
from sheetsage2 import adapter
from sheetsage2.backbone import OnMERT2
from sheetsage2.config import RELEASED, SheetSage2Config
from sheetsage2.network import Decoder, FullSequenceContext, mixture
from sheetsage2.transcriber import BATCH_SIZE, Job, Report, Transcriber
from sheetsage2.transcription import Transcription, check_folder
from yue2_base import InputError
from yue2_base.checkpoints import HUB_OPTIONS
from yue2_base.layers import Linear


class SheetSage2(OnMERT2, library_name="sheetsage2"):
    """audio → MERT2 → a mixture of its layers → `memory`, from which the decoder writes the lead sheet's events."""

    model_type = "sheetsage2"
    config_class = SheetSage2Config
    nano = Path(__file__).parent / "nano"
    extra_files = ("processor_config.json",)
    float32_parts = ("encoder.log_mel", "layer_weight")
    config: SheetSage2Config

    def __init__(self, config: SheetSage2Config, encoder: MERT2 | None = None) -> None:
        super().__init__()
        self.config = config
        self.encoder = encoder or MERT2(config.backbone_config)
        self.layer_weight = nn.Parameter(torch.zeros(config.backbone_config.num_hidden_layers + 1))
        self.encoder_projection = Linear(config.backbone_config.hidden_size, config.hidden_size)
        self.token_embedding = nn.Embedding(config.vocabulary.size, config.hidden_size)
        self.decoder = Decoder(config)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, name: str | Path = RELEASED, base_model_path: str | Path | None = None, **options: Any
    ) -> Self:
        """An adapter is merged into its parent: `base_model_path`, or else the one that it names.

        The parent's weights must be the very ones that it was trained on, unless `verify_hashes` is false.
        """
        hub, progress = {key: options[key] for key in HUB_OPTIONS if key in options}, options.get("progress", True)
        checkpoint = cls.find(name, progress, **hub)
        if adapter.is_adapter(checkpoint):
            verify = options.get("verify_hashes", True)
            checkpoint = adapter.joined(checkpoint, cls.read_config(checkpoint), base_model_path, verify, progress, hub)
        return super().from_pretrained(checkpoint, **options)

    def forward(self, input_values: Tensor, decoder_input_ids: Tensor) -> Tensor:
        """(batch, samples) audio and (batch, length) tokens → (batch, length, vocabulary) logits of each next token."""
        return self.logits(decoder_input_ids, self.encode(input_values))

    def encode(self, input_values: Tensor) -> Tensor:
        """(batch, samples) → (batch, frames, hidden) memory. The silence that fills the window is heard too."""
        missing = self.config.window_samples - input_values.shape[-1]
        if input_values.ndim != 2 or missing < 0:
            shape = f"(batch, up to {self.config.window_samples:,} samples)"
            raise InputError(f"input_values must have the shape {shape}, not {tuple(input_values.shape)}")
        states = self.encoder.states(list(F.pad(input_values, (0, missing))))
        return self.encoder_projection(mixture(self.layer_weight, states))

    def logits(self, tokens: Tensor, memory: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        states = self.decoder(self.token_embedding(tokens), positions, FullSequenceContext(self.decoder, memory))
        return F.linear(states.to(self.dtype), self.token_embedding.weight).float()

    def transcribe(
        self,
        audio: Source,
        output_dir: str | Path | None = None,
        *,
        sampling_rate: int | None = None,
        dtype: str | torch.dtype | None = None,
        prompts: Sequence[str] | None = None,
        max_seconds: float | None = None,
        overlap_seconds: float | None = None,
        lookahead_seconds: float | None = None,
        melody_only: bool = False,
        progress: bool | Report | None = True,
    ) -> Transcription:
        """A recording of any length → its lead sheet, MIDI and annotations, which also go to `output_dir`.

        `audio` is a file, its bytes, a stream, or (samples,) or (channels, samples) floats at `sampling_rate`.
        If no score can be written, "abc" is None and "abc_error" says why; with `melody_only` that is an error.
        `progress` shows a bar, or is a function that is given a dict with each "stage".
        """
        options = dtype, prompts, max_seconds, overlap_seconds, lookahead_seconds, melody_only, progress
        transcriber = Transcriber(self, *options)
        if output_dir is not None:
            check_folder(Path(output_dir))
        ((_, result),) = transcriber.run([Job(audio, sampling_rate)])
        if isinstance(result, Exception):
            raise result
        if melody_only and result.score is None:
            raise InputError(f"there is no melody score: {result['abc_error']}")
        if output_dir is not None:
            result.save(output_dir)
        return result

    def transcribe_many(
        self,
        recordings: Iterable[Source],
        *,
        sampling_rate: int | None = None,
        batch_size: int = BATCH_SIZE,
        **options: Any,
    ) -> Iterator[tuple[int, Transcription | InputError]]:
        """As `transcribe`, `batch_size` at a time. Yields each index with its result, or its error, as it ends."""
        if isinstance(recordings, str | bytes):
            raise TypeError("transcribe_many takes a list of recordings; transcribe takes one")
        return Transcriber(self, **options).run((Job(source, sampling_rate) for source in recordings), batch_size)

    @property
    def device(self) -> torch.device:
        return self.token_embedding.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.token_embedding.weight.dtype
