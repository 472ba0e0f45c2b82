"""Finds, reads and restores the state that commits with each step (docs/tracking.md)."""
