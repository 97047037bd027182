"""Plain data that the layers above pass to each other."""
