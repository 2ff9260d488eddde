"""Table 4: the songs to request for each prompt's edits, and what their performances score."""

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from yue2_eval.agreement.controls import prompt_mean, whole_score
from yue2_eval.edits.interventions import KINDS, Edit, all_edits
from yue2_eval.edits.measures import evaluate
from yue2_eval.heard import Heard
from yue2_eval.results import Result, Table, Values
from yue2_eval.songs import Song, by_prompt
from yue2_score import Score, ScoreError

SEEDS, USUAL_SEED = 2, 831001
UNEDITED = "unedited"
METRICS = {
    "melody": "pitch accuracy",
    "harmony": "chord agreement",
    "rhythm": "relative onset accuracy",
    "key": "weighted key score",
    "tempo": "Acc2",
}


@dataclass(frozen=True)
class Take:
    """One performance: of an edit of the song's score or, as the control, of the score as it is."""

    song: Song
    score: Score
    edit: Edit | None
    number: int  # From 0. Takes with one number share their seed.

    @property
    def id(self) -> str:
        return self._id(self.edit.name if self.edit else UNEDITED)

    @property
    def control(self) -> str:
        return self._id(UNEDITED)

    def request(self) -> Values:
        """A line for `yue2 batch`."""
        song, seed = self.song, USUAL_SEED if self.song.seed is None else self.song.seed
        fields = {"id": self.id, "style": song.style, "lyrics": song.lyrics, "cot": song.cot.replace("off", "full")}
        return fields | {"seed": (seed + self.number) % 2**63, "abc": self.score.to_abc()}

    def was_followed_by(self, performance: Song) -> bool:
        """False if the performance is known to come from another score."""
        with suppress(ScoreError):
            return performance.abc is None or Score.from_abc(performance.abc) == Score.from_abc(self.score.to_abc())
        return False

    def _id(self, condition: str) -> str:
        """Songs can have any name, but a request only a plain one."""
        plain = "-".join(re.findall("[A-Za-z0-9_]+", self.song.id)).strip("_-")[:100] or "song"
        mark = "" if plain == self.song.id else "-" + hashlib.sha256(self.song.id.encode()).hexdigest()[:8]
        return f"{plain}{mark}.{condition}.{self.number + 1}"


def plan(songs: Sequence[Song], kinds: Collection[str] = KINDS) -> tuple[list[Take], dict[str, str]]:
    """The takes for the first score of each prompt, and by song id why a prompt has none."""
    takes, problems = [], {}
    for song in (min(candidates, key=lambda song: song.abc is None) for candidates in by_prompt(songs)):
        try:
            score = whole_score(song)
        except ScoreError as error:
            problems[song.id] = f"its score: {error}" if song.abc else "it has no score"
            continue
        edits = all_edits(score, kinds)
        for edit in [None, *edits] if edits else []:
            takes += [Take(song, edit.score if edit else score, edit, number) for number in range(SEEDS)]
    return takes, problems


def tables(takes: Sequence[Take], heard: Mapping[str, Heard]) -> Result:
    """`heard` has the transcriptions by take id. Seeds and strengths are averaged within a song, and then the songs."""
    rows = list(_rows(takes, heard))
    summary, adherence, preservation = {}, [], []
    for kind in KINDS:
        if not (planned := [take for take in takes if take.edit and take.edit.kind == kind]):
            continue
        own = [row for row in rows if row["kind"] == kind]
        extras = {"rhythm": ["coverage"], "tempo": ["acc1"]}.get(kind, [])
        means = {name: _percent(own, name) for name in ("attainment", UNEDITED, *extras)}
        kept = {name: _percent(own, name) for name in ("melody", "harmony")}
        counts = {"songs": len({row["prompt"] for row in own}), "recordings": len(own), "of": len(planned)}
        summary[kind] = means | kept | counts
        adherence.append({"edit": kind, "metric": METRICS[kind], **means, **counts})
        defined = {f"{name}_recordings": sum(row[name] is not None for row in own) for name in kept}
        preservation.append({"edit": kind, **kept, **defined})
    return Result(
        summary,
        [
            Table("Edit adherence", adherence, "From 0 to 100. Unedited is the control, judged by the edit's target."),
            Table("Content preservation", preservation, "From 0 to 100: agreement with what the edit left alone."),
            Table("Edits by recording", rows, "From 0 to 1."),
        ],
        {take.id: "it has no transcription" for take in takes if take.id not in heard},
    )


def _rows(takes: Sequence[Take], heard: Mapping[str, Heard]) -> Iterator[Values]:
    for take in takes:
        if take.edit and take.id in heard:
            control = evaluate(take.edit, heard[take.control])["attainment"] if take.control in heard else None
            names = {"id": take.id, "prompt": take.song.prompt or take.song.id, "kind": take.edit.kind}
            yield names | evaluate(take.edit, heard[take.id]) | {UNEDITED: control}


def _percent(rows: Sequence[Values], measure: str) -> float | None:
    mean = prompt_mean(rows, measure)
    return None if mean is None else 100 * mean
