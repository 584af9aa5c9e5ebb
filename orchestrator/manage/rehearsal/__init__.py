"""`orch doctor --rent`: prove the whole path on one rented machine, for under a dollar."""
