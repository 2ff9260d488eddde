"""In training each convolution learns a length and a direction apart. The network itself is unchanged."""

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from oobleck_vae.config import OobleckConfig
from oobleck_vae.vae import OobleckVAE
from yue2_base.training.task import State, rebuilt

LENGTH, DIRECTION = "parametrizations.weight.original0", "parametrizations.weight.original1"


def normalised(vae: OobleckVAE) -> OobleckVAE:
    """The same network, changed in place, with the same output."""
    for layer in list(vae.modules()):
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.weight.data = layer.weight.data.clone(memory_format=torch.contiguous_format)  # As FSDP requires.
            weight_norm(layer)
            # A filter of zeros has no direction, and would give NaN.
            layer.get_parameter(DIRECTION).data.masked_fill_(layer.get_parameter(LENGTH) == 0, 1)
    return vae


def folded(config: OobleckConfig, state: State) -> OobleckVAE:
    """A plain network from the state of a normalised one."""

    def weight(layer: str) -> Tensor:
        direction = state[layer + DIRECTION]
        return direction * (state[layer + LENGTH] / torch.linalg.vector_norm(direction, dim=(1, 2, 3), keepdim=True))

    layers = [name.removesuffix(LENGTH) for name in state if name.endswith(LENGTH)]
    others = {name: tensor for name, tensor in state.items() if not name.endswith((LENGTH, DIRECTION))}
    return rebuilt(OobleckVAE, config, others | {f"{layer}weight": weight(layer) for layer in layers})
