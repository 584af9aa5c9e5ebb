"""Provides a cloud on this computer for unmodified SkyPilot, and the tests that use it (see README.md)."""
