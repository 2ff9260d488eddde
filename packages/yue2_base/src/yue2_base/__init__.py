"""Plumbing shared by the YuE2 packages. Import the module that you need: only some of them load torch or av."""

__version__ = "0.1.0"
NANO = "nano"  # The name of the small checkpoint that each model's package ships.


class InputError(ValueError):
    """A mistake that the user can mend. The message is one line and names the cause."""
