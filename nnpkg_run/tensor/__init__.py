"""Tensors, their metadata, and pure functions on arrays."""
