"""Checkpoints as the store holds them: committing, finding, checking and removing them. Needs no torch."""
