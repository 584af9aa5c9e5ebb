"""What a run has cost, computed from its records."""
