"""What the adapters share. It imports no framework, and is no part of the public interface."""
