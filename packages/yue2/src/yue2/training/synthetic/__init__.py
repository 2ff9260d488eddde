"""A synthetic corpus with exact labels, simple enough to train the whole system on a CPU."""
