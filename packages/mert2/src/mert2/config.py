"""The sizes of the encoder, and their form in `config.json`."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from yue2_base import InputError

RELEASED = {"full-song": "m-a-p/MERT-v2-FullSong", "30s": "m-a-p/MERT-v2-30s"}
SUBSAMPLING = 4  # Mel frames for each frame of the Conformer.


@dataclass(frozen=True)
class FlatConfig:
    """One whose fields are keys of `config.json`. Other keys are ignored."""

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        given = {field.name: settings[field.name] for field in fields(cls) if field.name in settings}
        return cls(**{name: tuple(value) if isinstance(value, list) else value for name, value in given.items()})

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class MERT2Config(FlatConfig):
    """The defaults are the released full-song model's. `context_seconds` is the longest input that it trained on."""

    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    conv_depthwise_kernel_size: int = 31
    rotary_embedding_base: float = 10_000
    layer_norm_eps: float = 1e-5
    sampling_rate: int = 24_000
    n_fft: int = 2048
    win_length: int = 2048
    hop_length: int = 240
    num_mel_bins: int = 128
    subsampling_channels: tuple[int, ...] = (128, 512, 1024)
    subsampling_depths: tuple[int, ...] = (3, 4, 5)
    subsampling_layer_norm_eps: float = 1e-6
    variant: str = "fs"
    context_seconds: float = 360.0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            numbers = value if isinstance(value, tuple) else (value,)
            if name != "variant" and not all(isinstance(number, int | float) and number > 0 for number in numbers):
                raise InputError(f"{name} must be positive, not {value!r}")
        widths = self.subsampling_channels
        rules = {
            "there must be three subsampling stages": len(widths) == len(self.subsampling_depths) == 3,
            "the stages must lead from num_mel_bins to hidden_size": widths[::2]
            == (self.num_mel_bins, self.hidden_size),
            "the heads must be of an even width": self.hidden_size % (2 * self.num_attention_heads) == 0,
            "conv_depthwise_kernel_size must be odd": self.conv_depthwise_kernel_size % 2 == 1,
            "win_length must equal n_fft": self.win_length == self.n_fft,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise InputError(broken[0])

    @property
    def is_causal(self) -> bool:
        """Of attention only: the convolutions and the response norm look both ways in every variant."""
        return self.variant == "causal"

    @property
    def frame_samples(self) -> int:
        return SUBSAMPLING * self.hop_length

    @property
    def frame_rate(self) -> float:
        return self.sampling_rate / self.frame_samples

    @property
    def min_samples(self) -> int:
        """Enough to mirror half a window at each end, and for one frame."""
        return max(self.n_fft // 2 + 1, self.frame_samples)

    def to_dict(self) -> dict[str, Any]:
        derived = {"frame_rate": self.frame_rate, "inputs_to_logits_ratio": self.frame_samples}
        derived |= {"minimum_input_samples": self.min_samples}
        return {"model_type": "mert2", "architectures": ["MERT2Model"], **asdict(self), **derived}


@dataclass(frozen=True)
class TokenizerConfig(MERT2Config):
    """The defaults are the paper's. The quantizer follows block number `quantizer_layer`, counted from one."""

    variant: str = "causal"
    quantizer_layer: int = 14
    codebook_size: int = 32_768
    codebook_dim: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantizer_layer > self.num_hidden_layers:
            raise InputError(f"quantizer_layer must be at most {self.num_hidden_layers}, not {self.quantizer_layer}")

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"model_type": "mert2_tokenizer", "architectures": ["SemanticTokenizer"]}
