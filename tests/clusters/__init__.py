"""A real Slurm and a real Kubernetes on the test cloud's network, and the tests that run on them."""
