"""SheetSage2: a recording in, a lead sheet out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sheetsage2.config import RELEASED, SheetSage2Config
from sheetsage2.vocabulary import DEFAULT_PROMPTS

if TYPE_CHECKING:
    from sheetsage2.labels import Labels
    from sheetsage2.model import SheetSage2
    from sheetsage2.prober.model import Prober
    from sheetsage2.transcription import Transcription

__version__ = "0.1.0"
__all__ = ["DEFAULT_PROMPTS", "RELEASED", "Labels", "Prober", "SheetSage2", "SheetSage2Config", "Transcription"]
_MODULES = {"Labels": "labels", "Prober": "prober.model", "SheetSage2": "model", "Transcription": "transcription"}


def __getattr__(name: str) -> Any:
    """Import torch only when a name needs it, so that the command starts at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"sheetsage2.{_MODULES[name]}"), name)
