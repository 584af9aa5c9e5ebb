"""Faster or leaner replacements for parts of a model, and the check that they compute the same."""
