"""Controlled edits of a score, and whether a performance follows them (appendix D.2)."""

from yue2_eval.edits.interventions import KINDS, Edit, all_edits, harmony, key, melody, rhythm, tempo
from yue2_eval.edits.measures import evaluate

__all__ = ["KINDS", "Edit", "all_edits", "evaluate", "harmony", "key", "melody", "rhythm", "tempo"]
