"""The checkpoint engine saves live tensors while training goes on, and restores them on any number of ranks."""
