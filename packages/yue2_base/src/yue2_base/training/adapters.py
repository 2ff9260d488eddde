"""Low-rank adapters: a frozen weight W acts as W + (alpha / rank) · B A."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from yue2_base import InputError

BASE, DOWN, UP = ".base_layer", ".lora_A.default.weight", ".lora_B.default.weight"  # peft's names


@dataclass
class Adapters:
    """Low-rank adapters.

    Args:
        rank: Of each update.
        alpha: The update is scaled by alpha / rank.
    """

    rank: int = 32
    alpha: float = 32.0

    def __post_init__(self) -> None:
        if self.rank < 1 or self.alpha <= 0:
            raise InputError("an adapter's rank and alpha must be positive")

    def add(self, network: nn.Module, pattern: str) -> None:
        """Freeze the network, and adapt the linear layers whose whole names match. Adapters stay in float32."""
        from peft import LoraConfig, inject_adapter_in_model

        config = LoraConfig(r=self.rank, lora_alpha=self.alpha, target_modules=pattern)  # type: ignore[arg-type]
        inject_adapter_in_model(config, network)
        for weight in network.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()

    def factors(self, state: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        """Each adapted layer's (rank, in) A and (out, rank) B."""
        layers = [name.removesuffix(DOWN) for name in state if name.endswith(DOWN)]
        return {layer: (state[layer + DOWN], state[layer + UP]) for layer in layers}

    def merged(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """The state of the network without adapters that computes the same."""
        plain = {name.replace(BASE, ""): tensor for name, tensor in state.items() if not name.endswith((DOWN, UP))}
        for layer, (down, up) in self.factors(state).items():
            weight = plain[f"{layer}.weight"]
            plain[f"{layer}.weight"] = torch.addmm(weight.float(), up, down, alpha=self.alpha / self.rank).to(weight)
        return plain
