"""Deterministic changes to a score: validation of supplied scores, key, tempo, duration and instrumentals."""
