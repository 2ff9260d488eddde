"""What is annotated, and how its labels are spelled.

Times are in seconds. By task, an annotation is:

- beat, downbeat: an array of times;
- key: a name such as "F# minor";
- chord, structure: `Segments`, with Harte's labels or the names of sections;
- vocal, melody (the voice and the instruments): an array (notes, 2) of onset and MIDI pitch, which may be fractional.
"""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Task = Literal["beat", "downbeat", "key", "chord", "structure", "vocal", "melody"]

# The seven classes of Wang, Hung and Smith (ICASSP 2022). The first pattern found in a name decides.
SECTION_CLASSES = {
    "silence|^end$": "silence",
    "pre.?chorus": "verse",
    "chorus|refrain|theme|stutter": "chorus",
    "verse|rap|section|slow|build|dialog": "verse",
    "intro|fade.?in|opening": "intro",
    "bridge|trans": "bridge",
    "out|coda|ending": "outro",
    "": "inst",
}


class Segments(NamedTuple):
    """In order of time. As in mir_eval, a label also covers a gap that follows it."""

    intervals: Floats  # (segments, 2): start and end
    labels: Sequence[str]

    def at(self, times: Floats, outside: str) -> list[str]:
        indices = np.searchsorted(self.intervals[:, 0], times, side="right") - 1
        inside = (indices >= 0) & (times < self.intervals.max(initial=-np.inf))
        return [self.labels[index] if is_in else outside for index, is_in in zip(indices, inside, strict=True)]

    def boundaries(self, start: float, end: float) -> Floats:
        """Those between `start` and `end`, and these two."""
        return np.unique(np.append(self.intervals.clip(start, end), [start, end]))


def section_class(name: str) -> str:
    return next(each for pattern, each in SECTION_CLASSES.items() if re.search(pattern, name.casefold()))
