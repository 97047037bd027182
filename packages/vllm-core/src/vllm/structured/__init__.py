"""Holds output to a JSON schema, a regex, a choice or a grammar.

    StructuredOutputsParams  -- request.py: what a user asks for
    ConstraintSpec           -- spec.py: that, checked, as plain data that can cross processes
    TokenConstraint          -- compiler.py: one sequence's state, for `Engine.add`

The package vllm-structured brings the compiler and its backends.
"""
