"""MERT2: a music encoder that turns a recording into features at 25 Hz."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mert2.config import RELEASED, MERT2Config, TokenizerConfig
from mert2.folders import FolderRun, Item

if TYPE_CHECKING:
    from mert2.code_head import CodeHead
    from mert2.model import MERT2, Encoded
    from mert2.recording import Recording, Source
    from mert2.tokenizer import SemanticTokenizer, load_tokenizer

__version__ = "0.1.0"
__all__ = [
    "MERT2",
    "RELEASED",
    "CodeHead",
    "Encoded",
    "FolderRun",
    "Item",
    "MERT2Config",
    "Recording",
    "SemanticTokenizer",
    "Source",
    "TokenizerConfig",
    "load_tokenizer",
]
_MODULES = {
    "CodeHead": "code_head",
    "MERT2": "model",
    "Encoded": "model",
    "Recording": "recording",
    "Source": "recording",
    "SemanticTokenizer": "tokenizer",
    "load_tokenizer": "tokenizer",
}


def __getattr__(name: str) -> Any:
    """Import torch only when a name needs it, so that the command starts at once."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"mert2.{_MODULES[name]}"), name)
