"""Reads and restores training state: the optimizer's, and the trainer's own tracked state."""
