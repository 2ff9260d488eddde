"""The measurements of the YuE2 paper, for any system's songs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from yue2_eval.heard import Heard
    from yue2_eval.jury import Jury
    from yue2_eval.recogniser import Recogniser

__version__ = "0.1.0"
__all__ = ["Heard", "Jury", "Recogniser"]


def __getattr__(name: str) -> Any:
    """Import torch only when a name needs it, so that the command starts at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"yue2_eval.{name.lower()}"), name)
