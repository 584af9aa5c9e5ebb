"""Deleting runs, orphaned machines and stored bytes that nothing needs."""
