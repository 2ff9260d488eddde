"""Each kind of probe: its targets, its loss and its measures. The first measure selects on validation."""

from abc import ABC, abstractmethod
from pathlib import Path
from statistics import fmean
from typing import ClassVar

import mir_eval
import torch
import torch.nn.functional as F
from scipy.signal import find_peaks
from torch import Tensor
from torchmetrics.functional import r2_score
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

from mert2.probes.data import named_file
from mert2.probes.labels import KEYS, read_beats, read_key, read_tags
from yue2_base import InputError
from yue2_base.tables import Row


class Task(ABC):
    """`outputs` are a probe's (steps, size) for each clip. A clip has one step, unless the task has a `step_rate`."""

    excerpt_seconds: ClassVar[float] = 30
    step_rate: ClassVar[int | None] = None
    size: int
    targets: list[Tensor]  # One for each row.

    @abstractmethod
    def __init__(self, rows: list[Row], columns: list[str], folder: Path) -> None: ...

    @abstractmethod
    def loss(self, outputs: list[Tensor], targets: list[Tensor]) -> Tensor: ...

    @abstractmethod
    def measure(self, outputs: list[Tensor], targets: list[Tensor]) -> dict[str, float]: ...

    def check(self, targets: list[Tensor], split: str) -> None:
        """Refuse a split in which there is nothing to learn or to measure."""
        if len(targets) < 2:
            raise InputError(f"too few recordings: the {split} split has {len(targets)}, and needs at least 2")
        if not self.step_rate and all(target.equal(targets[0]) for target in targets):
            raise InputError(f"all recordings of the {split} split have the same label")

    def calibrate(self, train: list[Tensor]) -> None:  # noqa: B027
        """Take from the training targets whatever the loss needs to know."""

    def strata(self) -> list[int]:
        return [0] * len(self.targets)


class Classes(Task):
    def __init__(self, rows: list[Row], columns: list[str], folder: Path) -> None:
        labels = [row.text(columns[0]).strip().casefold() for row in rows]
        numbers = {name: number for number, name in enumerate(sorted(set(labels)))}
        self.size, self.targets = len(numbers), [torch.tensor(numbers[label]) for label in labels]

    def loss(self, outputs: list[Tensor], targets: list[Tensor]) -> Tensor:
        return F.cross_entropy(torch.cat(outputs), torch.stack(targets).to(outputs[0].device))

    def measure(self, outputs: list[Tensor], targets: list[Tensor]) -> dict[str, float]:
        return {"accuracy": float((torch.cat(outputs).argmax(1) == torch.stack(targets)).double().mean())}

    def strata(self) -> list[int]:
        return [int(target) for target in self.targets]


class Key(Classes):
    def __init__(self, rows: list[Row], columns: list[str], folder: Path) -> None:
        self.size, self.targets = len(KEYS), [torch.tensor(read_key(row, columns[0])) for row in rows]

    def measure(self, outputs: list[Tensor], targets: list[Tensor]) -> dict[str, float]:
        pairs = zip(targets, torch.cat(outputs).argmax(1), strict=True)
        score = fmean(mir_eval.key.weighted_score(KEYS[reference], KEYS[estimate]) for reference, estimate in pairs)
        return {"weighted_score": score} | super().measure(outputs, targets)


class Tags(Task):
    def __init__(self, rows: list[Row], columns: list[str], folder: Path) -> None:
        tagged = read_tags(rows, columns)
        names = sorted(set().union(*tagged))
        self.size, self.targets = len(names), [torch.tensor([name in tags for name in names]) for tags in tagged]

    def loss(self, outputs: list[Tensor], targets: list[Tensor]) -> Tensor:
        return F.binary_cross_entropy_with_logits(torch.cat(outputs), torch.stack(targets).to(outputs[0]))

    def measure(self, outputs: list[Tensor], targets: list[Tensor]) -> dict[str, float]:
        """Macro means. A tag that all the clips have, or none, cannot be ranked and is left out."""
        columns = zip(torch.cat(outputs).double().sigmoid().T, torch.stack(targets).long().T, strict=True)
        tags = [(scores, truth) for scores, truth in columns if truth.any() and not truth.all()]
        return {
            "auroc": fmean(float(binary_auroc(*tag)) for tag in tags),
            "average_precision": fmean(float(binary_average_precision(*tag)) for tag in tags),
        }


