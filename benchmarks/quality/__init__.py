"""How good a model each recipe makes in the same CPU time."""
