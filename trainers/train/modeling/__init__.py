"""Builds the model that is trained: its base, quantisation, adapters and loss."""
