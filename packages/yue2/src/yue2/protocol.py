"""Song requests, sampling and solver settings, presets, and their validation."""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from yue2_base import InputError

FRAME_RATE = 25  # Codes and latent frames per second.
CONTEXT_LENGTH = 24_576
DEFAULT_SEED = 831001
SEED_LIMIT = 2**63  # Exclusive.
MAX_CANDIDATES = 64
MAX_TEXT_CHARACTERS = 500_000  # Several times the context length; checked before tokenization.
ID_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,179}")
INSTRUCTIONS = {
    "full": "Generate a chord-annotated ABC transcription, then generate music with codec tokens from the given "
    "conditions.",
    "melody": "Generate a melody-only ABC transcription without chord symbols, then generate music with codec tokens "
    "from the given conditions.",
    "off": "Generate music with codec tokens from the given conditions.",
}


# Validation


def is_number_in_range(value: object, minimum: float, maximum: float = math.inf) -> bool:
    """Return whether `value` is a finite int or float, but not a bool, within the inclusive bounds."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return minimum <= value <= maximum and value < math.inf


def is_integer_in_range(value: object, minimum: int, maximum: float = math.inf) -> bool:
    """Return whether `value` is an int, but not a bool, within the inclusive bounds."""
    return isinstance(value, int) and is_number_in_range(value, minimum, maximum)


def validate_field(instance: object, name: str, is_valid: object, requirement: str) -> None:
    """Unless `is_valid`, raise an InputError that names the field, the `requirement` and the field's value."""
    if not is_valid:
        raise InputError(f"{name} must be {requirement}, not {getattr(instance, name)!r:.60}")


def validate_keys(keys: Iterable[str], known_keys: Collection[str], error_class: type[Exception] = InputError) -> None:
    """Raise `error_class` for the first key that is not in `known_keys`, suggesting the closest match."""
    for key in keys:
        if key not in known_keys:
            matches = difflib.get_close_matches(str(key).lower(), known_keys, n=1)
            hint = f"did you mean {matches[0]!r}?" if matches else f"the valid keys are {', '.join(known_keys)}"
            raise error_class(f"unknown key {key!r}; {hint}")


def get_field_names(dataclass_type: Any) -> list[str]:
    return [field.name for field in fields(dataclass_type)]


def _validate_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text).__name__}")
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"{name} has {len(text):,} characters, which exceeds the context length")
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{name} contains bytes that are not valid Unicode")


# Requests


