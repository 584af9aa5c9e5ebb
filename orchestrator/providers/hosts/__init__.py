"""The user's own machines, over plain SSH. orch is a guest there."""
