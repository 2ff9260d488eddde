"""PER and CER over a data set and across ranks, for torchmetrics."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics import Metric

from yue2_eval.lyrics import UNITS, errors


class LyricErrorRate(Metric):
    """The micro average: all edits over all reference tokens. As in torchmetrics, the estimate comes first."""

    higher_is_better, is_differentiable, full_state_update = False, False, False
    edits: Tensor
    tokens: Tensor

    def __init__(self, unit: Literal["per", "cer"] = "per", **options: Any) -> None:
        super().__init__(**options)
        self.tokenize = UNITS[unit]
        self.add_state("edits", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("tokens", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, transcripts: str | Sequence[str], lyrics: str | Sequence[str]) -> None:
        batches = ([texts] if isinstance(texts, str) else texts for texts in (lyrics, transcripts))
        for reference, estimate in zip(*batches, strict=True):
            found = errors(self.tokenize(reference), self.tokenize(estimate))
            self.edits += found.edits
            self.tokens += found.tokens

    def compute(self) -> Tensor:
        return self.edits / self.tokens