@dataclass(frozen=True)
class SongRequest:
    """The inputs of one song.

    Attributes:
        style: Language, genre, voice, instruments and mood. May be empty.
        lyrics: Lyrics in sections such as `[Verse]`. May be empty.
        cot: What is planned before the codes: a score with chords ("full"), without them ("melody"), or none ("off").
        seed: The seed of token sampling and of the flow's noise.
        abc: A score in ABC notation to perform instead of planning one.
        cfg_scale: The classifier-free guidance scale of the codes; None selects the default for `cot`.
        id: The name of the song's output directory.
    """

    style: str
    lyrics: str
    cot: str = "full"
    seed: int = DEFAULT_SEED
    abc: str | None = None
    cfg_scale: float | None = None
    id: str = "song"

    def __post_init__(self) -> None:
        _validate_text("style", self.style)
        _validate_text("lyrics", self.lyrics)
        validate_field(self, "cot", self.cot in list(INSTRUCTIONS), "full, melody or off")
        is_valid_seed = is_integer_in_range(self.seed, 0, SEED_LIMIT - 1)
        validate_field(self, "seed", is_valid_seed, "an integer from 0 to 2**63 - 1")
        if self.cfg_scale is not None:
            validate_field(self, "cfg_scale", is_number_in_range(self.cfg_scale, 0, 20), "from 0 to 20")
        is_valid_id = isinstance(self.id, str) and ID_PATTERN.fullmatch(self.id)
        id_requirement = "up to 180 letters, digits, '_', '.' and '-', starting with a letter or digit"
        validate_field(self, "id", is_valid_id, id_requirement)
        if self.abc is not None:
            validate_field(self, "abc", isinstance(self.abc, str) and self.abc.strip(), "the text of a score")
            validate_field(self, "cot", self.cot != "off", "full or melody when a score is given")
            _validate_text("abc", self.abc)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build a request from its fields. `tags` is an alias of `style`."""
        validate_keys(values, [*get_field_names(cls), "tags"], TypeError)
        arguments = dict(values)
        tags = arguments.pop("tags", None)
        if arguments.get("style") is None:
            arguments["style"] = tags
        elif tags not in (None, arguments["style"]):
            raise InputError("tags is an alias of style, but their values differ")
        for name in ("style", "lyrics"):
            if arguments.get(name) is None:
                raise InputError(f'a request needs {name}; pass "" to leave it empty')
        return cls(**arguments)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def text(self) -> str:
        """Return the prompt text: the instruction for `cot`, the style and the lyrics."""
        return f"{INSTRUCTIONS[self.cot]}\n[Tags]\n{self.style}\n[Lyrics]\n{self.lyrics}\n"

    @property
    def guidance(self) -> float:
        """The effective classifier-free guidance scale of the codes. 1 disables guidance."""
        if self.cfg_scale is not None:
            return float(self.cfg_scale)
        return 1.01 if self.cot == "off" else 1.0


# Settings


class DefaultValue:
    """Marks a field value that the caller did not set, so that a checkpoint or a preset may override it.

    An equal value that the caller passes explicitly is kept. The mark is on the value because `dataclasses.replace`
    passes every field to the constructor, so a record of the explicitly set fields could not be kept up to date.
    """


class _DefaultFloat(DefaultValue, float): ...


class _DefaultInt(DefaultValue, int): ...


class _DefaultStr(DefaultValue, str): ...


def _override_default[T](value: T, override: T) -> T:
    return override if isinstance(value, DefaultValue) else value


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters of one token phase. The defaults are those of the semantic codes.

    Attributes:
        temperature: The softmax temperature; 0 selects greedy decoding.
        top_p: The cumulative probability of nucleus sampling.
        top_k: The number of most probable tokens to sample from.
        repetition_penalty: Applied once per occurrence of a token in the penalty window.
        penalty_window: The number of most recent tokens that are penalized.
        min_tokens: The end token is masked until this many tokens have been generated.
        max_tokens: The phase is truncated at this many tokens. 25 codes are one second.
    """

    temperature: float = 1.0
    top_p: float = 0.95
    top_k: int = 100
    repetition_penalty: float = _DefaultFloat(1.2)
    penalty_window: int = 50
    min_tokens: int = 200
    max_tokens: int = 9000

    def __post_init__(self) -> None:
        validate_field(self, "temperature", is_number_in_range(self.temperature, 0, 5), "from 0 to 5")
        validate_field(self, "top_p", is_number_in_range(self.top_p, 0, 1) and self.top_p > 0, "above 0 and at most 1")
        validate_field(self, "top_k", is_integer_in_range(self.top_k, 1), "a positive integer")
        is_valid_penalty = is_number_in_range(self.repetition_penalty, 0) and self.repetition_penalty > 0
        validate_field(self, "repetition_penalty", is_valid_penalty, "a positive number")
        is_valid_window = is_integer_in_range(self.penalty_window, 1, 100)
        validate_field(self, "penalty_window", is_valid_window, "an integer from 1 to 100")
        validate_field(self, "max_tokens", is_integer_in_range(self.max_tokens, 1), "a positive integer")
        is_valid_minimum = is_integer_in_range(self.min_tokens, 0, self.max_tokens)
        validate_field(self, "min_tokens", is_valid_minimum, f"an integer from 0 to max_tokens ({self.max_tokens})")

    def with_overrides(self, overrides: SamplingOverrides) -> Sampling:
        """Apply `overrides`: a mapping replaces the fields that it names, and a `Sampling` replaces all of them."""
        if overrides is None:
            return self
        if isinstance(overrides, Sampling):
            return overrides
        if not isinstance(overrides, Mapping):
            raise InputError(f"sampling settings must be a dict or a Sampling, not {overrides!r}")
        validate_keys(overrides, get_field_names(Sampling))
        return replace(self, **overrides)

    def with_default_penalty(self, repetition_penalty: float) -> Sampling:
        """Use `repetition_penalty` unless the caller set one explicitly."""
        return replace(self, repetition_penalty=_override_default(self.repetition_penalty, repetition_penalty))

    def clamp_to_context(self, remaining_tokens: int) -> Sampling:
        """Limit `min_tokens` and `max_tokens` to `remaining_tokens`."""
        min_tokens = min(self.min_tokens, remaining_tokens)
        max_tokens = min(self.max_tokens, remaining_tokens)
        return replace(self, min_tokens=min_tokens, max_tokens=max_tokens)


