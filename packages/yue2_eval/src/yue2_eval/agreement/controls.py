"""Tables 3 and 17: each score against its own recording, and against two that were not made from it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from yue2_eval.agreement import measures
from yue2_eval.agreement.content import Content
from yue2_eval.heard import Heard
from yue2_eval.results import Result, Table, Values
from yue2_eval.songs import Song, by_prompt
from yue2_score import Score, ScoreError

CONDITIONS = CORRESPONDING, MISMATCHED, WITHOUT_SCORE = "corresponding", "mismatched", "without_score"
TRANSPOSED = ("melody", "chords", "key_exact", "key_weighted", "form")
ASSIGNED = {"melody": measures.melody, "chords": measures.chords}


def tables(songs: Sequence[Song], heard: Mapping[str, Heard]) -> Result:
    """`heard` has the transcriptions by song id. Candidates are averaged within a prompt, and then the prompts."""
    recordings = {song.id: Content.of(heard[song.id]) for song in songs if song.id in heard}
    scores, problems = {}, {}
    for song in songs:
        try:
            if song.abc is not None:
                scores[song.id] = Content.of(whole_score(song))
            elif song.cot != "off":
                problems[song.id] = "it has no score"
        except ScoreError as error:
            problems[song.id] = f"its score: {error}"
        if song.id not in heard:
            problems.setdefault(song.id, "it has no transcription")
        elif song.id in scores and heard[song.id].beats is not None and heard[song.id].tempo is None:
            problems[song.id] = "no beats were heard, so it has no tempo error"

    transcribed = [song for song in songs if song.id in heard]
    rivals, note = _mismatched(transcribed)
    pairings = {CORRESPONDING: {song.id: song.id for song in transcribed}, MISMATCHED: rivals}
    pairings[WITHOUT_SCORE] = _without_score(transcribed)
    rows = [
        {"id": song.id, "prompt": song.prompt, "condition": condition, "recording": pairing[song.id]}
        | _measured(scores[song.id], recordings[pairing[song.id]])
        for song in transcribed
        for condition, pairing in pairings.items()
        if song.id in scores and song.id in pairing
    ]
    groups = {name: group for name in CONDITIONS if (group := [row for row in rows if row["condition"] == name])}
    assignments = list(_assignments(transcribed, rivals, scores, recordings))

    means = {name: {each: prompt_mean(group, each) for each in measures.MEASURES} for name, group in groups.items()}
    moved = {
        name: {each: prompt_mean(group, f"{each}_transposed") for each in TRANSPOSED} for name, group in groups.items()
    }
    counts = {name: {each: _count(group, each) for each in measures.MEASURES} for name, group in groups.items()}
    assigned = {each: prompt_mean(assignments, each) for each in ASSIGNED}
    assignment_rows = [
        {"measure": each, "accuracy": accuracy, "prompts": len(_values_by_prompt(assignments, each))}
        for each, accuracy in assigned.items()
        if accuracy is not None
    ]
    total = sum(song.abc is not None for song in songs)
    return Result(
        {**means, "transposed": moved, "assignment_accuracy": assigned, "scores": total, "evaluable": counts},
        [
            Table("Agreement", _rows(means), f"Prompt means; only the tempo's log error is better low. {note}".strip()),
            Table("Agreement when transposed", _rows(moved), "Each score may move by one song-wide interval."),
            Table("Assignment", assignment_rows, "How often two scores fit their own recordings better than swapped."),
            Table("Evaluable scores", _rows(counts), f"Of {total:,}. The others lack the content, or a recording."),
            Table("Agreement by song", rows),
        ],
        problems,
    )


def whole_score(song: Song) -> Score:
    """A score that was cut off is no reference: the song need not end where it does."""
    score = Score.from_abc(song.abc or "")
    if song.is_score_cut or any("cut off" in line for line in score.report):
        raise ScoreError(f"it is cut off after bar {len(score.meters)}")
    return score


def prompt_mean(rows: Iterable[Values], measure: str) -> float | None:
    """Each prompt weighs the same, however many of its rows have the measure."""
    prompts = _values_by_prompt(rows, measure)
    return fmean(map(fmean, prompts.values())) if prompts else None


def _values_by_prompt(rows: Iterable[Values], measure: str) -> dict[str, list[float]]:
    prompts = defaultdict(list)
    for row in rows:
        if row.get(measure) is not None:
            prompts[row["prompt"] or row["id"]].append(row[measure])
    return prompts


def _count(rows: Iterable[Values], measure: str) -> int:
    return sum(row[measure] is not None for row in rows)


def _rows(conditions: Mapping[str, Values]) -> list[Values]:
    return [{"condition": condition, **values} for condition, values in conditions.items()]


def _measured(score: Content, recording: Content) -> Values:
    moved = measures.companion(score, recording)
    return measures.compare(score, recording) | {f"{name}_transposed": moved[name] for name in TRANSPOSED}


def _mismatched(songs: Sequence[Song]) -> tuple[dict[str, str], str]:
    """Song id → the song whose recording is its control, and a note for the table."""
    scored = [song for song in songs if song.abc is not None]
    if rivals := {song: rival for group in by_prompt(scored) for song, rival in _next_different(group)}:
        return rivals, "A mismatched recording was made from another score for the same prompt."
    rivals = dict(_next_different(scored))
    note = (
        "No prompt has two scores, so a mismatched recording is another prompt's: an easier control than the paper's."
    )
    return rivals, note if rivals else ""


def _next_different(songs: Sequence[Song]) -> Iterator[tuple[str, str]]:
    """Each song with the next one, going round, that has another score."""
    for index, song in enumerate(songs):
        following = (songs[(index + step) % len(songs)] for step in range(1, len(songs)))
        if rival := next((other for other in following if other.abc != song.abc), None):
            yield song.id, rival.id


def _without_score(songs: Sequence[Song]) -> dict[str, str]:
    """A prompt's first song with a score goes with its first without one, and so on."""
    pairing: dict[str, str] = {}
    for group in by_prompt(songs):
        if direct := [song.id for song in group if song.abc is None]:
            scored = (song.id for song in group if song.abc is not None)
            pairing |= {song: direct[index % len(direct)] for index, song in enumerate(scored)}
    return pairing


def _assignments(
    songs: Sequence[Song], rivals: Mapping[str, str], scores: Mapping[str, Content], recordings: Mapping[str, Content]
) -> Iterator[Values]:
    """Whether a song and its rival are told apart: 1 if the true pairings sum to more, and 0 on a tie."""
    for song in songs:
        if (one := song.id) in scores and (other := rivals.get(one, "")) in scores:
            row: Values = {"id": one, "prompt": song.prompt}
            for name, measure in ASSIGNED.items():
                pairs = (one, one), (other, other), (one, other), (other, one)
                values = [value for a, b in pairs if (value := measure(scores[a], recordings[b])) is not None]
                row[name] = float(sum(values[:2]) > sum(values[2:])) if len(values) == len(pairs) else None
            yield row
