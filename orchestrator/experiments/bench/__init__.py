"""A bench runs a recipe briefly on several machines, and measures the speeds that the planner otherwise estimates."""
