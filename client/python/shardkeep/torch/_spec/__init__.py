"""Checks a model, its optimizer and its groups of ranks, and describes them to the workers."""
