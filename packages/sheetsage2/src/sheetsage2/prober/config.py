"""The sizes of the Prober, and what its heads tell apart."""

from dataclasses import dataclass, field
from typing import Any, Self

from mert2 import MERT2Config
from sheetsage2.vocabulary import CHORDS, KEYS, PITCHES, STRUCTURES
from yue2_score import Meter

METERS = (Meter(2, 4), Meter(3, 4), Meter(4, 4), Meter(3, 8), Meter(6, 8))
TICKS_PER_FRAME = 4  # Beats are placed to 10 ms, and MERT2's frames last 40.
REST = PITCHES  # The class after the last pitch.

PULSES = ("beat", "downbeat")
CLASSES = {"meter": METERS, "key": KEYS, "chord": CHORDS, "structure": STRUCTURES}


@dataclass(frozen=True)
class ProberConfig:
    backbone_config: MERT2Config = field(default_factory=MERT2Config)
    hidden_size: int = 512
    melody_layers: int = 4
    window_seconds: float = 300.0

    def __post_init__(self) -> None:
        for name, value in self._sizes().items():
            if not (isinstance(value, int | float) and value >= 1):
                raise ValueError(f"{name} must be at least 1, not {value!r}")

    @property
    def frame_rate(self) -> float:
        return self.backbone_config.frame_rate

    @property
    def window_frames(self) -> int:
        return round(self.window_seconds * self.frame_rate)

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        sizes: dict[str, Any] = {name: settings[name] for name in cls()._sizes()}
        return cls(MERT2Config.from_dict(settings["backbone_config"]), **sizes)

    def to_dict(self) -> dict[str, Any]:
        return {"backbone_config": self.backbone_config.to_dict(), **self._sizes()}

    def _sizes(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("hidden_size", "melody_layers", "window_seconds")}
