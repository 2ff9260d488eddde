"""Batches. A run reads one endless, seeded stream of examples, which the ranks take in turns.

Example n depends on the seed and on n alone. So two ranks see what one would with twice the batch, and a resumed
run needs only to know how far it was.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, default_collate

from yue2_base import InputError
from yue2_base.training.shards import Shards, Song

SEED_STRIDE = 1_000_000_007  # Odd, because torch's CPU generator takes only a seed's low 32 bits.
Random = np.random.Generator
Numbered = tuple[int, Any]


class Examples:
    """How a stage makes batches of songs. It goes to the loader's workers, so it holds no network."""

    def __init__(self, songs: Sequence[Song]) -> None:
        self.songs = songs

    def epoch(self, random: Random) -> Sequence[Any]:
        """What one pass over the data makes examples of, in order."""
        return [self.songs[index] for index in random.permutation(len(self.songs)).tolist()]

    def make(self, item: Any, random: Random) -> Any:
        """One example. Its crops, masks and noise all come from `random`."""
        raise NotImplementedError

    def collate(self, examples: list[Any]) -> Any:
        return default_collate(examples)


class Feed(LightningDataModule):
    """The data of a run.

    Args:
        folders: Prepared songs to train on.
        held_out: Prepared songs to measure on.
        batch_size: Examples for each rank in one forward pass.
        workers: Processes that make batches for each rank.
        seed: Of the order, crops and noise.
    """

    def __init__(
        self, folders: list[Path], held_out: Path | None = None, batch_size: int = 1, workers: int = 0, seed: int = 0
    ) -> None:
        super().__init__()
        if batch_size < 1 or workers < 0:
            raise InputError("data.batch_size must be at least 1, and data.workers at least 0")
        self.songs = Shards.open(*folders)
        self.held_out = Shards.open(held_out, like=folders[0]) if held_out else None
        self.examples: list[Examples] = []
        self.batch_size, self.workers, self.seed, self.seen = batch_size, workers, seed, 0

    def make_examples(self, make: Callable[[Shards], Examples]) -> None:
        self.examples = [make(songs) for songs in (self.songs, self.held_out) if songs]

    def train_dataloader(self) -> DataLoader[Any]:
        examples = self.examples[0]
        return self._loader(examples, _Turns(examples, self.seed, self.batch_size, *self._place(), self.seen))

    def val_dataloader(self) -> DataLoader[Any]:
        """The same examples each time: one pass, filled up so that all ranks have as many batches."""
        examples, (rank, ranks) = self.examples[1], self._place()
        batches = math.ceil(len(_epoch(examples, self.seed, 0)) / (ranks * self.batch_size))
        return self._loader(examples, list(islice(_Turns(examples, self.seed, self.batch_size, rank, ranks), batches)))

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self.trainer and self.trainer.training:
            rank, ranks = self._place()
            torch.manual_seed(self.seed * SEED_STRIDE + self.seen + rank)  # Dropout too resumes where it was.
            self.seen += ranks * self.batch_size
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"seen": self.seen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seen = state_dict["seen"]

    def _place(self) -> tuple[int, int]:
        assert self.trainer
        return self.trainer.global_rank, self.trainer.world_size

    def _loader(self, examples: Examples, turns: Any) -> DataLoader[Any]:
        batches = _Batches(examples, self.seed)
        # The default start method, forkserver, would run a training script again unless it has a main guard.
        start_method = "fork" if self.workers and sys.platform == "linux" else None
        return DataLoader(
            batches,
            batch_size=None,
            sampler=turns,
            num_workers=self.workers,
            collate_fn=_same,
            multiprocessing_context=start_method,
        )


@dataclass
class _Turns:
    """One rank's batches, from example `first` on."""

    examples: Examples
    seed: int
    size: int
    rank: int
    ranks: int
    first: int = 0

    def __iter__(self) -> Iterator[list[Numbered]]:
        items = (item for epoch in count() for item in _epoch(self.examples, self.seed, epoch))
        stream = islice(enumerate(items), self.first, None)
        while True:
            yield list(islice(stream, self.ranks * self.size))[self.rank * self.size :][: self.size]


class _Batches(Dataset[Any]):
    def __init__(self, examples: Examples, seed: int) -> None:
        self.examples, self.seed = examples, seed

    def __getitem__(self, turn: list[Numbered]) -> Any:
        made = [self.examples.make(item, np.random.default_rng([self.seed, 1, number])) for number, item in turn]
        return self.examples.collate(made)


def _epoch(examples: Examples, seed: int, number: int) -> Sequence[Any]:
    if not len(items := examples.epoch(np.random.default_rng([seed, 0, number]))):
        raise InputError("none of the prepared songs suits this stage")
    return items


def _same(batch: Any) -> Any:
    return batch
