"""Holds what the adapters share. It imports no framework, and is not a public interface."""
