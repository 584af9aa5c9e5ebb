"""`orch init --import`: a recipe with the meaning of another tool's file."""
