"""Model families' formats of tool calls."""
