"""The generator's hyperparameters, and the token id layout derived from them."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import oobleck_vae

RELEASED = "m-a-p/YuE2-3B"
DEFAULT_TRANSCRIBER = "m-a-p/SheetSage2"

SPECIAL_TOKENS = (
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<R>", "<S>", "<X>", "<mask>", "<sep>"),
    *(f"<extra_{index}>" for index in range(196)),
    *("<abc>", "</abc>", "<extra_198>", "<extra_199>"),
)


class Vocabulary:
    """The token id layout: text (including scores), special tokens, MUSIC_START, MUSIC_END, codes, unused padding."""

    def __init__(self, text_size: int, codebook_size: int) -> None:
        self.text = range(text_size)
        self.eod = text_size
        self.abc_start = text_size + SPECIAL_TOKENS.index("<abc>")
        self.abc_end = text_size + SPECIAL_TOKENS.index("</abc>")
        self.music_start = text_size + len(SPECIAL_TOKENS)
        self.music_end = self.music_start + 1
        self.codes = range(self.music_end + 1, self.music_end + 1 + codebook_size)


@dataclass(frozen=True)
class YuE2Config:
    """A checkpoint's `config.json`. The defaults are those of the released model."""

    hidden_size: int = 2048
    num_hidden_layers: int = 28
    num_attention_heads: int = 16
    num_key_value_heads: int = 8
    head_dim: int = 128
    intermediate_size: int = 6144
    rms_norm_eps: float = 1e-6
    rope_theta: float = 1_000_000
    max_position_embeddings: int = 24_576
    vocab_size: int = 184_704
    text_vocab_size: int = 151_643
    codebook_size: int = 32_768
    latent_type: str = "vae"
    latent_dim: int = 64
    max_latent_frames: int = 24_576
    timestep_shift: float = 1.0

    # Companion models, defaults and limitations of the weights. The released `config.json` omits these keys.
    vae: str = oobleck_vae.RELEASED["standard"]
    vae_sha256: str = ""  # Digest of the VAE that encoded the training latents; empty if unknown.
    transcriber: str = DEFAULT_TRANSCRIBER
    code_repetition_penalty: float = 1.2
    wordless: bool = False  # The model was trained on section tags only, and ignores lyric text.
    whole_song_flow: bool = False  # The flow depends on absolute frame indices, so it cannot run in windows.
    tempos: tuple[int, ...] = ()  # The supported tempos in BPM; empty if the model supports any tempo.

    def __post_init__(self) -> None:
        if self.latent_type != "vae":
            raise ValueError(f"latent_type must be 'vae', not {self.latent_type!r}")
        for field in fields(self):
            _validate_field(field.name, getattr(self, field.name), field.default)
        object.__setattr__(self, "tempos", tuple(self.tempos))
        if self.vocab_size < self.vocabulary.codes.stop:
            raise ValueError(f"vocab_size must be at least {self.vocabulary.codes.stop}, not {self.vocab_size}")

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.text_vocab_size, self.codebook_size)

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        """Build a configuration from `settings`, ignoring unknown keys."""
        return cls(**{field.name: settings[field.name] for field in fields(cls) if field.name in settings})

    def to_dict(self) -> dict[str, Any]:
        return {"architectures": ["YuE2ForCausalLM"], "tie_word_embeddings": False, **asdict(self)}


def _validate_field(name: str, value: object, default: object) -> None:
    """Raise ValueError unless `value` is valid for a field of the type of `default`."""
    if isinstance(default, str | bool):
        is_valid = type(value) is type(default)
        requirement = f"a {type(default).__name__}"
    elif isinstance(default, tuple):
        is_valid = isinstance(value, list | tuple) and all(type(item) is int and item > 0 for item in value)
        requirement = "a list of positive integers"
    else:
        is_valid = isinstance(value, int | float) and value > 0
        requirement = "a positive number"
    if not is_valid:
        raise ValueError(f"{name} must be {requirement}, not {value!r}")
