"""What `orch doctor` adds to the checks of a launch: a canary run, and the least-privilege policy for an account."""
