"""Several runs under one budget: benches and sweeps."""
