"""MARBLE-style probes: how much a small network can read from frozen features (§6.1 and B.2 of the paper)."""
