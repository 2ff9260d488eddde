"""YuE2's lead sheets: read, write, edit, compare and show."""

import lazy_loader

__version__ = "0.1.0"
# The public names are in __init__.pyi. Each is imported when first used, so that the command starts at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
