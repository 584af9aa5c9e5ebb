"""Providers supply the machines that workers run on: this computer, the user's own hosts, and SkyPilot's clouds."""
