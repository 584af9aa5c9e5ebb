"""Checks the architectures of transformers against orch, with tiny random checkpoints."""
