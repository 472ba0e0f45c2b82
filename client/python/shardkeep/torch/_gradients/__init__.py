"""Sends gradients from autograd to the workers, and provides what `.grad` holds afterwards."""
