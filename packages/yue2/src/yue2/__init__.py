"""The YuE2 song generator: style and lyrics → score → codes → latents → audio."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from yue2.config import RELEASED, YuE2Config
from yue2.directions import Directions, contradictions
from yue2.drafts import Draft
from yue2.listener import RECOGNISER
from yue2.protocol import FRAME_RATE, GenerationConfig, Sampling, SongRequest
from yue2.results import BatchError, SemanticResult, SongResult, SymbolicPlan

if TYPE_CHECKING:
    from yue2.covers import Original
    from yue2.model import YuE2Model
    from yue2.options import Setup
    from yue2.pipeline import YuE2Pipeline
    from yue2.worker import Work, Worker

__version__ = "0.1.0"
__all__ = [
    "FRAME_RATE",
    "RECOGNISER",
    "RELEASED",
    "BatchError",
    "Directions",
    "Draft",
    "GenerationConfig",
    "Original",
    "Sampling",
    "SemanticResult",
    "Setup",
    "SongRequest",
    "SongResult",
    "SymbolicPlan",
    "Work",
    "Worker",
    "YuE2Config",
    "YuE2Model",
    "YuE2Pipeline",
    "contradictions",
]
_MODULES = {
    "Original": "covers",
    "Setup": "options",
    "Work": "worker",
    "Worker": "worker",
    "YuE2Model": "model",
    "YuE2Pipeline": "pipeline",
}


def __getattr__(name: str) -> Any:
    """Import torch only when a name needs it, so that the command starts at once."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"yue2.{_MODULES[name]}"), name)
