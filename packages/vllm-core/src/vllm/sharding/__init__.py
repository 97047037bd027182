"""What layers need to know of ranks: the collectives, and which features each one keeps."""
