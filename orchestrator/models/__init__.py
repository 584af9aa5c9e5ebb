"""Finds a model's facts and files without torch, for the planner, the data preparation and the trainer."""
