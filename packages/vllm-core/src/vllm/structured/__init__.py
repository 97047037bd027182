"""Holds output to a JSON schema, a regex, a choice or a grammar.

    StructuredOutputsParams  -- params.py, request.py: what a user asks for
    ConstraintSpec           -- spec.py: that, checked, as plain data that can cross processes
    TokenConstraint          -- compiler.py: one sequence's state, for `Engine.add`

A new grammar is translated and tried in a helper process (trial.py), and only then compiled here.
For llguidance, `json_grammar` and `gbnf` write its Lark. Where masks can't hold all of a schema,
another helper validates the finished text (validation.py).

`GrammarCompiler.constraint` blocks, and refuses a bad grammar. A server calls it on a worker
thread of the engine's process, and starts its reply only once the call has succeeded.
"""
