"""Rewrites a JSON Schema as a grammar.

llguidance has a compiler of its own, but it rounds numbers to doubles, leaves holes in their
ranges, and knows few of a string's escapes. Each of those changes a valid answer.

A keyword that no grammar can hold makes the grammar allow more than the schema, never less. The
grammar is then not exact, and finished texts have to be validated.
"""
