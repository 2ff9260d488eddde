"""The probe itself, and its training on features that are in memory."""

from collections.abc import Callable
from copy import deepcopy
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mert2.probes.tasks import Task
from yue2_base import InputError

EPOCHS = 50  # The paper's. The others are MARBLE's, or ours.
HIDDEN, DROPOUT, PATIENCE = 512, 0.2, 5
BATCH_CLIPS, BATCH_FRAMES, FEWEST_BATCHES = 64, 4000, 8


class Example(NamedTuple):
    features: Tensor  # (frames, layers × width). A clip's mean is one frame.
    target: Tensor


class Probe(nn.Module):
    """One hidden layer. Several of the encoder's layers are first projected to the width of one."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, train: list[Example], width: int, outputs: int, steps_per_frame: int) -> None:
        super().__init__()
        mean = sum(example.features.float().mean(0) for example in train) / len(train)
        variance = sum((example.features - mean).square().mean(0) for example in train) / len(train)
        self.register_buffer("mean", torch.as_tensor(mean))
        self.register_buffer("deviation", torch.as_tensor(variance).sqrt() + 1e-5)
        self.projection = nn.Linear(len(self.mean), width) if len(self.mean) > width else nn.Identity()
        self.hidden, self.dropout, self.out = nn.Linear(width, HIDDEN), nn.Dropout(DROPOUT), nn.Linear(HIDDEN, outputs)
        self.steps_per_frame = steps_per_frame

    def forward(self, clips: list[Tensor]) -> list[Tensor]:
        """Each clip's (frames, features) → (steps, outputs)."""
        x = self.hidden(self.projection((torch.cat(clips).to(self.mean) - self.mean) / self.deviation))
        # So far all is linear, so interpolating now equals interpolating the features, for a quarter of the work.
        x, lengths = self.dropout(x), [len(clip) for clip in clips]
        if self.steps_per_frame > 1:
            x = torch.cat([interpolate(part, self.steps_per_frame) for part in x.split(lengths)])
        return list(self.out(x.relu_()).split([length * self.steps_per_frame for length in lengths]))


def interpolate(x: Tensor, steps: int) -> Tensor:
    """(frames, width) → (frames × steps, width), on straight lines from each frame to the next."""
    along = torch.arange(steps, device=x.device) / steps
    ends = torch.stack([x, torch.cat([x[1:], x[-1:]])], dim=1)
    return (torch.stack([1 - along, along], dim=1) @ ends).flatten(0, 1)


class Fitted(NamedTuple):
    probe: Probe
    epoch: int
    validation: dict[str, float]

    @property
    def score(self) -> float:
        return next(iter(self.validation.values()))


def fit(
    probe: Probe,
    task: Task,
    train: list[Example],
    validation: list[Example],
    learning_rate: float,
    on_epoch: Callable[[float], None],
) -> Fitted:
    """The probe as it was after the epoch with the best validation score."""
    task.calibrate([example.target for example in train])
    optimizer = torch.optim.Adam(probe.parameters(), learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=PATIENCE)
    best = Fitted(probe, 0, {"": -inf})
    size = max(1, min(_batch_size(train), len(train) // FEWEST_BATCHES))  # A small set would get too few steps.
    for epoch in range(1, EPOCHS + 1):
        probe.train()
        for batch in torch.randperm(len(train)).split(size):
            features, targets = map(list, zip(*(train[index] for index in batch.tolist()), strict=True))
            optimizer.zero_grad()
            task.loss(probe(features), targets).backward()
            optimizer.step()
        latest = Fitted(probe, epoch, evaluate(probe, task, validation))
        schedule.step(latest.score)
        if latest.score > best.score:
            best = latest._replace(probe=deepcopy(probe))
        on_epoch(1)
    return best


@torch.no_grad()
def evaluate(probe: Probe, task: Task, examples: list[Example]) -> dict[str, float]:
    probe.eval()
    size, (features, targets) = _batch_size(examples), map(list, zip(*examples, strict=True))
    batches = (features[start : start + size] for start in range(0, len(features), size))
    outputs = [output.cpu() for batch in batches for output in probe(batch)]
    if not torch.cat(outputs).isfinite().all():
        raise InputError("the probe diverged; lower --learning-rate")
    return task.measure(outputs, targets)


def _batch_size(examples: list[Example]) -> int:
    frames = sum(len(example.features) for example in examples)
    return max(1, min(BATCH_CLIPS, BATCH_FRAMES * len(examples) // frames))
