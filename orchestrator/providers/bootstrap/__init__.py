"""What runs on a rented machine before, and beside, the job. None of it imports orch."""
