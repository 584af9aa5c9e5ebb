"""Several runs under one budget: what a bench and a sweep share."""
