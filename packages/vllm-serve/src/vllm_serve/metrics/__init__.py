"""What the engine has done, for the log, for Prometheus and for plugins."""
