"""Reads the model files that `weights=` names."""
