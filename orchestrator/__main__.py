"""Runs the command line as `python -m orchestrator`."""

from orchestrator.cli.app import main

main()
