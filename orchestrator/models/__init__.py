"""A model's facts, without torch, for the planner, the data and the trainer."""
