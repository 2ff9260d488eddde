import torch
from torch import nn

from yue2_base.checkpoints import write_tensors
from yue2_base.training.feed import Examples
from yue2_base.training.shards import Shards
from yue2_base.training.task import Optimisation, Sound, Task


class Points(Examples):
    def make(self, song, random):
        return song.read("points", int(random.integers(song.length("points"))))

    def collate(self, examples):
        return torch.cat(examples)


class Line(Task):
    def __init__(self, songs: Shards, optimisation: Optimisation, start: str | None = None, dropout: float = 0.0):
        super().__init__(optimisation)
        self.layers = nn.Sequential(nn.Linear(songs.settings["inputs"], 8), nn.Dropout(dropout), nn.Linear(8, 1))

    def examples(self, songs):
        return Points(songs.require("points", "prepare some"))

    def blocks(self):
        return self.layers[::2]

    def forward(self, points):
        errors = self.layers(points[:, :-1])[:, 0] - points[:, -1]
        return {"loss": self.mean(errors.square().sum(), len(points))}

    def export(self, state, folder, final):
        write_tensors(folder / "model.safetensors", state, {})

    def samples(self, folder, songs):
        return {"sound": Sound(torch.zeros(2, 80), 8000), "words": songs[0].name, "picture": torch.eye(4)}
