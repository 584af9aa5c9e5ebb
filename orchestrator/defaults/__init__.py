"""The settings that a recipe leaves unset, derived from its data and its model. Each comes with its reason."""
