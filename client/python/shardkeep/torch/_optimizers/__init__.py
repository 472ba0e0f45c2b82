"""Runs an optimizer that the workers do not implement, with each tensor on one trainer."""
