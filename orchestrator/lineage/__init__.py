"""A run that goes on from another's result, or from an adapter."""
