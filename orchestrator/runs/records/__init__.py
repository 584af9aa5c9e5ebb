"""What a store holds of a run, as frozen values, and under which keys."""
