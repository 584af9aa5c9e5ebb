"""Walk the architectures of transformers with tiny random checkpoints."""
