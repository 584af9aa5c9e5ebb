"""Benches and sweeps, which are groups of runs under one budget."""
