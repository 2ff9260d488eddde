"""Multi-view target synthesis (§3.1 and B.1 of the paper): one set of codes from which every teacher is rebuilt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mert2.config import FlatConfig
from mert2.training.statistics import Standardize
from yue2_base.checkpoints import Pretrained
from yue2_base.layers import LayerNorm, Linear

BLOCK_FRAMES = 1024  # At a time, for the distances to a codebook.


@dataclass(frozen=True)
class TargetConfig(FlatConfig):
    """The default sizes are the paper's. `teachers` are named as for `load_teacher`, and `widths` are theirs."""

    teachers: Sequence[str]
    widths: Sequence[int]
    intermediate_size: int = 2048
    hidden_size: int = 1024
    levels: int = 4
    codebook_size: int = 16_384


class Synthesis(NamedTuple):
    codes: Tensor  # (…, levels)
    residuals: Tensor  # (…, levels + 1, hidden): the fused state, then what each level leaves of it.


class ResidualQuantizer(nn.Module):
    """Each level takes its nearest entry from what the levels before it have left. Always in float32."""

    codebooks: Tensor

    def __init__(self, config: TargetConfig) -> None:
        super().__init__()
        self.register_buffer("codebooks", torch.zeros(config.levels, config.codebook_size, config.hidden_size))

    def forward(self, x: Tensor) -> Synthesis:
        codes, residuals = [], [x.float()]
        with torch.autocast(x.device.type, enabled=False):
            for codebook in self.codebooks:
                blocks, norms = residuals[-1].detach().flatten(0, -2).split(BLOCK_FRAMES), codebook.square().sum(-1)
                nearest = [torch.addmm(norms, block, codebook.T, alpha=-2).argmin(-1) for block in blocks]
                codes.append(torch.cat(nearest).view(x.shape[:-1]))
                residuals.append(residuals[-1] - codebook[codes[-1]])
        return Synthesis(torch.stack(codes, -1), torch.stack(residuals, -2))


class TargetSynthesizer(Pretrained, library_name="mert2"):
    """The teachers' features → a fused state → its codes → the features again."""

    model_type = "mert2_targets"
    config_class = TargetConfig
    config: TargetConfig

    def __init__(self, config: TargetConfig) -> None:
        super().__init__()
        self.config = config
        inner, hidden = config.intermediate_size, config.hidden_size
        self.standardize = Standardize(sum(config.widths))
        self.fusion = nn.Sequential(*_two_layers(sum(config.widths), inner, hidden), LayerNorm(hidden))
        self.quantizer = ResidualQuantizer(config)
        self.decoders = nn.ModuleList(_two_layers(hidden, inner, width) for width in config.widths)

    def forward(self, views: Tensor) -> Synthesis:
        """views: (…, sum of widths), the features of `config.teachers` side by side."""
        return self.quantizer(self.fusion(self.standardize(views)))

    def rebuild(self, synthesis: Synthesis) -> Tensor:
        """The standardized views from the quantized state alone. Gradients pass on to the fused state."""
        quantized = synthesis.residuals[..., 0, :] - synthesis.residuals[..., -1, :].detach()
        return torch.cat([decoder(quantized) for decoder in self.decoders], dim=-1).float()


def _two_layers(inputs: int, inner: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(Linear(inputs, inner), nn.GELU(), Linear(inner, outputs))
