"""What earlier runs in the store tell a plan."""
