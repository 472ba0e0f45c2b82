"""Holds what the integrations with training frameworks share."""
