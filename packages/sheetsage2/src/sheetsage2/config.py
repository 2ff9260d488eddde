"""The sizes of the transcriber, and their form in `config.json`."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

from mert2 import MERT2Config
from sheetsage2.vocabulary import FINGERPRINT, Vocabulary

RELEASED = "m-a-p/SheetSage2"


@dataclass(frozen=True)
class SheetSage2Config:
    """The defaults are the released model's. `input_audio_length` is the window, in seconds."""

    backbone_config: MERT2Config = field(default_factory=MERT2Config)
    hidden_size: int = 512
    intermediate_size: int = 2048
    decoder_layers: int = 6
    num_attention_heads: int = 8
    max_output_seq_len: int = 5120
    input_audio_length: float = 300.0
    time_hz: int = 100
    lora_rank: int = 64
    lora_alpha: float = 128.0

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)[1:]):
            if not (isinstance(value := getattr(self, name), int | float) and value > 0):
                raise ValueError(f"{name} must be a positive number, not {value!r}")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.input_audio_length, self.time_hz)

    @property
    def window_samples(self) -> int:
        return round(self.input_audio_length * self.backbone_config.sampling_rate)

    @property
    def window_frames(self) -> int:
        return self.window_samples // self.backbone_config.frame_samples

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        if settings["tokenizer_fingerprint"] != FINGERPRINT:
            raise ValueError(f"its vocabulary is not ours: tokenizer_fingerprint must be {FINGERPRINT}")
        sizes = {each.name: settings[each.name] for each in fields(cls)[1:] if each.name in settings}
        return cls(MERT2Config.from_dict(settings["backbone_config"]), **sizes)

    def to_dict(self) -> dict[str, Any]:
        """For the merged form, which holds the encoder and so names no parent."""
        ids = self.vocabulary
        return {
            "architectures": ["SheetSage2Model"],
            "weights_format": "merged",
            "backbone_config": self.backbone_config.to_dict(),
            **{each.name: getattr(self, each.name) for each in fields(self)[1:]},
            "sampling_rate": self.backbone_config.sampling_rate,
            "vocab_size": ids.size,
            "tokenizer_schema_version": "v1",
            "tokenizer_fingerprint": FINGERPRINT,
            "pad_token_id": ids.pad,
            "bos_token_id": ids.sos,
            "eos_token_id": ids.eos,
        }
