"""Conversations to the text that a model reads and writes, through any chat template."""
