"""Estimates what finishing the job costs on each offer."""
