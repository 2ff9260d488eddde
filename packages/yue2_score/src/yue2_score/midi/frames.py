"""What sounds in each of a series of time spans."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from yue2_score.midi.file import Played

EARLY = 1 / 8  # Quarter notes. A note played this early belongs to the next span.
SHORTEST, LONGEST = 0.5, 16  # Quarter notes for which a note is heard: it rings on, and it dies away.
SILENT = 128

Floats = NDArray[np.float64]


def frames(notes: Sequence[Played], edges: Floats) -> tuple[Floats, NDArray[np.int64]]:
    """For how long each pitch class sounds between the edges, (spans, 12), and the lowest pitch there or SILENT."""
    times = edges.tolist()
    chroma, bass = np.zeros((len(times) - 1, 12)), np.full(len(times) - 1, SILENT)
    for onset, end, pitch in notes:
        first = max(bisect_right(times, onset + EARLY) - 1, 0)
        last = max(bisect_right(times, min(end, onset + LONGEST) - 2 * EARLY) - 1, first)
        for span in range(first, min(last + 1, len(bass))):
            heard = min(end, times[span + 1]) - max(onset, times[span])
            chroma[span, pitch % 12] += max(heard, SHORTEST) if span == first else heard
            bass[span] = min(bass[span], pitch)
    return chroma, bass
