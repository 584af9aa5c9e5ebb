"""`orch init --import` converts another tool's config file to a recipe that trains the same thing."""
