"""What finishing the job costs on each offer."""
