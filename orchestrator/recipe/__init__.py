"""Recipes: the typed schema, and loading it from YAML with `--set`."""
