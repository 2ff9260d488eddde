"""Loading AllMusicCaps' fine-tuned text encoder with the current sentence-transformers.

The checkpoints store its tensors under `auto_model`, a submodule that sentence-transformers has renamed to `model`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

CHECKPOINT_PREFIX = "model.0.auto_model."
MODULE_PREFIX = "model.0.model."


@contextmanager
def map_text_encoder_keys() -> Iterator[None]:
    """Make each `text_encoder` submodule created in this context use the checkpoints' keys in its state dict.

    amclap's `get_model` builds the network and loads it in one call, so the hooks are added during construction.
    """
    with register_module_module_registration_hook(_add_key_hooks):
        yield


def _add_key_hooks(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if name == "text_encoder" and module is not None:
        module.register_state_dict_post_hook(_rename_saved_keys)
        module.register_load_state_dict_pre_hook(_rename_loaded_keys)


def _rename_saved_keys(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    _replace_prefix(state_dict, prefix + MODULE_PREFIX, prefix + CHECKPOINT_PREFIX)


def _rename_loaded_keys(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    _replace_prefix(state_dict, prefix + CHECKPOINT_PREFIX, prefix + MODULE_PREFIX)
    # amclap catches the RuntimeError of a strict load, and would keep the initial value of a missing parameter.
    # A checkpoint with a frozen text encoder has no keys under `prefix`.
    missing_keys = [key for key, _ in module.named_parameters(prefix.removesuffix(".")) if key not in state_dict]
    if missing_keys and any(key.startswith(prefix) for key in state_dict):
        raise ValueError(f"the checkpoint lacks {len(missing_keys)} text encoder tensors, such as {missing_keys[0]}")


def _replace_prefix(state_dict: dict[str, Tensor], old_prefix: str, new_prefix: str) -> None:
    for key in [key for key in state_dict if key.startswith(old_prefix)]:
        state_dict[new_prefix + key.removeprefix(old_prefix)] = state_dict.pop(key)
