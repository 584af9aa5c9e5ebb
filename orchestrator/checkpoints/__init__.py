"""Commits, finds, checks and removes checkpoints as the store holds them. This package needs no torch."""
