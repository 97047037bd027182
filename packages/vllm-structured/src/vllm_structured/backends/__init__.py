"""The libraries that turn a grammar into token masks."""
