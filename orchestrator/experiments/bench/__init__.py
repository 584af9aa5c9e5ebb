"""Benches: run a recipe briefly on several machines, and measure what the planner otherwise estimates."""
