"""Samples answers from the model that is being trained, for the objectives that learn from the model's own answers."""
