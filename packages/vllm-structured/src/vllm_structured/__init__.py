"""Grammar backends, and parsers of tool calls and reasoning.

`compiler` has each new grammar translated and tried in a worker process (`trial`), and only then
compiles it. For llguidance, `json_grammar`, `tag_grammar` and `gbnf` write its Lark. Where masks
can't hold all of a schema, another worker validates the finished text (`validation`).
"""
