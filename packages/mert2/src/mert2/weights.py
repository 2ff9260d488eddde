"""The released names and shapes of the network's tensors."""

import re

from torch import Tensor

# Applied in order, each to the result of the last.
RELEASED_NAMES = {
    r"^log_mel\.window": "feature_extractor.spectrogram.window",
    r"^log_mel\.filters": "feature_extractor.mel_scale.fb",
    r"^log_mel\.": "feature_extractor.mel_",
    r"^subsampler\.halvings\.(\d)\.norm": r"subsampling_module.\1.resampling_layer.0",
    r"^subsampler\.halvings\.(\d)\.pairs": r"subsampling_module.\1.resampling_layer.2",
    r"^subsampler\.stages\.(\d)": r"subsampling_module.\1.convnext_layers",
    r"\.conv_layer_norm": ".conv_module.layer_norm",
    r"\.conv\.gated": ".conv_module.conv_block.1",
    r"\.conv\.depthwise": ".conv_module.conv_block.3",
    r"\.conv\.norm": ".conv_module.conv_block.4.1",
    r"\.conv\.out": ".conv_module.conv_block.6",
    r"\.depthwise\.": ".depthwise_block.1.",
    r"\.norm\.": ".pointwise_block.0.",
    r"\.up\.": ".pointwise_block.1.",
    r"\.response_norm\.": ".pointwise_block.3.",
    r"\.down\.": ".pointwise_block.4.",
}
# Linear layers that are released as convolutions, and their kernel sizes.
KERNELS = {"pairs.weight": 2, "gated.weight": 1, "out.weight": 1}


def released_name(name: str) -> str:
    for pattern, replacement in RELEASED_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def to_released(name: str, tensor: Tensor) -> Tensor:
    kernel = _kernel(name)
    return tensor.view(len(tensor), -1, kernel) if kernel else tensor


def from_released(name: str, tensor: Tensor) -> Tensor:
    return tensor.flatten(1) if _kernel(name) else tensor


def _kernel(name: str) -> int | None:
    return next((kernel for ending, kernel in KERNELS.items() if name.endswith(f".{ending}")), None)
