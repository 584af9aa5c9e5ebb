"""Holds the scripts that set a machine up, and the watchdog that runs beside its job. None of them imports orch."""
