"""Filling a model's tensors from a checkpoint."""
