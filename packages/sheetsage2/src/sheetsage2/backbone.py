"""What the transcriber and the Prober share: MERT2 is part of each, and is saved in its own released layout."""

from collections.abc import Callable

from torch import Tensor

from mert2 import MERT2
from sheetsage2.adapter import ENCODER
from yue2_base.checkpoints import Pretrained


class OnMERT2(Pretrained):
    encoder: MERT2

    def released_state(self) -> dict[str, Tensor]:
        own = {name: tensor for name, tensor in self.state_dict().items() if not name.startswith(ENCODER)}
        return own | {ENCODER + name: tensor for name, tensor in self.encoder.released_state().items()}

    def from_released(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        if not name.startswith(ENCODER):
            return read(name)
        return self.encoder.from_released(name.removeprefix(ENCODER), lambda own: read(ENCODER + own))
