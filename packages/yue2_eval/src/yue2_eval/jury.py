"""Choosing among a generator's candidates with whichever of the paper's judges are at hand (appendix A.3)."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from yue2_base import InputError
from yue2_eval import agreement, judges, selection, transcribers
from yue2_eval.heard import Heard
from yue2_eval.judges import AGREEMENT
from yue2_eval.pretrained import fetch
from yue2_eval.songs import Song
from yue2_score import Score, ScoreError

# In the order in which they decide. The paper has no agreement here; it is SheetSage2's, of melody and chords.
METRICS = {"songbench": "songbench_musicality", "q3o": "q3o", AGREEMENT: AGREEMENT, "lyrics": "per"}


class Jury:
    """`names` are judges, each as NAME or NAME=MODEL. They are fetched at once, and loaded by `scores`."""

    def __init__(
        self, names: Sequence[str], transcriber: str, device: str = "auto", local_files_only: bool = False
    ) -> None:
        self.models, self.local_files_only = judges.parse(names), local_files_only
        self.transcriber, self.device = self.models.get(AGREEMENT) or transcriber, device
        for name, model in self.models.items():
            if name not in METRICS:
                raise InputError(f"there is no judge {name!r} for choosing; take {', '.join(METRICS)}")
            if name == AGREEMENT:
                transcribers.check(self.transcriber)
                continue
            kind = judges.require(name, model)
            source = model or kind.default_model
            if source and name != "songbench":  # That one is a file.
                self.models[name] = str(fetch(source, local_files_only))
        self._transcriber = partial(transcribers.named, self.transcriber, local_files_only=local_files_only)
        if AGREEMENT in self.models:
            self._transcriber("cpu")  # Only loading it shows that its parent is at hand too.

    @property
    def metrics(self) -> list[str]:
        return [metric for name, metric in METRICS.items() if name in self.models]

    def scores(self, candidates: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Of candidates that each have `audio`, a path, and `style`, `lyrics` and `abc`."""
        songs = [Song(str(number), **fields) for number, fields in enumerate(candidates)]
        transcriber = cache(lambda: self._transcriber(self.device))
        found: list[dict[str, Any]] = [{} for _ in songs]
        for name, model in self.models.items():
            if name == AGREEMENT:
                values = [{AGREEMENT: _agreement(song, transcriber()(Path(song.audio or "")))} for song in songs]
            else:
                judge = judges.load(name, model, self.device, lambda path: transcriber()(path), self.local_files_only)
                values = [*map(judge, songs)]
            found = [before | new for before, new in zip(found, values, strict=True)]
        return found

    def choose(self, scores: Sequence[dict[str, Any]]) -> int:
        return selection.best_of(scores, self.metrics)


def _agreement(song: Song, heard: Heard) -> float:
    """A score that cannot be read agrees with nothing."""
    try:
        measures = agreement.evaluate(Score.from_abc(song.abc or ""), heard)
    except ScoreError:
        return 0.0
    return fmean([value for name in ("melody", "chords") if (value := measures[name]) is not None] or [0.0])
