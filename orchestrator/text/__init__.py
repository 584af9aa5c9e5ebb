"""Reads text from the files that people save, and cleans text of secrets and terminal codes."""
