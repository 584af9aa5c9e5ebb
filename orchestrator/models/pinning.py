"""Pins the revisions of a recipe's model and data sets, and tells whether a pinned model has changed."""
