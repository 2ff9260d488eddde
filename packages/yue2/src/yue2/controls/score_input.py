"""Validation of user-supplied scores. Generated scores are not validated: the model continues from their token ids."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from yue2_score import Score, ScoreError, native_text

logger = logging.getLogger(__name__)


class UserScore(NamedTuple):
    abc: str  # In the model's native dialect.
    lyrics: str  # Empty if the source has none.


def load_user_score(source: str | Path, song_id: str) -> UserScore:
    """Convert ABC text or a score file to the native dialect, logging a warning for each repair or conversion.

    Raises:
        ScoreError: The score cannot be parsed.
    """
    abc, score = native_text(source)
    for message in score.report:
        logger.warning(f"warning: {song_id}: {message}")
    return UserScore(abc, score.lyrics)


def get_score_seconds(abc: str | None) -> float:
    """Return the duration of `abc`, or 0 if it is missing or invalid."""
    try:
        return Score.from_abc(abc or "").seconds
    except ScoreError:
        return 0


def trim_incomplete_group(abc: str) -> str:
    """Prepare `abc` for continuation by dropping the last bar group of a truncated score. An invalid score is kept."""
    with suppress(ScoreError):
        abc, _ = native_text(abc)
    return abc.rstrip() + "\n"
