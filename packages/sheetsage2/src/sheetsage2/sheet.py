"""Whether a recording has a lead sheet at all, and the steps to it."""

from collections.abc import Sequence
from dataclasses import dataclass

from sheetsage2.annotations import Annotations
from sheetsage2.beats import mended
from sheetsage2.grid import Bar, Grid
from sheetsage2.notation import notate, tidied
from sheetsage2.notices import Notices
from sheetsage2.vocabulary import TASKS
from yue2_score import Score, ScoreError

LONGEST_COUNT_IN = 3.0  # Seconds. Beats that go on for longer without a note or chord are the model's invention.


@dataclass(frozen=True)
class Sheet:
    """A score and its bars, or the reason that there is none."""

    source: Annotations | None  # Tidied, which takes two beats.
    score: Score | None = None
    bars: Sequence[Bar] = ()
    error: str | None = None

    @staticmethod
    def from_annotations(
        heard: Annotations, prompts: Sequence[str], melody_only: bool, warnings: Notices, diagnostics: Notices
    ) -> Sheet:
        source = tidied(heard, diagnostics) if len(heard.beats) > 1 else None
        asked = {TASKS[task] for task in prompts}
        # The model makes up beats, a key and sections even for silence, so only notes and chords prove music.
        empty = asked & {"melody", "chord"} and not heard.notes and not heard.harmony()
        if empty and (source is None or heard.duration > LONGEST_COUNT_IN):
            return Sheet(source, error="no notes or chords were heard: the recording is silent, or holds no music")
        if source is None:
            return Sheet(source, error="fewer than two beats were heard, so there are no bars to write")
        if "melody" in asked and not heard.notes:
            warnings.add("no melody was heard; both voices of the score rest")
        grid = Grid(mended(source.beats, warnings))
        for bar in grid.bars:
            if bar.heard != bar.written:
                diagnostics.add(f"padded a bar of {bar.heard} with a rest to {bar.written}", bar.start)
        try:
            return Sheet(source, notate(source, grid, melody_only, warnings), grid.bars)
        except ScoreError as error:  # It is longer than a score may be.
            return Sheet(source, error=str(error))
