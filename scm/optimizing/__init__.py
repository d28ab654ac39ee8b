"""From gradients to weights: the optimiser, its schedule, and the average that becomes the model."""