class Values(Task):
    def __init__(self, rows: list[Row], columns: list[str], folder: Path) -> None:
        values = torch.tensor([[row.number(column) for column in columns] for row in rows], dtype=torch.float64)
        self.names, self.size, self.targets = columns, len(columns), list(values)

    def calibrate(self, train: list[Tensor]) -> None:
        """The probe works in standard units, in which every column weighs alike."""
        self.deviation, self.mean = torch.std_mean(torch.stack(train), dim=0)

    def loss(self, outputs: list[Tensor], targets: list[Tensor]) -> Tensor:
        return F.mse_loss(torch.cat(outputs), self._standard(targets).to(outputs[0]))

    def measure(self, outputs: list[Tensor], targets: list[Tensor]) -> dict[str, float]:
        each = r2_score(torch.cat(outputs), self._standard(targets), multioutput="raw_values").reshape(-1).tolist()
        return {"r2": fmean(each)} | {f"r2_{name}": value for name, value in zip(self.names, each, strict=True)}

    def check(self, targets: list[Tensor], split: str) -> None:
        super().check(targets, split)
        for name, values in zip(self.names, torch.stack(targets).T, strict=True):
            if values.min() == values.max():
                raise InputError(f"all recordings of the {split} split have the same {name}")

    def _standard(self, targets: list[Tensor]) -> Tensor:
        return ((torch.stack(targets) - self.mean) / self.deviation).float()


class Beats(Task):
    """A clip's target is the seconds of its beats."""

    excerpt_seconds = 10
    step_rate: ClassVar[int] = 100
    size = 1
    TOLERANCE_SECONDS, NEIGHBOUR_STEPS, SHORTEST_BEAT_STEPS, BEAT_WEIGHT = 0.07, 2, 20, 4.0

    def __init__(self, rows: list[Row], columns: list[str], folder: Path) -> None:
        self.targets = [torch.from_numpy(read_beats(named_file(folder, row, columns[0]))) for row in rows]

    def loss(self, outputs: list[Tensor], targets: list[Tensor]) -> Tensor:
        logits = torch.cat(outputs)[:, 0]
        near = torch.cat([self._near(beats, len(output)) for output, beats in zip(outputs, targets, strict=True)])
        weight = logits.new_tensor(self.BEAT_WEIGHT)
        return F.binary_cross_entropy_with_logits(logits, near.to(logits), pos_weight=weight)

    def measure(self, outputs: list[Tensor], targets: list[Tensor]) -> dict[str, float]:
        return {"beat_f1": fmean(map(self._f1, outputs, targets))}

    def _near(self, beats: Tensor, steps: int) -> Tensor:
        around = (beats[:, None] * self.step_rate).round() + torch.arange(
            -self.NEIGHBOUR_STEPS, self.NEIGHBOUR_STEPS + 1
        )
        return torch.isin(torch.arange(steps), around.long())

    def _f1(self, output: Tensor, beats: Tensor) -> float:
        peaks, _ = find_peaks(output[:, 0].numpy(), height=0, distance=self.SHORTEST_BEAT_STEPS)
        heard = beats[beats <= len(output) / self.step_rate].numpy()  # The file may describe a longer recording.
        if not len(peaks) or not len(heard):
            return 0.0
        return float(mir_eval.beat.f_measure(heard, peaks / self.step_rate, self.TOLERANCE_SECONDS))


TASKS: dict[str, type[Task]] = {"classes": Classes, "tags": Tags, "values": Values, "key": Key, "beats": Beats}
