"""The statistics of a pairwise listening test (Appendix D.4)."""

from yue2_eval.listening.statistics import Pair, Preference, Rating, evaluate, failed_batches

__all__ = ["Pair", "Preference", "Rating", "evaluate", "failed_batches"]
