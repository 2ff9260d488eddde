"""How a command takes a score."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yue2_score import files
from yue2_score.score import Score


@dataclass
class ScoreFile:
    """The argument and options of a verb that reads one score, for `yue2_base.commands.spread`."""

    path: Annotated[Path, Argument(metavar="SCORE", help="An ABC, MIDI or MusicXML file.")]
    tune: Annotated[str | None, Option(help="The tune of an ABC collection: its position from 1, or its title.")] = None
    melody: Annotated[str | None, Option(help="The voice, part or track: its position from 1, or its name.")] = None

    def load(self, report: bool = True) -> Score:
        """With `report`, stderr is told what was chosen, changed or dropped."""
        score = files.load(self.path, tune=self.tune, melody=self.melody)
        for line in score.report if report else ():
            print(f"note: {line}", file=sys.stderr)
        return score
