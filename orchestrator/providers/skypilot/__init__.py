"""Rents machines through SkyPilot. Importing this package does not import `sky`, which takes seconds."""
