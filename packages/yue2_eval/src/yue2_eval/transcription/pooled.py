"""The transcription scores for torchmetrics, to validate a transcriber while it trains."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from yue2_eval.transcription.annotations import Task
from yue2_eval.transcription.metrics import NAMES, evaluate


class TranscriptionScores(Metric):
    """A task's scores over all tracks and ranks, as `pool` gives them. Each update takes one track."""

    higher_is_better = True
    full_state_update = False
    sums: Tensor  # (scores, 2): score × weight, and weight

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(**options)
        self.task: Task = task
        self.add_state("sums", torch.zeros(len(NAMES[task]), 2), dist_reduce_fx="sum")

    def update(self, reference: Any, estimate: Any | None) -> None:
        reference, estimate = (np.array(x.tolist()) if isinstance(x, Tensor) else x for x in (reference, estimate))
        scores = evaluate(self.task, reference, estimate).values()
        self.sums += self.sums.new_tensor([(score * weight, weight) for score, weight in scores])

    def compute(self) -> dict[str, Tensor]:
        return dict(zip(NAMES[self.task], self.sums[:, 0] / self.sums[:, 1], strict=True))
