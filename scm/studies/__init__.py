"""Ablations: variants of one recipe, trained on paired seeds, and their report."""
