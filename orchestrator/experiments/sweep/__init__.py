"""A sweep runs many short trials of one recipe under one budget. Each trial is an ordinary run."""
