"""Derive the settings that a recipe leaves unset from its data and its model. Each value comes with its reason."""
