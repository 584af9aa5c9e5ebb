"""Decides what a machine may access in the bucket, and mints and renews the credentials that allow it."""
