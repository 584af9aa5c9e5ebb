"""Everything between a recipe and a stored run: the checks, the plan and the uploads."""
