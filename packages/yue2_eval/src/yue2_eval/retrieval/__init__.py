"""Whether a cover finds the other recordings of its work (§5.3 and Appendix D.3)."""

from yue2_eval.retrieval.embeddings import read_embedding
from yue2_eval.retrieval.gallery import Gallery
from yue2_eval.retrieval.ranking import Recording, evaluate, ranks, scores

__all__ = ["Gallery", "Recording", "evaluate", "ranks", "read_embedding", "scores"]
