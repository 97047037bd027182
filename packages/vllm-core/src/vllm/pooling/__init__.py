"""Embedding and classifying, in place of sampling."""
