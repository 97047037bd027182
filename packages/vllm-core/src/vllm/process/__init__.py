"""Starting a process: logging, general plugins, and children."""
