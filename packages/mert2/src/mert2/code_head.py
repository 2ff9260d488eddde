"""An approximate way to a generator's codes: a small transformer that guesses them from frozen MERT2 features."""

from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert2 import head_file
from mert2.config import RELEASED, FlatConfig
from mert2.model import MERT2, download_options
from mert2.recording import Recording, Source
from yue2_base import InputError
from yue2_base.checkpoints import Checkpoint, Pretrained
from yue2_base.devices import exact_inference
from yue2_base.layers import Linear

PIECE_SECONDS, SHORTEST_TAIL_SECONDS = 30, 1


@dataclass(frozen=True)
class CodeHeadConfig(FlatConfig):
    """The defaults are the community's head. Its `hidden_states[20]` is layer 21, as the paper counts."""

    base_model_name_or_path: str = RELEASED["full-song"]
    base_model_sha256: str | None = None
    layer: int = 21
    input_size: int = 1024
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    window_frames: int = 512
    codebook_size: int = 32_768
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.type is int):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise InputError(f"{name} must be a positive whole number, not {value!r}")
        if self.hidden_size % self.num_attention_heads or self.window_frames % 4:
            raise InputError("hidden_size must be a multiple of num_attention_heads, and window_frames of 4")
        if not 0 <= self.dropout < 1:
            raise InputError(f"dropout must be from 0 to below 1, not {self.dropout}")


def digest(checkpoint: Checkpoint) -> str:
    """Of its weights, or of each of their shards."""
    return " ".join(record["sha256"] for record in checkpoint.fingerprint(verify=False)["files"].values())


class Parent:
    """The frozen encoder, up to the layer that the head reads. It is not saved with the head."""

    def __init__(self, name: str | Path, layer: int, **options: Any) -> None:
        self.encoder, self.layer = MERT2.from_pretrained(name, defer=["layers"], **options), layer
        if layer > len(self.encoder.layers):
            raise InputError(f"the head reads layer {layer}, but {name} has only {len(self.encoder.layers)} layers")
        del self.encoder.layers[layer:]
        self.encoder.load(options.get("progress", True))
        self._encode = partial(self.encoder.embed, layers=layer, window_seconds=PIECE_SECONDS)

    @property
    def sha256(self) -> str:
        assert self.encoder.checkpoint
        return digest(self.encoder.checkpoint)

    def features(self, audio: Source, sampling_rate: int | None = None) -> Tensor:
        """(frames, hidden) on the CPU, with each channel standardised over the recording."""
        config = self.encoder.config
        rate, length = config.sampling_rate, PIECE_SECONDS * config.sampling_rate
        with Recording(audio, config, sampling_rate) as recording:
            starts = range(0, max(1, recording.samples - SHORTEST_TAIL_SECONDS * rate + 1), length)
            pieces = (recording.read(start, min(length, recording.samples - start)) for start in starts)
            x = torch.cat([self._encode(piece, rate)[self.layer] for piece in pieces])
            frames = round(recording.samples / config.frame_samples)
        x = F.interpolate(x.T[None], frames, mode="linear")[0].T
        return (x - x.mean(0)) / (x.std(0, correction=0) + 1e-5)


class CodeHead(Pretrained, library_name="mert2"):
    """It imitates the codes of the generator on whose songs it was trained, and is not the paper's tokenizer.

    The parts have the names that they have in the community's files.
    """

    model_type = "mert2_code_head"
    config_class = CodeHeadConfig
    config: CodeHeadConfig
    parent: Parent

    def __init__(self, config: CodeHeadConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        sizes = width, config.num_attention_heads, config.intermediate_size, config.dropout
        block = nn.TransformerEncoderLayer(*sizes, activation="gelu", batch_first=True, norm_first=True)
        self.inp = Linear(config.input_size, width)
        self.pos = nn.Parameter(nn.init.normal_(torch.empty(1, config.window_frames, width), std=0.02))
        self.enc = nn.TransformerEncoder(block, config.num_hidden_layers, enable_nested_tensor=False)
        self.norm = nn.LayerNorm(width)
        self.head = Linear(width, config.codebook_size)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, name: str | Path | Checkpoint, base_model_path: str | Path | None = None, **options: Any
    ) -> Self:
        """Load a folder, a Hub repo, or the community's `FILE.safetensors` or `owner/repo/FILE.safetensors`.

        The parent is `base_model_path`, or else the one that the head names. The head itself stays in float32.
        """
        head = cls.without_parent(name, **options)
        config, source = head.config, base_model_path or head.config.base_model_name_or_path
        head.parent = Parent(source, config.layer, **options | {"revision": None})
        wrong = f"{source} is not this head's parent, which is {config.base_model_name_or_path}"
        if (width := head.parent.encoder.config.hidden_size) != config.input_size:
            raise InputError(f"{wrong}: its features are {width} wide, not {config.input_size}")
        if options.get("verify_hashes", True) and config.base_model_sha256 not in (None, head.parent.sha256):
            raise InputError(f"{wrong}: its weights have another SHA-256")
        return head

    @classmethod
    def without_parent(cls, name: str | Path | Checkpoint, **options: Any) -> Self:
        """Enough to train on prepared features, but not to `tokenize`."""
        hub = download_options(options)
        if not isinstance(name, Checkpoint) and head_file.names_a_file(name):
            name = head_file.find(name, **hub)
        own = {key: options[key] for key in ("device", "verify_hashes") if key in options}
        return super().from_pretrained(name, **own, **hub)

    @classmethod
    def read_config(cls, checkpoint: Checkpoint) -> Any:
        is_file = isinstance(checkpoint, head_file.HeadFile)
        return CodeHeadConfig(**head_file.sizes(checkpoint)) if is_file else super().read_config(checkpoint)

    def forward(self, features: Tensor) -> Tensor:
        """(batch, window_frames, input) → (batch, window_frames, codebook) logits."""
        return self.head(self.norm(self.enc(self.inp(features) + self.pos)))

    def tokenize(self, audio: Source, sampling_rate: int | None = None) -> Tensor:
        """A recording of any length → int64 (frames,) codes on the CPU, 25 a second."""
        return self.codes(self.parent.features(audio, sampling_rate))

    def codes(self, features: Tensor) -> Tensor:
        """(frames, input) → (frames,). Windows overlap by half, and each gives up its inner edges."""
        frames, window, device = len(features), self.config.window_frames, self.pos.device
        features = F.pad(features, (0, 0, 0, max(0, window - frames)))
        codes, last = torch.empty(len(features), dtype=torch.int64), len(features) - window
        with exact_inference(device):
            for start in (*range(0, last, window // 2), last):
                guess = self(features[None, start : start + window].to(device, torch.float32))[0].argmax(-1)
                edge = window // 4 if start else 0  # The other edge is overwritten by the next window.
                codes[start + edge : start + window] = guess[edge:]
        return codes[:frames]

    def fingerprint(self) -> dict[str, Any]:
        """Digests that identify the head and its parent."""
        assert self.checkpoint
        return self.checkpoint.fingerprint(verify=False) | {"parent_sha256": self.parent.sha256}
