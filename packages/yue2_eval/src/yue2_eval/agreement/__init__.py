"""How closely a recording follows a score (appendix D.1)."""

from yue2_eval.agreement.controls import tables
from yue2_eval.agreement.measures import best_shift, evaluate

__all__ = ["best_shift", "evaluate", "tables"]
