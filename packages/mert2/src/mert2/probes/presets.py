"""Table 9 of the paper: each benchmark's best layer and learning rate, for each released encoder."""

from collections.abc import Sequence
from typing import NamedTuple

SEED = 1234  # The paper's.


class Setting(NamedTuple):
    layers: Sequence[int] | str
    learning_rate: float = 1e-3


# The task, then the settings by the encoder's `variant`.
PRESETS: dict[str, tuple[str, dict[str, Setting]]] = {
    "gtzan-genre": ("classes", {"30s": Setting([23], 5e-3), "fs": Setting([24], 5e-4)}),
    "gtzan-beat": ("beats", {"30s": Setting([21]), "fs": Setting([23])}),
    "giantsteps-key": ("key", {"30s": Setting([4]), "fs": Setting([23])}),
    "emomusic": ("values", {"30s": Setting("all", 5e-5), "fs": Setting([24], 5e-4)}),
    "mtt": ("tags", {"30s": Setting([22]), "fs": Setting([23])}),
    "mtg-instrument": ("tags", {"30s": Setting([14]), "fs": Setting([12])}),
    "mtg-mood": ("tags", {"30s": Setting([16]), "fs": Setting([13])}),
    "mtg-genre": ("tags", {"30s": Setting([19]), "fs": Setting([16])}),
    "mtg-top50": ("tags", {"30s": Setting([13]), "fs": Setting([22])}),
}
