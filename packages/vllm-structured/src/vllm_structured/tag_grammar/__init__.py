"""Rewrites a structural tag as a grammar in llguidance's Lark."""
