"""From a recipe to a run that is sure to start."""