type SamplingOverrides = Sampling | Mapping[str, Any] | None

SCORE_SAMPLING = Sampling(
    temperature=0.7, top_p=0.9, top_k=30, repetition_penalty=1.005, penalty_window=100, min_tokens=32, max_tokens=4096
)
CODE_SAMPLING = Sampling()


@dataclass(frozen=True)
class GenerationConfig:
    """The settings of all stages.

    Attributes:
        abc: The sampling parameters of the score. A mapping is applied to the defaults.
        semantic: The sampling parameters of the codes. A mapping is applied to the defaults.
        ode_steps: The number of solver steps of the flow.
        ode_method: "midpoint" (two evaluations per step) or "ab2" (Adams–Bashforth; one).
        context: The context length. The official format stores it, and allows one value.
        version: The protocol version that the official format stores.
    """

    abc: Sampling = SCORE_SAMPLING
    semantic: Sampling = CODE_SAMPLING
    ode_steps: int = _DefaultInt(32)
    ode_method: str = _DefaultStr("midpoint")
    context: int = CONTEXT_LENGTH
    version: str = "yue2-native-v1"

    def __post_init__(self) -> None:
        object.__setattr__(self, "abc", SCORE_SAMPLING.with_overrides(self.abc))
        object.__setattr__(self, "semantic", CODE_SAMPLING.with_overrides(self.semantic))
        validate_field(self, "ode_steps", is_integer_in_range(self.ode_steps, 1), "a positive integer")
        validate_field(self, "ode_method", self.ode_method in ("midpoint", "ab2"), "midpoint or ab2")
        is_valid_context = isinstance(self.context, int) and self.context == CONTEXT_LENGTH
        validate_field(self, "context", is_valid_context, str(CONTEXT_LENGTH))
        validate_field(self, "version", isinstance(self.version, str), "a string")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build a configuration from `values`. Missing keys, also within `abc` and `semantic`, keep their defaults."""
        validate_keys(values, get_field_names(cls))
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"ode_steps": int(self.ode_steps), "ode_method": str(self.ode_method)}

    def with_sampling(self, abc: SamplingOverrides, semantic: SamplingOverrides) -> Self:
        """Apply sampling overrides to the two token phases."""
        return replace(self, abc=self.abc.with_overrides(abc), semantic=self.semantic.with_overrides(semantic))


# Presets


@dataclass(frozen=True)
class Preset:
    """A named trade-off between accuracy and speed. Only `exact` reproduces the released computation."""

    name: str
    int8: bool  # Quantize the token expert and its heads.
    half_vae: bool
    ode_method: str
    ode_steps: int

    def apply_solver_defaults(self, generation: GenerationConfig) -> GenerationConfig:
        """Use this preset's `ode_method` and `ode_steps` wherever `generation` does not set them explicitly."""
        return replace(
            generation,
            ode_method=_override_default(generation.ode_method, self.ode_method),
            ode_steps=_override_default(generation.ode_steps, self.ode_steps),
        )


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("exact", int8=False, half_vae=False, ode_method="midpoint", ode_steps=32),
        Preset("fast", int8=True, half_vae=True, ode_method="ab2", ode_steps=32),
        Preset("draft", int8=True, half_vae=True, ode_method="ab2", ode_steps=8),
    )
}


def get_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"preset must be one of {', '.join(PRESETS)}, not {name!r}")
    return PRESETS[name]
