"""Sparse attention with an indexer: its caches, the choice of keys, and attention to those."""
