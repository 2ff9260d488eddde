"""Transcriptions against reference annotations (Appendix B.3)."""

from yue2_eval.transcription.annotations import Segments, Task
from yue2_eval.transcription.metrics import (
    Weighted,
    beat_f1,
    boundary_f1,
    chord_recall,
    evaluate,
    key_score,
    melody_f1,
    pool,
    section_accuracy,
)

__all__ = [
    "Segments",
    "Task",
    "Weighted",
    "beat_f1",
    "boundary_f1",
    "chord_recall",
    "evaluate",
    "key_score",
    "melody_f1",
    "pool",
    "section_accuracy",
]
