"""Deletes runs, orphaned machines and stored data that nothing needs."""
