"""Keeps weights and buffers in the arena, and makes reads after a step wait for the new values."""
