"""Whether a model is good: its scores, their scale, its copies, and a verdict."""
