"""Data sets: their sources, their cache, their form, and the batches of a run."""
