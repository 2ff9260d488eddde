"""Ratings as people type them: a row for each question, and its answers in one column or one for each criterion."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from yue2_base import InputError
from yue2_base.tables import Row, column_name, columns_of, read_table
from yue2_eval.listening.statistics import Rating


def _with_ids(*names: str) -> tuple[str, ...]:
    return tuple(name + ending for name in names for ending in ("", "_id"))


COLUMNS = {
    "listener": _with_ids("listener", "evaluator", "rater", "annotator", "participant", "subject", "user", "session"),
    "song": (*_with_ids("song", "prompt", "track", "item"), "prompt_index"),
    "a": ("system_a", "model_a", "a", "left"),
    "b": ("system_b", "model_b", "b", "right"),
    "criterion": ("criterion", "dimension", "aspect"),
    "batch": _with_ids("batch", "round"),
    "check": ("check", "is_check"),
}
ANSWER_COLUMNS = ("answer", "choice", "preference", "preferred", "winner", "vote", "response", "rating")
SIDE = "(prefer_|system_|model_|song_|sample_)?({})(_is_better|_better|_wins|更好|好)?"
TIE = "t|tied?|draw|equal|(about_the_)?same|(tie_)?both_?(good|bad)?|neither|no_(preference|difference)"
UNABLE = "u|unable(_to_judge)?|(can_t|cannot|cant)_(judge|say|decide)|unsure|not_sure|don_t_know|skip(ped)?|n_?a"
ANSWERS = {
    SIDE.format("a|left|first"): 1.0,
    SIDE.format("b|right|second"): 0.0,
    f"{TIE}|平局|一样|差不多": 0.5,
    f"{UNABLE}|无法判断": None,
}
SIGNS = {"=": "tie", "?": "unable"}
YES, NO = ("1", "yes", "y", "true", "x", "check"), ("0", "no", "n", "false", "")


def read_ratings(path: Path, criteria: Sequence[str] = (), songs: bool = True) -> tuple[list[Rating], dict[str, str]]:
    """The ratings, and by their lines those that are left out. `criteria` names the columns of answers."""
    rows = read_table(path, COLUMNS["listener"], COLUMNS["a"], COLUMNS["b"])
    present = columns_of(row.cells for row in rows)
    column = {role: next((name for name in names if name in present), names[0]) for role, names in COLUMNS.items()}
    if songs and column["song"] not in present:
        raise InputError(f"{path} has no column song; add it, or pass --one-way to cluster by listener alone")
    spellings: dict[str, str] = {}

    def system(row: Row, side: str) -> str:
        name = " ".join(row.text(column[side]).split())
        return spellings.setdefault(name.casefold(), name)

    sides = [(system(row, "a"), system(row, "b")) for row in rows]
    others = [name for name in present if name not in column.values()]
    answers = [*map(column_name, criteria)] or [name for name in others if _holds_answers(name, rows, sides)]
    if not answers or not {*answers} <= {*others}:
        wanted = ", ".join(sorted({*answers} - {*others})) or "with answers such as A, B, tie or unable"
        raise InputError(f"{path} has no column {wanted}")
    if column["criterion"] in present and len(answers) > 1:
        raise InputError(f"{path} has answers in both {answers[0]} and {answers[1]}; choose with --answers")

    ratings, problems = [], {}
    for row, (a, b) in zip(rows, sides, strict=True):
        listener, song = row.text(column["listener"]), row.text(column["song"], None if songs else "")
        batch, check = row.text(column["batch"], ""), row.text(column["check"], "").casefold()
        if check not in YES + NO:
            raise InputError(f"{row.place}: check must be yes or no, not {check!r:.40}")
        if a == b and check in NO:
            problems[row.place] = "left out: it has the same system on both sides, and is not marked as a check"
            continue
        if blank := [name for name in answers if name not in row.cells]:
            problems[row.place] = f"left out: {', '.join(blank)} not answered"
        for name in (name for name in answers if name not in blank):
            criterion = column_name(row.text(column["criterion"])) if column["criterion"] in present else name
            score = _score(row, name, a, b)
            ratings.append(Rating(listener.casefold(), song.casefold(), a, b, score, criterion, batch, check in YES))
    return ratings, problems


def _holds_answers(name: str, rows: Sequence[Row], sides: Sequence[tuple[str, str]]) -> bool:
    """Most of it must be answers, so that a slip is reported and a column of remarks is passed over."""
    cells = [_meanings(row.text(name), *pair) for row, pair in zip(rows, sides, strict=True) if name in row.cells]
    takes_sides = any(cell & {0, 1} for cell in cells)
    return name in ANSWER_COLUMNS or (takes_sides and 2 * sum(map(bool, cells)) > len(cells))


def _score(row: Row, name: str, a: str, b: str) -> float | None:
    text = row.text(name)
    meanings = _meanings(text, a, b)
    if not meanings:
        raise InputError(f"{row.place}: {name} must be A, B, tie, unable or a system's name, not {text!r:.40}")
    if len(meanings) > 1:
        raise InputError(f"{row.place}: {text!r:.40} is both a system and an answer; write left, right, or rename it")
    return next(iter(meanings))


@cache
def _meanings(text: str, a: str, b: str) -> frozenset[float | None]:
    word, name = SIGNS.get(text, column_name(text)), " ".join(text.casefold().split())
    by_name = [1.0] if name == a.casefold() else [0.0] if name == b.casefold() else []
    return frozenset([*by_name, *(score for pattern, score in ANSWERS.items() if re.fullmatch(pattern, word))])
