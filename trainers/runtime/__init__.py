"""What the worker and its training processes share on a node."""
