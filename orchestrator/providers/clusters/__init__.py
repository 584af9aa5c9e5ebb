"""Runs jobs at the clusters of which the user is one user among many: Slurm and Kubernetes."""
