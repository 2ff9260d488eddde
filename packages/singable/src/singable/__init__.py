"""Lyrics that fit a melody: check them, or write them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from singable.defaults import default_model
from singable.fit import Fit, LineFit, check
from singable.melody import Phrase, phrases

if TYPE_CHECKING:
    from singable.lyricist import Lyricist

__version__ = "0.1.0"
__all__ = ["Fit", "LineFit", "Lyricist", "Phrase", "check", "default_model", "phrases"]


def __getattr__(name: str) -> Any:
    """Import the writing code only when it is wanted, so that `check` starts at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("singable.lyricist"), name)
