"""Encoders for what a prompt holds besides text."""
